"""Captures work of one shape: a layer with `torch.compile`, or a step as an HPU graph.

A graph's replay costs the host the same however many layers it has, and lazy mode compiles equal
layers once by itself. Its outputs are also the same tensors at every replay, which layers could not
share. So lazy mode keeps whole steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from habana_frameworks.torch import hpu
from torch import Tensor

from core.plugin import AllGather, AllReduce, Attention, Graph, Receive, Send
from core.reference import compile_static
from core_plugin_hpu.runtime import bridge

Forward = Callable[..., tuple[Tensor, ...]]


def capture(forward: Forward, inputs: tuple[Tensor, ...], *, pipelined: bool = False) -> Forward:
    """Both modes trace on the first call, so neither needs `inputs`.

    With the tensor cache, an HPU graph holds on to its activations. Intel's pipelines need it.
    """
    if not bridge.LAZY:
        return compile_static(forward, "hpu_backend")
    return cast(Forward, hpu.wrap_in_hpu_graph(_Step(forward), disable_tensor_cache=not pipelined))


def cached_width(stage: Graph) -> int:
    """The values for each token that the tensor cache holds in a graph of this pipeline stage.

    They are those that outlive a `flush`: what the op after it reads and gives, and the residual.
    """
    residual = max(node.width for node in stage.nodes if isinstance(node.op, Send | Receive))
    flushed = (n for n in stage.body if isinstance(n.op, Attention | AllReduce | AllGather))
    return sum(residual + node.width + sum(x.width for x in node.inputs) for node in flushed)


class _Step(torch.nn.Module):
    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self._forward(*tensors)
