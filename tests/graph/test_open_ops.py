"""An op that core has never seen, on workers that have and have not heard of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch

from core.config import EngineConfig
from core.engine.fallback import worker_for
from core.engine.spec_decode.setup import draft_for
from core.executor import microbatches
from core.executor.discovery import create_parts, open_device
from core.executor.hosted_model import Draft
from core.executor.lowering import lower
from core.executor.model_runner import ModelRunner
from core.graph.functions import attention, causal_conv, sigmoid
from core.graph.sharding import shard
from core.models import ByColumn, Op, activate, apply, linear, named_input, named_output
from core.plugin import (
    OPS,
    Attention,
    Backend,
    Capabilities,
    Graph,
    GroupSizes,
    Rank,
    State,
    Weight,
)
from core.reference import TorchWorker
from core.testing import Chunk, Harness, table
from tests.graph.ranks import logits_of

VALUES = np.random.default_rng(0).normal(size=(9, 6)).astype(np.float32)
EVERY = [Chunk(range(9), [1])]


@dataclass(frozen=True)
class Square(Op):
    name = "square"

    def decompose(self, x):
        return x * x


@dataclass(frozen=True)
class SquaredRelu(Op):
    name = "squared_relu"

    def decompose(self, x):
        return apply(Square(), activate(x, "relu"))

    def reference(self, x):
        return x.relu().square()


@dataclass(frozen=True, slots=True)
class Shift(Op):
    unused: Weight | None
    by: Weight
    name = "shift"
    split = ByColumn()

    def reference(self, x, unused, by):
        assert unused is None and by.dtype == torch.float32
        return x + by.to(x.dtype)


@dataclass(frozen=True)
class RunningSum(Op):
    """Written from the manual's description of `meta`."""

    name = "running_sum"
    cache = State(((6,),))

    def reference(self, x, cache, meta):
        order, *rectangles = meta
        sums = []
        for i in range(0, len(rectangles), 5):
            rows, _, before, read, write = rectangles[i : i + 5]
            sums.append(x[rows].cumsum(1) + (cache[0][read] * (before > 0)[:, None])[:, None])
            cache[0][write] = sums[-1][:, -1]
        return torch.cat([each.flatten(0, 1) for each in sums])[order]


@dataclass(frozen=True)
class Composite(Op):
    """It has no reference."""

    build: Callable
    name = "composite"

    def decompose(self, x):
        return self.build(x)


def on_torch(**options):
    return TorchWorker(create_parts(Backend(name="any", api=1), Rank()), **options)


def shifted(x):
    return apply(Shift(None, Weight.from_array("by", np.arange(x.width))), x)


def test_a_native_worker_runs_an_op_through_its_nested_decomposition(caplog):
    with Harness(open_device("cpu")[1], apply(SquaredRelu(), table(VALUES)), device="cpu") as run:
        np.testing.assert_allclose(run.values(EVERY), VALUES.clip(0) ** 2)
    assert "slow path, as several simpler ops: squared_relu" in caplog.text


def test_the_reference_serves_when_the_decomposition_needs_an_op_that_is_missing(caplog):
    worker = on_torch(capabilities=Capabilities(ops=OPS - {"relu"}))
    with Harness(worker, apply(SquaredRelu(), table(VALUES))) as run:
        np.testing.assert_allclose(run.values(EVERY), VALUES.clip(0) ** 2)
    assert "slow path, in plain torch: squared_relu" in caplog.text


@pytest.mark.parametrize("device", ["torch", "cpu"])
def test_an_op_may_decompose_into_ops_that_run_by_their_references(device, caplog):
    output = apply(Composite(lambda x: shifted(sigmoid(x))), table(VALUES))
    worker = on_torch() if device == "torch" else open_device(device)[1]
    worker = worker_for(Graph.ending_at(output), worker, EngineConfig(model="m", device="cpu"))
    with Harness(worker, output) as run:
        expected = 1 / (1 + np.exp(-VALUES)) + np.arange(6)
        np.testing.assert_allclose(run.values(EVERY), expected, atol=1e-6)
    assert "simpler ops: composite" in caplog.text and "torch: shift, sigmoid" in caplog.text


def test_speculation_is_refused_with_a_state_that_a_decomposition_brings():
    op = Composite(lambda x: causal_conv(x, Weight.from_array("taps", VALUES[:6])))
    model = mock.Mock(graph=Graph.ending_at(apply(op, table(VALUES))), pooling=None)
    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    with pytest.raises(ValueError, match=r"recurrent layers \(causal_conv\)"):
        draft_for(on_torch(), model, EngineConfig(model="m", speculative_config=speculation))


def test_a_model_and_its_draft_model_are_told_that_they_have_no_groups():
    workers, output = [on_torch(), on_torch()], table(VALUES)
    for worker in workers:
        worker.size_groups = mock.Mock()
    graph, config = Graph.ending_at(output), EngineConfig(model="m")
    ModelRunner(workers[0], graph, config, 64, draft=Draft(graph), new_worker=lambda: workers[1])
    assert [worker.size_groups.mock_calls for worker in workers] == [[mock.call(GroupSizes())]] * 2


