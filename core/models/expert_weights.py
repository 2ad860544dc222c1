"""Reading a layer's experts, whether a checkpoint stacks them or stores them one by one."""

from __future__ import annotations

from typing import NamedTuple

from core.models.blocks import GATED, runs, runs_by_head
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight

Stack = tuple[Weight, ...]
"""A matrix or a vector for each expert."""


class GatedExperts(NamedTuple):
    gate: Stack
    up: Stack
    down: Stack


def expert_matrices(w: Checkpoint, name: str, count: int, rows: int, columns: int) -> Stack:
    if name in w:
        return w.matrices(name, count, rows, columns)
    return tuple((w / expert / name).weight(rows, columns) for expert in range(count))


def gated_experts(
    w: Checkpoint,
    count: int,
    inner: int,
    width: int,
    *,
    names: tuple[str, str, str] = GATED,
    stacks: tuple[str, str] = ("gate_up_proj", "down_proj"),
    alternating: bool = False,
) -> GatedExperts:
    """`names` are one expert's gate, up and down matrices, and `stacks` those of all at once.

    The first stack has an expert's gate rows and then its up rows, unless they are `alternating`.
    """
    if stacks[0] not in w:
        if f"0.{GATED[0]}.weight" in w:  # A quantiser that splits stacks names their parts so.
            names = GATED
        gate, up = (expert_matrices(w, name, count, inner, width) for name in names[:2])
        return GatedExperts(gate, up, expert_matrices(w, names[2], count, width, inner))
    shapes = [(2 * inner, width), (width, inner)]
    # Some checkpoints stack [inputs, outputs]. The two stacks cannot both be square, so it shows.
    stored = [w.tensors[w.prefix + name].shape[1:] for name in stacks if name in w]
    is_transposed = stored == [shape[::-1] for shape in shapes]
    both, down = (
        tuple(matrix.transposed() for matrix in w.matrices(name, count, *shape[::-1]))
        if is_transposed
        else w.matrices(name, count, *shape)
        for name, shape in zip(stacks, shapes, strict=True)
    )
    return GatedExperts(*_gate_and_up(both, inner, alternating), down)


def gated_expert_biases(
    w: Checkpoint, count: int, inner: int, width: int, *, alternating: bool = False
) -> GatedExperts:
    if "gate_up_proj_bias" in w:
        both = w.vectors("gate_up_proj_bias", count, 2 * inner)
        down = w.vectors("down_proj_bias", count, width)
        return GatedExperts(*_gate_and_up(both, inner, alternating), down)
    sizes = zip(GATED, (inner, inner, width), strict=True)
    return GatedExperts(
        *(tuple((w / expert / name).bias(size) for expert in range(count)) for name, size in sizes)
    )


def _gate_and_up(both: Stack, inner: int, alternating: bool) -> tuple[Stack, Stack]:
    gate, up = runs_by_head(inner, 1, 1) if alternating else runs(inner, inner)
    return tuple(each.take(gate) for each in both), tuple(each.take(up) for each in both)
