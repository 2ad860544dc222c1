"""Captures a step of one shape: as an HPU graph in lazy mode, or with `torch.compile`."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import cast

import torch
from habana_frameworks.torch import hpu
from torch import Tensor

from core_plugin_hpu.runtime import bridge

Forward = Callable[..., tuple[Tensor, ...]]
Capture = Callable[[Forward, tuple[Tensor, ...]], Forward]


def capture(forward: Forward, inputs: tuple[Tensor, ...]) -> Forward:
    """Both modes trace on the first call, so neither needs `inputs`."""
    return _graphed(forward) if bridge.LAZY else _compiled(forward)


def leave_eager(forward: Forward, inputs: tuple[Tensor, ...]) -> Forward:
    return forward


def _compiled(forward: Forward) -> Forward:
    def step(*tensors: Tensor) -> tuple[Tensor, ...]:
        return forward(*tensors)

    # Dynamo caches compilations by code object, tries them in turn, and allows only a few. With
    # its own code object, each shape has one entry and never reaches the recompile limit.
    own = types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)
    return cast(Forward, torch.compile(own, backend="hpu_backend", fullgraph=True, dynamic=False))


class _Step(torch.nn.Module):
    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._forward(*tensors)


def _graphed(forward: Forward) -> Forward:
    """With the tensor cache, every graph would hold on to all of its activations."""
    return cast(Forward, hpu.wrap_in_hpu_graph(_Step(forward), disable_tensor_cache=True))
