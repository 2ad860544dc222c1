"""The reference for experts, where conformance cannot see it: what it reads, and its pieces."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from core.graph import functions as f
from core.plugin import Graph
from core.reference import KERNELS, moe
from core.testing.conformance import maths
from core.testing.conformance.graphs import TOKENS, Graphs


def case(rows):
    """2 of 9 experts: the op, its kernel's arguments, and what it should give."""
    graphs = Graphs()
    node = graphs.experts(graphs.input(12), graphs.values(TOKENS, 9), chosen=2, inner=7)
    tokens = list(range(rows))
    inputs = [source.op.table.read_float32()[:rows] for source in node.inputs]
    groups = node.op.gate, node.op.up, node.op.down
    stacks = [np.stack([weight.read_float32() for weight in group]) for group in groups]
    expected = maths.evaluate(Graph.ending_at(node), tokens) if rows else np.zeros((0, 12))
    return node.op, [torch.from_numpy(array) for array in inputs + stacks], expected


def test_decoding_reads_only_the_experts_chosen():
    op, arguments, _ = case(rows=1)
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if any(arg is stack for arg in args for stack in arguments[2:]):
                reads.append((function.overloadpacket, set(args[-1].tolist())))
            return function(*args, **kwargs or {})

    with Watch():
        KERNELS["experts"](op, *arguments)
    chosen = set(arguments[1].topk(2).indices[0].tolist())
    assert reads == [(torch.ops.aten.index_select, chosen)] * 3


@pytest.mark.parametrize("rows", [0, 4, 5, 30])
def test_experts_that_take_turns_give_the_same(rows, monkeypatch):
    monkeypatch.setattr(moe, "MAX_EXPERT_VALUES", 250)
    op, arguments, expected = case(rows)
    np.testing.assert_allclose(KERNELS["experts"](op, *arguments), expected, atol=1e-5)


@pytest.mark.parametrize("rows", [3, 30])
def test_a_row_without_finite_scores_spoils_only_itself(rows):
    op, arguments, expected = case(rows)
    arguments[1][0] = np.nan
    found = KERNELS["experts"](op, *arguments)
    assert found[0].isnan().all()
    np.testing.assert_allclose(found[1:], expected[1:], atol=1e-5)


def test_inputs_of_the_wrong_width_are_refused():
    graphs = Graphs()
    node = graphs.experts(graphs.input(12), graphs.values(TOKENS, 9), chosen=2, inner=7)
    x, scores = node.inputs
    with pytest.raises(TypeError, match="9 experts take a score each"):
        f.experts(x, x, node.op)
    with pytest.raises(TypeError, match="all of one size"):
        f.experts(scores, scores, node.op)
