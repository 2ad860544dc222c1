"""Core's ops, a worker and a communicator in numpy, for backends without torch.

Part of the plugin API; see docs/backends-without-torch.md. Everything computes in float32.
"""

from core.numpy_reference.communicator import NumpyCommunicator
from core.numpy_reference.kernels import DEFINITIONS, NUMPY_OPS
from core.numpy_reference.nodes import NumpyNodes
from core.numpy_reference.worker import NumpyWorker
from core.numpy_reference.working_memory import working_bytes

__all__ = [
    "DEFINITIONS",
    "NUMPY_OPS",
    "NumpyCommunicator",
    "NumpyNodes",
    "NumpyWorker",
    "working_bytes",
]
