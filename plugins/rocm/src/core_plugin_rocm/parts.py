"""The four parts of the rocm backend."""

from __future__ import annotations

from typing import Any

import torch
from torch import distributed

from core.plugin import Parts, Rank
from core_gpu_kernels import tuning
from core_gpu_kernels.attention import AITER, PagedAttention
from core_gpu_kernels.communicator import GpuCommunicator
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.placement import device_index
from core_gpu_kernels.torch_cuda import Architecture, find_gpu
from core_gpu_kernels.worker import GpuWorker


def identify(found: Any) -> Architecture:
    name = found.gcnArchName.partition(":")[0]  # Its features follow the colon.
    return Architecture(name, tuning.amd(name, found.multi_processor_count), has_bfloat16=True)


class RocmWorker(GpuWorker):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, find_gpu(identify, device_index(parts.rank)))


class RocmAttention(PagedAttention):
    def __init__(self) -> None:
        super().__init__(lambda: find_gpu(identify).tuning, libraries=(AITER,))


class RocmGenerator(GpuGenerator):
    def __init__(self) -> None:
        super().__init__(lambda: find_gpu(identify))


class RocmCommunicator(GpuCommunicator):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank, torch.cuda, "nccl", capturable=True)  # RCCL goes by that name.

    def settle(self) -> None:
        """Torch's watchdog polls unfinished collectives, and on HIP that aborts a capture."""
        for group in filter(None, (self.group, distributed.group.WORLD)):
            group._wait_for_pending_works()
