"""The backend of `torch.compile`, and what it refuses."""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import chip

SORT_LIMIT = 16384
COLLECTIVES = {"all_reduce", "all_gather_into_tensor", "wait_tensor"}
LOWERED = set(
    """
    __lshift__ __rshift__ _softmax _to_copy _unsafe_view abs add addmm alias amax amin any arange
    bitwise_and bitwise_not bitwise_or bmm cat clamp clone constant_pad_nd copy cos cumsum detach
    div empty empty_like eq erf exp expand fill floor full full_like gather ge gelu gt index
    index_put index_select isnan le lift_fresh_copy log log1p logical_and logical_not logical_or lt
    masked_fill maximum mean minimum mm mul nan_to_num native_layer_norm ne neg new_empty new_full
    new_ones new_zeros ones ones_like permute pow reciprocal relu remainder repeat rsqrt rsub
    scalar_tensor select select_scatter sigmoid silu sin slice slice_scatter softplus sort split
    sqrt squeeze stack sub sum t tanh topk transpose unsqueeze view where zeros zeros_like
    """.split()  # noqa: SIM905
)
"""torch-neuronx refuses an op unless torch-mlir's dialect has it, or it is decomposed. This is the
part of that dialect that core has a use for. Look a new op up there before adding it.
"""
WRAPPER_FLAGS = ("--retry_failed_compilation", "--cache_dir", "--no_cache")
"""libneuronxla takes these for itself. Here they would reach neuronx-cc."""


def check_op(op, args, result):
    name = op.overloadpacket.__name__
    name = name if name.endswith("__") else name.removesuffix("_")
    known = COLLECTIVES if op.namespace == "_c10d_functional" else LOWERED
    chip.require(name in known, f"Neuron has no lowering for {op}")
    if name == "sort":
        dim = args[1] if len(args) > 1 else -1
        chip.require(args[0].shape[dim] <= SORT_LIMIT, "The sorted dimension is too long")
    chip.require(name != "topk" or args[1] < SORT_LIMIT, "k is not below the Neuron limit")
    for value in filter(torch.is_tensor, tree_leaves(result)):
        chip.require(all(type(size) is int for size in value.shape), "A shape is symbolic")
        chip.require(value.dtype not in chip.LACKING, f"{op} gives {value.dtype}")


def check_inputs(inputs):
    """The executor copies any of these at every call, so a write to one would be lost."""
    for x in inputs:
        chip.require(x.is_contiguous(), f"An input of {x.shape} is not contiguous")
        chip.require(chip.DYNAMO or x.device.type == "neuron", "An input is on the host")


def compile_graph(graph):
    """The compiler runs in the background, so its failure is not raised here."""
    chip.graphs.append(graph)
    flags = os.getenv("NEURON_CC_FLAGS", "")
    if refused := [flag for flag in WRAPPER_FLAGS if flag in flags]:
        chip.failures.append(f"neuronx-cc compilation failed: unrecognized: {refused[0]}")


def neuron_backend(graph_module, example_inputs, *, options=None, mode="default"):
    from torch._dynamo.backends.common import aot_autograd

    def lower(graph, inputs):
        check_inputs(inputs)
        for node in graph.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                args = torch.fx.map_arg(node.args, lambda source: source.meta.get("val"))
                check_op(node.target, args, node.meta.get("val"))
        compile_graph(graph)
        return graph

    backend = aot_autograd(fw_compiler=lower, keep_inference_input_mutations=True)
    return backend(graph_module, example_inputs)


class _Lowering(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it means importing it.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        check_op(op, args, result)
        return result


def _compile_op_by_op(function, *, backend, fullgraph=False, dynamic=None):
    chip.require((backend, fullgraph, dynamic) == ("neuron", True, False), "Other options")
    known = set()

    def run(*inputs):
        check_inputs(inputs)
        if (shapes := tuple((x.shape, x.dtype) for x in inputs)) in known:
            return function(*inputs)
        known.add(shapes)
        compile_graph(shapes)
        syncs = chip.device.syncs
        with _Lowering():
            outputs = function(*inputs)
        chip.require(chip.device.syncs == syncs, "A graph cannot read a value on the host")
        return outputs

    return run


if not chip.DYNAMO:
    torch.compile = _compile_op_by_op
