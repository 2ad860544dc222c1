"""A backend that runs projections in plain torch, as a plugin's author would first write them."""

from dataclasses import replace

import torch

from core.reference import KERNELS, Packed, ShortKernel, TorchAttention, TorchWorker, unpack
from core.reference.attention import _attend

PLAIN = dict(KERNELS)
ROWS = 6


class SplitAttention(TorchAttention):
    def attend_written(self, op, q, cache, meta):
        order, *groups = meta[2:]
        outputs = [_attend(op, q, cache, *groups[i : i + 3]) for i in range(0, len(groups), 3)]
        return torch.cat(outputs).index_select(0, order).to(q.dtype)


def bind(op, weights):
    weight, bias = weights[op.linears]
    widths = [each.weight.shape[0] for each in op.linears]
    norm, norm_weights = op.norm, weights.get(op.norm)
    gains = [weights[each][0] for each in op.head_norms]

    def run(x, rows=None, addend=None, residual=None, cos=None, sin=None, cache=None, meta=None):
        total = x = x + addend if op.sums else x
        x = x.index_select(0, rows) if op.picks else x
        x = x if norm is None else PLAIN[norm.name](norm, x, *norm_weights)
        y = PLAIN["linear"](None, x, unpack(weight, x.dtype) if packed else weight, bias)
        parts = list(y.split(widths, 1))
        if op.adds:
            y = y + (residual.index_select(0, rows) if op.picks else residual)
        elif op.activation is not None:
            y = PLAIN[op.activation.name](op.activation, parts[op.gate])
            y = y * parts[1 - op.gate] if len(parts) == 2 else y
        elif op.attention is not None:
            for i, gain in enumerate(gains):
                parts[i] = PLAIN["head_rms_norm"](op.head_norms[i], parts[i], gain)
            for i in range(0 if op.rope is None else 2):
                parts[i] = PLAIN["rope"](op.rope, parts[i], cos, sin)
            for i in range(2):
                cache[i].index_put_(meta[:2], parts[1 + i].reshape(-1, *cache[i].shape[2:]))
            y = parts[0]
        return (y, total) if op.sums else y

    packed = isinstance(weight, Packed)
    return run


def offering(bind=bind):
    kernel = ShortKernel(bind, ROWS)
    return {"merged_linear": KERNELS["linear"], "projection": kernel, "qkv_projection": kernel}


def projecting(bind=bind):
    """A worker's factory."""
    return lambda parts: TorchWorker(
        replace(parts, attention=SplitAttention()), kernels=offering(bind)
    )
