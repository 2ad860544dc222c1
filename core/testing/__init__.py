"""The test kit for plugin authors. Part of the plugin API; see docs/testing-a-backend.md."""

from core.testing.conformance.for_pytest import conformance_tests
from core.testing.harness import Chunk, Harness, table
from core.testing.models import tiny_model
from core.testing.quantized import ENCODINGS, random_quantized
from core.weights.quant.in_memory import quantized_weight

__all__ = [
    "ENCODINGS",
    "Chunk",
    "Harness",
    "conformance_tests",
    "quantized_weight",
    "random_quantized",
    "table",
    "tiny_model",
]
