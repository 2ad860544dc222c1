"""The reference kernel of `Lora`. No shape depends on which rows use which slot."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from core.graph.ops import Lora


def lora(op: Lora, y: Tensor, x: Tensor, slot: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """`down` is [slots, rank, inputs] and `up` is [slots, outputs, rank].

    All slots count as one adapter of rank `slots * rank`, of which each row keeps its own part.
    """
    (slots, rank, inputs), rows = down.shape, x.shape[0]
    every = torch.arange(1, slots + 1, dtype=torch.float32, device=x.device)
    narrow = functional.linear(x, down.reshape(slots * rank, inputs)).reshape(rows, slots, rank)
    narrow = torch.where((slot.float() == every)[..., None], narrow, torch.zeros_like(narrow))
    # Other slots' values are multiplied by zero, which cancels only finite ones.
    joined = up.transpose(0, 1).reshape(up.shape[1], slots * rank).nan_to_num()
    return torch.where(
        slot > 0, y + functional.linear(narrow.reshape(rows, slots * rank), joined), y
    )
