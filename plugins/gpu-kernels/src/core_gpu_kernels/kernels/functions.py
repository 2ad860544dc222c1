"""Elementwise functions of float32, from what the Triton of every vendor has."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def swish(x, alpha):
    return x / (1 + tl.exp(tl.minimum(-alpha * x, 88.0)))


@triton.jit
def e4m3_over_256(codes):
    """Read as float16, whose bias is 8 more, the same fields give a 256th, even if subnormal."""
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        y = tl.where(x < 0, 0.0, x * x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        y = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(KIND == "silu")
        y = swish(x, 1.0)
    return y


ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
