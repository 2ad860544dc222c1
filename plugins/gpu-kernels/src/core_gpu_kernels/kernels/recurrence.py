"""The gated delta rule and Mamba 2's scan as one recurrence. For each head and token:

    S *= exp(decay)
    S += outer(k, strength * (v - k @ S))
    output = q @ S

Mamba 2 has no `k @ S`, leaves q and k as long as they are, and adds `skip * v` to the output.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Rows(NamedTuple):
    start: Any
    stride: Any


class Recurrence(NamedTuple):
    """A kernel's argument for either op and its inputs."""

    DELTA: Any
    HEADS: Any
    SHARING: Any
    """The heads that read the same q and k."""
    KEYS: Any
    """A head's state is [KEYS, VALUES]."""
    VALUES: Any
    q: Rows
    k: Rows
    v: Rows
    dt: Rows
    a_log: Any
    dt_bias: Any
    beta: Rows = Rows(None, None)
    skip: Any = None
    LEAST_STEP: Any = tl.constexpr(0.0)
    MOST_STEP: Any = tl.constexpr(0.0)


@triton.jit
def read(rows, row, column, wanted):
    return tl.load(rows.start + row * rows.stride + column, wanted, 0.0)


@triton.jit
def read_shared(op, rows, row, head, key, live):
    """A head's q or k."""
    return read(rows, row, head // op.SHARING * op.KEYS + key, live & (key < op.KEYS))


@triton.jit
def inverse_norm(x):
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)


@triton.jit
def gates(op, row, head, live):
    """The decay and the strength. Both are zero unless `live`, which leaves a state as it is."""
    step = _softplus(read(op.dt, row, head, live).to(tl.float32) + tl.load(op.dt_bias + head))
    if op.DELTA:
        beta = read(op.beta, row, head, live).to(tl.float32)
        small = tl.exp(-tl.abs(beta))
        strength = tl.where(beta < 0, small, 1.0) / (1 + small)
    else:  # Unlike a GPU's minimum and maximum, these keep NaN.
        step = tl.where(step < op.LEAST_STEP, op.LEAST_STEP, step)
        step = tl.where(step > op.MOST_STEP, op.MOST_STEP, step)
        strength = step
    decay = -tl.exp(tl.load(op.a_log + head)) * step
    return tl.where(live, decay, 0.0), tl.where(live, strength, 0.0)


@triton.jit
def _softplus(x):
    """Steps are small, and `1 + small` drops most of their bits. The quotient puts those back."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    slope = tl.where(rounded == 0, 1.0, tl.log(1 + small) / tl.maximum(rounded, 1e-30))
    return tl.where(x > 0, x, 0.0) + small * slope
