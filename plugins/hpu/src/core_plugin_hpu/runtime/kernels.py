"""Intel's fused kernels. Core checks each against the reference when a model is loaded."""

from __future__ import annotations

from collections.abc import Callable

import torch
from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from core.plugin import RmsNorm, Rope


def rms_norm(op: RmsNorm, x: Tensor, weight: Tensor) -> Tensor:
    """Over each run of columns as long as `weight`: a whole row, or a head."""
    runs = x.reshape(1, -1, weight.shape[0])  # The kernel wants three dimensions.
    if op.offset:  # In bfloat16, the sum would round a small weight away.
        runs, weight = runs.float(), weight.float() + op.offset
    normal: Tensor = FusedRMSNorm.apply(runs, weight, op.eps)
    return normal.reshape(x.shape).to(x.dtype)


def rope(op: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are float32, so the kernel computes in that, and returns it."""
    heads, width = x.reshape(x.shape[0], -1, op.head_size), 2 * len(op.frequencies)
    cos, sin = torch.cat([cos, cos], -1)[:, None], torch.cat([sin, sin], -1)[:, None]
    turned: Tensor = apply_rotary_pos_emb(
        heads[..., :width], cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE
    ).to(x.dtype)
    if width < op.head_size:
        turned = torch.cat([turned, heads[..., width:]], -1)
    return turned.reshape(x.shape)


KERNELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["rms_norm", "offset_rms_norm", "head_rms_norm"], rms_norm),
    **dict.fromkeys(["rope", "scaled_rope"], rope),
}
