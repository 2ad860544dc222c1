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
from core.reference.flat_attention import attend_flat, flat_blocks, flat_working_bytes
from core.reference.kernel_trials import check_attention
from core.reference.kernels import KERNELS
from core.reference.layers import Pieces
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
    "Pieces",
    "Projection",
    "SamplingWorker",
    "ShortKernel",
    "TorchAttention",
    "TorchCommunicator",
    "TorchWorker",
    "attend_flat",
    "check_attention",
    "compile_static",
    "flat_blocks",
    "flat_working_bytes",
    "pack",
    "reference_meta",
    "sample",
    "unpack",
]
