"""The backend of `torch.compile`."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import register_backend

from . import card
from .utils.internal import is_lazy


def _check(graph, inputs):
    for node in graph.graph.nodes:
        has_nan = any(isinstance(each, float) and each != each for each in node.args)
        card.require(not has_nan, f"A NaN constant takes {node} out of the compiled graph")
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            card.require(all(type(size) is int for size in value.shape), "A shape is symbolic")
            card.require(value.dtype not in card.LACKING, f"{node} gives {value.dtype}")
    card.compiled.append(graph)
    return graph


@register_backend
def hpu_backend(graph_module, example_inputs, **kwargs):
    card.require(not is_lazy(), "torch.compile needs PT_HPU_LAZY_MODE=0")
    backend = aot_autograd(fw_compiler=_check, keep_inference_input_mutations=True)
    return backend(graph_module, example_inputs)