def test_a_backends_kernel_comes_first_and_is_no_slow_path(caplog):
    kernel = mock.Mock(side_effect=lambda op, x: x.relu() ** 2)
    capabilities = Capabilities(ops=OPS | {"squared_relu"})
    worker = on_torch(capabilities=capabilities, kernels={"squared_relu": lambda *a: kernel(*a)})
    with Harness(worker, apply(SquaredRelu(), table(VALUES))) as run:
        kernel.reset_mock()
        np.testing.assert_allclose(run.values(EVERY), VALUES.clip(0) ** 2)
    assert kernel.call_count == 1 and "slow path" not in caplog.text


def test_a_declined_op_and_a_promise_that_a_reference_would_break_are_refused():
    output = shifted(table(VALUES))
    with pytest.raises(ValueError, match="needs shift"):
        Harness(on_torch(capabilities=Capabilities(declined_ops=frozenset({"shift"}))), output)
    with pytest.raises(ValueError, match=r"no kernel for shift.*leave out batch_invariant"):
        Harness(
            on_torch(capabilities=Capabilities(batch_invariant=True)), output, batch_invariant=True
        )


def test_a_native_worker_on_the_host_gives_way_to_torch_unless_an_option_forbids_it(caplog):
    graph, config = Graph.ending_at(shifted(table(VALUES))), EngineConfig(model="m", device="cpu")
    assert isinstance(worker_for(graph, open_device("cpu")[1], config), TorchWorker)
    assert "the reference of shift and plain torch" in caplog.text
    with pytest.raises(ValueError, match=r"reference of shift.*leave out quantization"):
        worker_for(graph, open_device("cpu")[1], config.model_copy(update={"quantization": "int8"}))


def test_an_op_that_splits_by_column_is_sharded_with_its_weights():
    up, down = VALUES[:7], VALUES[:7].T
    x = linear(table(VALUES), Weight.from_array("up", up))
    graph = Graph.ending_at(linear(shifted(x), Weight.from_array("down", down)) + table(VALUES))
    assert [n.width for n in shard(graph, 2, 1)[1].nodes if n.op.name == "shift"] == [4]
    expected = (VALUES @ up.T + np.arange(7)) @ down.T + VALUES
    np.testing.assert_allclose(logits_of(graph, 2, 1, list(range(9))), expected[2:], atol=1e-4)


def test_a_head_that_ranks_share_is_not_summed_once_for_each():
    def dense(x, name, width):
        values = np.random.default_rng(ord(name)).normal(size=(width, x.width))
        return linear(x, Weight.from_array(name, values))

    x, tokens = table(VALUES), list(range(9))
    q, k, v = dense(x, "q", 4), dense(x, "k", 2), dense(x, "v", 2)
    mixed = attention(q, k, v, Attention(2, 1, 2, 0.1))
    graph = Graph.ending_at(x + dense(mixed, "o", 6) + dense(v, "r", 6))
    whole, split = (logits_of(graph, ranks, 1, tokens) for ranks in (1, 2))
    np.testing.assert_allclose(split, whole, atol=1e-4)


def test_an_op_may_keep_a_state():
    with Harness(on_torch(), apply(RunningSum(), table(VALUES))) as run:
        run.values([Chunk(range(4), [1], slots=(1, 2)), Chunk([8, 8], [3])])
        found = run.values([Chunk([8], [3], 2), Chunk(range(4, 9), [1], 4, slots=(2, 1))])
    np.testing.assert_allclose(found, [3 * VALUES[8], *VALUES.cumsum(0)[4:]], atol=1e-5)


def test_a_worker_that_cannot_size_states_refuses_a_recurrent_model():
    inner = on_torch()
    methods = {name: getattr(inner, name) for name in ("capabilities", "memory", "load", "close")}
    with pytest.raises(ValueError, match=r"recurrent layers.*no size_groups"):
        Harness(type("Older", (), methods), apply(RunningSum(), table(VALUES)))


@pytest.mark.parametrize("device", ["torch", "cpu"])
def test_micro_batches_carry_named_values(device):
    worker = on_torch() if device == "torch" else open_device(device)[1]
    x = named_output(table(VALUES) + named_input("extra", 6), "sum")
    with Harness(worker, x * x) as run:
        plan = replace(run.plan(EVERY, [8]), inputs={"extra": 2 * VALUES})
        parts = microbatches.cut(plan, 2, 2, ())
        result = microbatches.join(plan, [run.run(part) for part in parts])
    assert len(parts) == 4
    np.testing.assert_allclose(result.outputs["sum"], 3 * VALUES, atol=1e-6)


def test_ops_that_a_backend_could_mistake_for_its_own_are_refused():
    x = table(VALUES)
    with pytest.raises(TypeError, match="as an op of core's is"):
        apply(type("Mine", (Op,), {"name": "relu"})(), x)
    with pytest.raises(TypeError, match="cannot subclass Attention"):
        apply(type("Mine", (Attention,), {"name": "mine"})(1, 1, 6, 1.0), x, x, x)
    with pytest.raises(TypeError, match="must be a frozen dataclass"):
        apply(type("Mine", (Op,), {"name": "mine"})(), x)
    with pytest.raises(TypeError, match="decompose of square must give"):
        lower(Graph.ending_at(apply(Square(), x, width=5)), Capabilities(), EngineConfig(model="m"))
