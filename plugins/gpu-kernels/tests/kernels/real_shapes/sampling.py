import torch

from core.plugin import DRAW
from core_gpu_kernels.kernels.noise import gumbel
from core_gpu_kernels.kernels.sampling import resolve, sample, score
from real_shapes import empty, ints


def launches(tuning):
    draws = ints(3, DRAW.itemsize // 4)
    for vocabulary, dtype in (151_936, torch.bfloat16), (262_208, torch.float32):
        yield f"sampling from {vocabulary} logits"
        logits, masks = empty(3, vocabulary, dtype=dtype), ints(1, vocabulary // 32)
        tokens = sample(tuning, logits, draws, ints(9), ints(9, 2), masks, previous=ints(3))
    score(tuning, logits, draws, tokens, 5)
    gumbel(tuning, draws, 850)
    resolve(ints(9), ints(3))
