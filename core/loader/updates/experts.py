"""transformers stacks a layer's experts. A checkpoint may not, or may stack their transposes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from core.loader.updates.names import Names, common_form
from core.weights.dtypes import DType, itemsize
from core.weights.stored import Stored

STACK = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_bias)?")
INPUTS_FIRST = {"gpt_oss", "llama4", "llama4_text"}
"""The types whose modules hold [experts, inputs, outputs]. The others hold the transposes."""
ALTERNATING = {"gpt_oss"}
"""The types whose gate and up outputs alternate. The others have all of the gate's first."""

Shape = tuple[int, ...]


class Stack(NamedTuple):
    """Where a stack of one layer goes."""

    layer: str
    targets: list[list[str]]
    """For each expert, its one or two tensors; or only the checkpoint's own stack."""
    is_split: bool
    layouts: dict[bool, Shape]
    """The shape that it may have, by whether it then has to be transposed."""


def find_stack(name: str, names: Names, stored: Mapping[str, Stored], family: str) -> Stack | None:
    if not (match := STACK.fullmatch(common_form(name))):
        return None
    layer, role, is_bias = match.groups()
    usual = family in INPUTS_FIRST and not is_bias
    if whole := names.find(name):
        shape = stored[whole].shape
        layouts = {False: shape}
        if not is_bias and usual != _stores_inputs_first(layer, names, stored):
            layouts[True] = _transposed(shape)
        return Stack(layer, [[whole]], False, layouts)
    targets: list[list[str]] = []
    leaves = [f"{part}_proj.{'bias' if is_bias else 'weight'}" for part in role.split("_")]
    while all(found := [names.find(f"{layer}.{len(targets)}.{leaf}") for leaf in leaves]):
        targets.append(cast(list[str], found))
    if not targets:
        return None
    outputs, *inputs = stored[targets[0][0]].shape
    shape = len(targets), len(leaves) * outputs, *inputs
    return Stack(layer, targets, True, {usual: _transposed(shape) if usual else shape})


def _stores_inputs_first(layer: str, names: Names, stored: Mapping[str, Stored]) -> bool:
    both, down = (names.find(f"{layer}.{role}_proj") for role in ("gate_up", "down"))
    if not both or not down:
        return False
    inner, width = stored[down].shape[-2:]
    return stored[both].shape[1:] == (width, 2 * inner)


def _transposed(shape: Shape) -> Shape:
    return *shape[:-2], *shape[:-3:-1]


def unstacked(stacks: Mapping[str, tuple[Stack, Stored]], family: str) -> list[tuple[str, Stored]]:
    """The checkpoint's tensors, as views of the stacks that were given under these names."""
    fits = {
        name: [turn for turn, shape in stack.layouts.items() if shape == values.shape]
        for name, (stack, values) in stacks.items()
    }
    # A square matrix fits either way, but its layer's other stack is never square too.
    shown = {
        stack.layer: fits[name][0]
        for name, (stack, _) in stacks.items()
        if len(stack.layouts) == 2 and len(fits[name]) == 1
    }
    found: list[tuple[str, Stored]] = []
    for name, (stack, values) in stacks.items():
        turn = fits[name][0] if len(fits[name]) == 1 else shown.get(stack.layer)
        if turn is None:
            raise ValueError(
                f"The matrices of {name} are square, so their layout does not show; pass both "
                "stacks of its layer in one call"
            )
        if turn:
            values = replace(
                values, shape=_transposed(values.shape), strides=_transposed(values.strides)
            )
        if stack.is_split:
            found += _split(stack, values, family)
        else:
            found.append((stack.targets[0][0], values))
    return found


def _split(stack: Stack, values: Stored, family: str) -> list[tuple[str, Stored]]:
    parts, size = len(stack.targets[0]), itemsize(cast(DType, values.dtype))
    (_, rows, *columns), (between, down, *across) = values.shape, values.strides
    start, step = (1, parts) if family in ALTERNATING else (rows // parts, 1)
    first = replace(values, shape=(rows // parts, *columns), strides=(step * down, *across))
    return [
        (name, replace(first, offset=(expert * between + part * start * down) * size))
        for expert, own in enumerate(stack.targets)
        for part, name in enumerate(own)
    ]
