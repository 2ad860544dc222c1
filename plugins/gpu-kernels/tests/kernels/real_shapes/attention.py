import numpy as np
import torch

from core.plugin import (
    Attention,
    Batch,
    ChunkedAttention,
    EncoderAttention,
    LatentAttention,
    LookaheadAttention,
    RangeAttention,
    Rope,
    SinkAttention,
    Weight,
)
from core_gpu_kernels.attention import AttentionKernels
from core_gpu_kernels.kernels.paging import Cache, write
from core_gpu_kernels.kernels.rope import rope
from real_shapes import ANY, empty, ints

DECODE, PROMPT, MIXED = [1], [500], [1, 499]
"""The tokens of each sequence. The first takes the short tile, and the second the long one."""


def meta(kernels, op, counts, block=16):
    starts, cached = np.cumsum([0, *counts], dtype=np.int32), np.zeros(len(counts), np.int32)
    table = np.ones((len(counts), 512), np.int32)
    batch = Batch(np.zeros(starts[-1], np.int32), starts, cached, table, block)
    return tuple(ints(*array.shape) for array in kernels.planner(op)(batch))


def operands(op, tokens, dtype=torch.bfloat16):
    widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
    return empty(tokens, sum(widths), dtype=dtype).split(widths, 1)


def paged(op, dtype=torch.bfloat16, block=16, fp8=False):
    heads = 100_000, block, op.kv_heads
    cache = (empty(*heads, op.head_size, dtype=torch.uint8 if fp8 else dtype),) * 2
    return cache + (empty(*heads, dtype=torch.float32),) * 2 * fp8


def attention(tuning, op, counts, dtype="bfloat16", pairs=0, block=16, invariant=False, fp8=False):
    kernels, tokens = AttentionKernels(tuning, dtype, fp8, invariant), sum(counts)
    cache, work = paged(op, getattr(torch, dtype), block, fp8), meta(kernels, op, counts, block)
    angles = [empty(tokens, pairs, dtype=torch.float32)] * 2 if pairs else []
    qkv = operands(op, tokens, getattr(torch, dtype))
    q = write(tuning, op.kv_heads, *qkv, Cache(*cache), work[0], *angles)
    ahead = empty(tokens, 1, dtype=torch.float32) if isinstance(op, LookaheadAttention) else None
    kernels.written(op, q, cache, work, ahead)


def launches(tuning):
    llama = Attention(32, 8, 128, 0.1)
    yield "heads of 128"
    attention(tuning, llama, MIXED, pairs=64)
    attention(tuning, llama, DECODE, pairs=64, invariant=True)
    yield "heads of 64"
    attention(tuning, Attention(14, 2, 64, 0.1), MIXED, "float16")
    yield "heads of 96"
    attention(tuning, Attention(32, 32, 96, 0.1, window=2047), MIXED, pairs=16)
    yield "heads of 256"
    attention(tuning, Attention(16, 8, 256, 0.1, 4096, 50.0), MIXED, pairs=128)
    attention(tuning, LookaheadAttention(16, 8, 256, 0.1, 1024), PROMPT)
    yield "heads of 512"
    attention(tuning, Attention(8, 2, 512, 1.0), PROMPT)
    yield "odd sizes"
    attention(tuning, Attention(9, 3, 7, 0.1, window=1), MIXED, pairs=3, block=5)
    yield "an FP8 cache"
    attention(tuning, llama, MIXED, pairs=64, fp8=True)
    yield "float32 attention"
    attention(tuning, llama, MIXED, "float32", pairs=64)

    kernels, tokens = AttentionKernels(tuning, "bfloat16"), sum(MIXED)
    yield "sinks"
    op, sinks = SinkAttention(64, 8, 64, 0.125, ANY, 128), empty(64, dtype=torch.float32)
    q, k, v = operands(op, tokens)
    q = rope(tuning, Rope(64, (1.0,) * 32), q, *[empty(tokens, 32, dtype=torch.float32)] * 2)
    kernels.sink_attention(op, q, k, v, sinks, paged(op), meta(kernels, op, MIXED))
    yield "chunks"
    op = ChunkedAttention(40, 8, 128, 0.1, 8192)
    kernels.chunked_attention(op, *operands(op, tokens), paged(op), meta(kernels, op, PROMPT))
    yield "latents"
    op = LatentAttention(16, 64, 0.1, *[Weight.zeros("up", (16 * 128, 512))] * 2)
    given = [empty(tokens, width) for width in (16 * 128, 16 * 64, 512, 64)]
    cache = empty(100_000, 16, 512), empty(100_000, 16, 64)
    kernels.latent_attention(op, *given, *[empty(2048, 512)] * 2, cache, meta(kernels, op, MIXED))
    yield "encoders"
    op = EncoderAttention(12, 12, 64, 0.125)
    for bias, counts in (None, MIXED), (empty(12, 257), PROMPT):
        kernels.encoder_attention(op, *operands(op, tokens), bias, (), meta(kernels, op, counts))
    op, reach = RangeAttention(16, 16, 80, 0.1, 64), empty(tokens, 2, dtype=torch.float32)
    kernels.range_attention(op, *operands(op, tokens), reach, (), meta(kernels, op, PROMPT))
