"""The default implementation of each backend part, in plain torch. Part of the plugin API.

This package uses only what torch 2.1 and XLA support.
"""

from core.utils.optional_torch import require_torch

require_torch(__name__)

# ruff: noqa: E402
from core.plugin import sample
from core.reference.attention import TorchAttention
from core.reference.communicator import TorchCommunicator
from core.reference.compiling import compile_static
from core.reference.kernel_trials import check_attention
from core.reference.kernels import KERNELS
from core.reference.packed import Packed, pack
from core.reference.preparers import CachedKernel, reference_meta
from core.reference.projections import Projection, ShortKernel
from core.reference.sampling.worker import SamplingWorker
from core.reference.unpacking import unpack
from core.reference.worker import TorchWorker

__all__ = [
    "KERNELS",
    "CachedKernel",
    "Packed",
    "Projection",
    "SamplingWorker",
    "ShortKernel",
    "TorchAttention",
    "TorchCommunicator",
    "TorchWorker",
    "check_attention",
    "compile_static",
    "pack",
    "reference_meta",
    "sample",
    "unpack",
]
