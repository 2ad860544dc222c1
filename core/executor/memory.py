"""Whether a model fits a device, and how much memory that leaves."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Sequence
from dataclasses import dataclass

from core.config import EngineConfig
from core.errors import TooLittleMemory
from core.graph.nodes import Graph
from core.graph.roles import matrix_roles
from core.plugin import Capabilities, Memory, Settings
from core.weights.dtypes import itemsize
from core.weights.quantized import Encoding
from core.weights.weight import Weight, quantized_bytes

DEFAULT_UTILIZATION = 0.9
SHARED_HEADROOM = 0.1
QUANTIZED_BYTES: dict[str | None, float] = {"int8": 1, "int4": 0.5}
"""Bytes per quantised parameter. Scales come on top, and show in the worker's footprint."""


@dataclass(frozen=True)
class Pool:
    """The memory of a device or a host before loading, and the ranks that allocate from it."""

    memory: Memory
    ranks: tuple[int, ...] = (0,)
    replicas: int = 1
    """How many copies of the model share it."""


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def budget(config: EngineConfig, pool: Pool) -> tuple[int, str]:
    """The bytes available for weights and KV cache together, and advice on how to get more."""
    share, memory = config.gpu_memory_utilization or DEFAULT_UTILIZATION, pool.memory
    # Shared memory also holds this process's requests and results, which a full cache must not
    # push over a container's limit.
    free = int(memory.free * (1 - SHARED_HEADROOM)) if memory.shared else memory.free
    if (allowed := int(share * memory.total / pool.replicas)) < free:
        fewer = " or lower data_parallel_size" if pool.replicas > 1 else ""
        return allowed, f"raise gpu_memory_utilization (now {share}){fewer}"
    return free, "free some memory"


def check_weights_fit(
    config: EngineConfig,
    graphs: Sequence[Graph],
    settings: Settings,
    capabilities: Capabilities,
    pool: Pool,
    beside: Sequence[tuple[Graph, Settings]] = (),
) -> None:
    """Raise if the weights of the pool's ranks, and of the models `beside` them, exceed its budget.

    `graphs` is indexed by rank.
    """
    models = [(graphs[rank], settings) for rank in pool.ranks] + list(beside)
    sizes = [_weight_bytes(*model, capabilities) for model in models]
    needed, precision = sum(size for size, _ in sizes), str(settings.quantization or settings.dtype)
    if any(kept for _, kept in sizes) or len({own.quantization for _, own in models}) > 1:
        precision = "their quantised formats"
    room, remedy = budget(config, pool)
    if needed > room:
        raise TooLittleMemory(
            f"Too little memory: the weights take {size_text(needed)} in {precision}, but the "
            f"{config.device} device has {size_text(room)} to give; {remedy}, "
            "or use a smaller model or dtype"
        )


def return_to_system() -> None:
    """Free what closed workers left in cycles, and the free pages that glibc would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _unpacked_bits(encoding: Encoding, capabilities: Capabilities) -> float:
    """No worker keeps a codebook or a file's packed factors. A TorchWorker's codes have 4 bits."""
    code = (len(encoding.levels) - 1).bit_length() if encoding.levels else encoding.bits
    fields = (1 + encoding.has_minimums) * (8 / encoding.group + 16 / 256)
    return max(code, 4 * capabilities.runs_references) + fields + encoding.has_row_scales / 8


def _weight_bytes(
    graph: Graph, settings: Settings, capabilities: Capabilities
) -> tuple[float, bool]:
    """The size of the weights once loaded, and whether any stays in its quantised format."""
    each = QUANTIZED_BYTES.get(settings.quantization, itemsize(settings.dtype))

    def as_stored(weight: Weight) -> int:
        """The size in the file's format. Zero if it is dequantised, or requantised smaller."""
        size = (capabilities.keeps_quantized and weight.encoding and quantized_bytes(weight)) or 0
        if size and (encoding := weight.encoding) and encoding.kind == "gguf_low_bit":
            size = round(weight.size * _unpacked_bits(encoding, capabilities) / 8)
        return 0 if settings.quantization and size > weight.size * each else size

    kept = {weight: size for weight in graph.weights if (size := as_stored(weight))}
    if kept and capabilities.runs_references:  # A TorchWorker then widens no matrix.
        for weight in matrix_roles(graph):
            kept.setdefault(weight, int(weight.size * min(each, itemsize(weight.dtype))))
    return sum(kept.get(weight) or weight.size * each for weight in graph.weights), bool(kept)
