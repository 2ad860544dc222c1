"""The four parts of the cuda backend."""

from __future__ import annotations

import logging
from typing import Any

import torch

from core.plugin import Footprint, Graph, Parts, Rank, Settings
from core_gpu_kernels import tuning
from core_gpu_kernels.attention import FLASH_ATTENTION_2, FLASH_ATTENTION_3, PagedAttention
from core_gpu_kernels.communicator import GpuCommunicator
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.placement import device_index
from core_gpu_kernels.torch_cuda import Architecture, find_gpu
from core_gpu_kernels.worker import GpuWorker

log = logging.getLogger(__name__)


def identify(found: Any) -> Architecture:
    return Architecture(
        f"sm_{found.major}{found.minor}",
        tuning.nvidia((found.major, found.minor), found.multi_processor_count),
        has_bfloat16=found.major >= 8,
    )


class CudaWorker(GpuWorker):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, find_gpu(identify, device_index(parts.rank)))

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        if not self.gpu.has_bfloat16:
            log.warning(
                "Triton uses no matrix units on %s, so attention, experts and quantised weights "
                "are slow; they need Ampere or later",
                self.gpu.description,
            )
        return super().load(graph, settings)


class CudaAttention(PagedAttention):
    def __init__(self) -> None:
        super().__init__(
            lambda: find_gpu(identify).tuning, libraries=(FLASH_ATTENTION_3, FLASH_ATTENTION_2)
        )


class CudaGenerator(GpuGenerator):
    def __init__(self) -> None:
        super().__init__(lambda: find_gpu(identify))


class CudaCommunicator(GpuCommunicator):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank, torch.cuda, "nccl", capturable=True)
