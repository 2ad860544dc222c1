"""The plugin API: all that a backend may rely on, with `core.reference`. See docs/plugin-api.md.

Importing it loads neither torch nor transformers.
"""

from core.errors import BackendError
from core.graph.nodes import Graph, Node
from core.graph.ops import (
    Activation,
    Add,
    AllGather,
    AllReduce,
    Attention,
    Embed,
    Experts,
    LayerNorm,
    Linear,
    Multiply,
    Pick,
    Receive,
    RmsNorm,
    Rope,
    Scale,
    Send,
    SoftCap,
)
from core.plugin.backend import API_VERSION, Backend, hookimpl
from core.plugin.capabilities import OPS, Buckets, Capabilities, Footprint, Memory, Settings
from core.plugin.host import host_cores, host_memory
from core.plugin.noise import DRAW_CHUNK, PhiloxGenerator, noise_count
from core.plugin.parts import (
    AttentionBackend,
    CacheTensor,
    Communicator,
    GeneratorFactory,
    Parts,
    Rank,
    Worker,
)
from core.plugin.profile import Profile, Usage
from core.plugin.step import (
    BIAS,
    DRAW,
    NO_TOKEN,
    SPARE_BLOCK,
    Batch,
    Scores,
    Shape,
    StepPlan,
    StepResult,
)
from core.utils.disk_cache import cache_folder
from core.weights.quantized import Encoding, Quantized
from core.weights.weight import DType, Weight

__all__ = [
    "API_VERSION",
    "BIAS",
    "DRAW",
    "DRAW_CHUNK",
    "NO_TOKEN",
    "OPS",
    "SPARE_BLOCK",
    "Activation",
    "Add",
    "AllGather",
    "AllReduce",
    "Attention",
    "AttentionBackend",
    "Backend",
    "BackendError",
    "Batch",
    "Buckets",
    "CacheTensor",
    "Capabilities",
    "Communicator",
    "DType",
    "Embed",
    "Encoding",
    "Experts",
    "Footprint",
    "GeneratorFactory",
    "Graph",
    "LayerNorm",
    "Linear",
    "Memory",
    "Multiply",
    "Node",
    "Parts",
    "PhiloxGenerator",
    "Pick",
    "Profile",
    "Quantized",
    "Rank",
    "Receive",
    "RmsNorm",
    "Rope",
    "Scale",
    "Scores",
    "Send",
    "Settings",
    "Shape",
    "SoftCap",
    "StepPlan",
    "StepResult",
    "Usage",
    "Weight",
    "Worker",
    "cache_folder",
    "hookimpl",
    "host_cores",
    "host_memory",
    "noise_count",
]  # fmt: skip
