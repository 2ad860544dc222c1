import torch

from core.plugin import (
    DRAW,
)
from core_gpu_kernels.kernels.sampling import Needs, resolve, sample
from real_shapes import empty, ints


def launches(tuning):
    yield "sampling"
    logits, draws = empty(3, 151_936, dtype=torch.float32), ints(3, DRAW.itemsize // 4)
    everything = Needs(edits=True, random=True, top_k=True, top_p=True, logprobs=5)
    sample(tuning, everything, logits, draws, ints(9), ints(9, 2), ints(1, 4748))
    resolve(ints(9), ints(3))
