"""The attention backend of the GPU plugins, and the vendors' libraries that it can use."""

from core_gpu_kernels.attention.backend import PagedAttention
from core_gpu_kernels.attention.libraries import AITER, FLASH_ATTENTION_2, FLASH_ATTENTION_3
from core_gpu_kernels.attention.ops import AttentionKernels

__all__ = ["AITER", "FLASH_ATTENTION_2", "FLASH_ATTENTION_3", "AttentionKernels", "PagedAttention"]
