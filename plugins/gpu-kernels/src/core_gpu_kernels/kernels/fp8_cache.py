"""The codes of an FP8 KV cache, as `TorchAttention` makes them.

They are E4M3, but travel as bytes and are converted by their bits. NVIDIA has no such type before
sm_89, and that of AMD's gfx942 has another bias.
"""

import triton
import triton.language as tl

from core_gpu_kernels.kernels.functions import e4m3_over_256

SMALLEST_PEAK = tl.constexpr(0x0DA24260)
"""The bits of 1e-30, which keeps the scale of a head of zeros from being zero."""
SMALLEST_EXPONENT = tl.constexpr(127 - 6)
"""E4M3's, with the bias of float32."""


@triton.jit
def store_codes(codes, scales, x, inside, real):
    """Round [tokens, heads, columns], whose padding is zeros, with a scale for each head."""
    x = x.to(tl.float32)
    # As integers, sizes keep their order, and NaN is the largest where a float's max would drop it.
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True)
    scale = tl.maximum(peak, SMALLEST_PEAK).to(tl.float32, bitcast=True) * (1 / 448)
    size = tl.div_rn(tl.abs(x), scale)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, SMALLEST_EXPONENT)
    # This float's last bit is worth one step of E4M3, so adding it rounds to the nearest even.
    anchor = (exponent + 20) << 23
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = steps + 8 * (exponent - SMALLEST_EXPONENT) + tl.where(x < 0, 128, 0)
    tl.store(codes, code.to(tl.uint8), inside)
    tl.store(scales, scale, real)


@triton.jit
def load_codes(codes, scales, inside, real):
    """Float16 numbers of four significant bits, and the float32 factor of each row."""
    numbers = e4m3_over_256(tl.load(codes, inside, 0).to(tl.uint16))
    return numbers, tl.load(scales, real, 0.0) * 256
