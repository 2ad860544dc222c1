"""The default of each part of a backend, on plain torch. Part of the plugin API.

Everything here keeps to what torch 2.1 and XLA accept.
"""

from core.reference.attention import TorchAttention
from core.reference.communicator import TorchCommunicator
from core.reference.kernel_trials import check_attention
from core.reference.ops import KERNELS
from core.reference.sampler import sample
from core.reference.worker import TorchWorker

__all__ = [
    "KERNELS",
    "TorchAttention",
    "TorchCommunicator",
    "TorchWorker",
    "check_attention",
    "sample",
]
