"""The four parts of the xpu backend."""

from __future__ import annotations

import torch

from core.plugin import Parts, Rank
from core_gpu_kernels import tuning
from core_gpu_kernels.attention import PagedAttention
from core_gpu_kernels.communicator import GpuCommunicator
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.placement import device_index
from core_gpu_kernels.worker import GpuWorker


def find_gpu(index: int | None = None) -> Gpu:
    """The GPU with this index, by default the current one."""
    index = torch.xpu.current_device() if index is None else index
    found = torch.xpu.get_device_properties(index)
    return Gpu(
        type="xpu",
        index=index,
        description=f"{found.name} (driver {found.driver_version})",
        tuning=tuning.intel(found.gpu_subslice_count),
        has_bfloat16=found.has_bfloat16_conversions,
        integrated=getattr(found, "is_integrated_gpu", False),  # Older torch does not say.
        graph=getattr(torch.xpu, "XPUGraph", None),  # From torch 2.11 on.
        total_memory=found.total_memory,
        captures_by_default=False,  # XPU graphs are new, and wrong results have been reported.
    )


class XpuWorker(GpuWorker):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, find_gpu(device_index(parts.rank)))


class XpuAttention(PagedAttention):
    def __init__(self) -> None:
        super().__init__(lambda: find_gpu().tuning)


class XpuGenerator(GpuGenerator):
    def __init__(self) -> None:
        super().__init__(find_gpu)


class XpuCommunicator(GpuCommunicator):
    def __init__(self, rank: Rank) -> None:
        if not torch.distributed.is_xccl_available():
            raise RuntimeError("This torch has no XCCL; install an XPU build of 2.8 or later")
        # Only recent releases of oneCCL can be captured, so graphs end at each collective.
        super().__init__(rank, torch.xpu, "xccl", capturable=False)
