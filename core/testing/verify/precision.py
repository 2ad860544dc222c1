"""What a sound device may round, given its settings. Every tolerance is measured from this."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from core.config import EngineConfig
from core.graph import ops
from core.plugin import Capabilities, DType, Graph, Node, Settings, Weight, matrix_roles
from core.plugin.step import Floats
from core.weights.quantized import stored_bits
from core.weights.weight import quantized_bytes

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 15, "fp8": 4}
"""Of float32's 24, nine are left to the order of sums and to approximations of functions."""
LARGEST_FLOAT16 = 65504.0
GROUP = 32
"""So many consecutive values share a scale when they are rounded to integers."""


@dataclass(frozen=True)
class Precision:
    dtype: DType
    cache: str
    """As `Settings.kv_cache_dtype`."""
    weight_bits: dict[Weight, int]
    """For each matrix that the device quantises in a format of its own, the fewest bits."""
    integer_products: frozenset[Weight]
    """The quantised matrices, whose inputs the device may round to 8 bits."""

    @classmethod
    def of(
        cls, graph: Graph, settings: Settings, capabilities: Capabilities, config: EngineConfig
    ) -> Precision:
        bits = {}
        for weight, role in matrix_roles(graph).items() if settings.quantization else ():
            wanted = 8 if settings.quantization == "int8" else 6 if role == "vocabulary" else 4
            if role and not (weight.encoding and stored_bits(weight.encoding) <= wanted):
                bits[weight] = wanted
        kept = capabilities.keeps_quantized and not config.dequantize
        packed = [weight for weight in graph.weights if kept and quantized_bytes(weight)]
        return cls(settings.dtype, settings.kv_cache_dtype, bits, frozenset([*bits, *packed]))

    @property
    def unit(self) -> float:
        """The typical relative error of one rounding to the dtype."""
        return 0.43 * 2.0 ** -SIGNIFICANT_BITS[self.dtype]

    def rounded(self, values: Floats) -> Floats:
        """To the dtype's precision. Nothing overflows, since no tolerance should cover that."""
        result = _to_bits(values, SIGNIFICANT_BITS[self.dtype])
        if self.dtype == "float16":  # Its smallest numbers have fewer bits.
            small = np.abs(values) < 2.0**-14
            result[small] = values[small].astype(np.float16)
        return result

    def representable(self, values: Floats) -> Floats:
        """Values that the device holds exactly."""
        if self.dtype == "float16":
            values = values.clip(-LARGEST_FLOAT16, LARGEST_FLOAT16)
        return self.rounded(values)

    def jittered(self, values: Floats) -> Floats:
        """As if rounded once more, which shows how much an op magnifies its inner roundings."""
        noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
        return values * (1 + np.float32(self.unit) * noise)

    def inputs(self, node: Node, values: list[Floats]) -> list[Floats]:
        """The inputs of `node`, as its products and its cache may hold them."""
        values, cache = list(values), node.op.cache
        if values and not self.integer_products.isdisjoint(ops.weights_of(node.op)):
            values[0] = _to_integers(values[0], 8)
        if isinstance(cache, ops.Paged) and self.cache != "auto":
            for index in range(-len(cache.widths), 0):
                if self.cache == "int8":
                    values[index] = _to_integers(values[index], 8)
                else:
                    values[index] = _to_bits(values[index], SIGNIFICANT_BITS[self.cache])
        return values

    def with_weights(self, node: Node) -> Node:
        """`node`, with its weights as the device may hold them."""
        return replace(node, op=ops.change_weights(node.op, self._held, ops.weight_fields(node.op)))

    def _held(self, weight: Weight) -> Weight:
        if bits := self.weight_bits.get(weight):
            values = np.empty(weight.shape, np.float32)
            for start, strip in weight.strips():
                values[start : start + strip.shape[0]] = _to_integers(strip.read_float32(), bits)
        elif self.dtype in ("float32", weight.dtype):
            return weight
        else:
            values = self.rounded(weight.read_float32())
        return Weight.holding(weight.name, values)


def _to_bits(values: Floats, bits: int) -> Floats:
    dropped = 24 - bits
    raw = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((raw + np.uint32(1 << dropped - 1)) >> dropped << dropped).view(np.float32)


def _to_integers(values: Floats, bits: int) -> Floats:
    rows, width = values.shape
    groups = np.pad(values, ((0, 0), (0, -width % GROUP))).reshape(rows, -1, GROUP)
    steps = np.abs(groups).max(-1, keepdims=True).clip(1e-30) / np.float32(2 ** (bits - 1) - 1)
    return np.ascontiguousarray((np.rint(groups / steps) * steps).reshape(rows, -1)[:, :width])
