import torch

from core.plugin import (
    Attention,
)
from core_gpu_kernels.kernels.attention import attend
from core_gpu_kernels.kernels.paging import Sequences, write
from real_shapes import empty, ints


def attention(
    tuning,
    op,
    steps,
    dtype=torch.bfloat16,
    pairs=0,
    block=16,
    invariant=False,
    fp8=False,
    ahead=False,
):
    heads = 100_000, block, op.kv_heads
    cache = (empty(*heads, op.head_size, dtype=torch.uint8 if fp8 else dtype),) * 2
    cache += (empty(*heads, dtype=torch.float32),) * 2 * fp8
    for count, tokens in steps:
        widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
        q, k, v = empty(tokens, sum(widths), dtype=dtype).split(widths, 1)
        sequences = Sequences(ints(count + 1), ints(count), ints(count, 512))
        angles = empty(tokens, pairs, dtype=torch.float32) if pairs else None
        q, out = write(tuning, op, q, k, v, cache, sequences, angles, angles)
        later = empty(tokens, 1, dtype=torch.float32) if ahead else None
        attend(tuning, invariant, op, q, cache, sequences, out, later)


def launches(tuning):
    one, many, prompt = (1, 1), (256, 256), (3, 8192)
    yield "heads of 128"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, many, (1, 40), prompt], pairs=64)
    attention(tuning, Attention(32, 8, 128, 0.1), [prompt], pairs=64, invariant=True)
    yield "heads of 64"
    attention(tuning, Attention(14, 2, 64, 0.1), [one, prompt], torch.float16)
    yield "heads of 80"
    attention(tuning, Attention(32, 32, 80, 0.1, window=2047), [one, prompt], pairs=16)
    yield "heads of 96"
    attention(tuning, Attention(32, 32, 96, 0.1), [one, prompt], pairs=48)
    yield "heads of 256"
    attention(tuning, Attention(16, 8, 256, 0.1, 4096, 50.0), [one, many, prompt], pairs=128)
    attention(tuning, Attention(16, 8, 256, 0.1, 1024), [one, prompt], ahead=True)
    yield "heads of 512"
    attention(tuning, Attention(8, 2, 512, 1.0), [prompt])
    yield "odd sizes"
    attention(tuning, Attention(9, 3, 7, 0.1, window=1), [one, prompt], pairs=3, block=5)
    yield "an FP8 cache"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, prompt], pairs=64, fp8=True)
    yield "float32 attention"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, prompt], torch.float32, pairs=64)
