"""New values give the bits of a fresh load, in whatever form the device holds a weight."""

import contextlib
import itertools
import os
from dataclasses import dataclass, replace

import numpy as np
import psutil
import pytest
import torch

from core.config import EngineConfig
from core.executor.hosted_model import Draft
from core.graph import functions as f
from core.graph import ops
from core.loader.model_info import load_model_info
from core.plugin import Buckets, Capabilities, Graph, Weight
from core.reference import TorchWorker
from core.reference.fusion import FUSED
from core.testing import Harness, random_quantized, table, tiny_model
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.simulated import SimulatedDevice, dynamic_worker, static_worker
from tests.executor import every_op, quantized_ops
from tests.executor.hosting import (
    PROMPT,
    WIDTH,
    assert_as_equations,
    assert_encodes,
    changed,
    decoder,
    logits,
    moved,
    plan_of,
    start,
    tower,
)
from tests.executor.parts import default_parts

GRAPH = decoder()


def plain():
    return TorchWorker(default_parts())


def merging():
    return TorchWorker(default_parts(), kernels={"merged_linear": FUSED["merged_linear"]})


class FirstRelease:
    """A worker with none of the optional methods."""

    def __init__(self):
        worker = plain()
        for name in "capabilities", "memory", "load", "start", "step", "close":
            setattr(self, name, getattr(worker, name))


def assert_as_loaded(runner, graph, changes, **options):
    np.testing.assert_array_equal(
        logits(runner), logits(start(changed(graph, changes), **{"new_worker": plain} | options))
    )


@pytest.mark.parametrize("new_worker", [plain, merging])
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int4"}])
def test_some_weights_and_then_all(new_worker, options):
    runner, some, every = start(GRAPH, new_worker, **options), GRAPH.weights[::3], GRAPH.weights
    for changes in moved(some), moved(every, 1), {weight: weight for weight in every}:
        assert runner.replace_weights(changes)
        assert_as_loaded(runner, GRAPH, changes, new_worker=new_worker, **options)


def test_the_cache_keeps_its_contents():
    runner, last = start(GRAPH, plain), moved(GRAPH.weights[-3:])
    logits(runner, PROMPT[:-1])
    assert runner.updates_in_place and runner.replace_weights(last)
    assert_as_equations(logits(runner, PROMPT[-1:], len(PROMPT) - 1), changed(GRAPH, last))


def test_the_weights_of_every_op():
    def run(harness):
        return harness.run(every_op.planned(harness, every_op.STEPS[0])).logits

    graph, options = Graph.ending_at(every_op.every_op()), every_op.LIMITS | {"dtype": "bfloat16"}
    changes = moved(graph.weights)
    updated, fresh = (
        every_op.loaded(plain(), each.output, **options)
        for each in (graph, changed(graph, changes))
    )
    assert updated.replace_weights(changes)
    np.testing.assert_array_equal(run(updated), run(fresh))


def test_packed_matrices_take_others_of_their_encoding():
    graph = Graph.ending_at(quantized_ops.quantized_ops())
    packed = [old for old in graph.weights if old.encoding]
    changes = {
        old: random_quantized(f"new{i}", old.encoding, *old.shape, 0.05)
        for i, old in enumerate(packed[::2])
    }
    updated, fresh = (Harness(merging(), each.output) for each in (graph, changed(graph, changes)))
    assert updated.replace_weights(changes)
    np.testing.assert_array_equal(*(h.values(quantized_ops.STEPS[0]) for h in (updated, fresh)))


@pytest.mark.parametrize("index", [0, -1], ids=["a packed matrix", "one held in 16 bits"])
def test_floats_that_do_not_fit_the_held_form_are_loaded_again(index):
    half = Weight.holding("half", Graphs().values(9, 256).astype(np.float16), "float16")
    graph = Graph.ending_at(f.linear(f.embed_tokens(quantized_ops.matrices("int4")(50)), half))
    runner, changes = start(graph, plain), moved([graph.weights[index]])
    assert not runner.replace_weights(changes)
    assert_as_loaded(runner, graph, changes)
    changes = moved(changes, 1)
    assert runner.replace_weights(changes)
    assert_as_loaded(runner, graph, changes)


@dataclass(frozen=True)
class Doubled(ops.Op):
    """A model plugin's op, whose decomposition computes with its weight."""

    weight: Weight
    by_value: bool
    name = "doubled"

    def decompose(self, x):
        values = self.weight.read_float32()
        y = f.linear(x, Weight.from_array("doubled", 2 * values))
        return f.scale(y, float(values[0, 0])) if self.by_value else y


@pytest.mark.parametrize("by_value", [False, True])
def test_a_decomposed_op_is_decomposed_again(by_value):
    weight = Graphs().weight(WIDTH, WIDTH)
    graph = Graph.ending_at(f.apply(Doubled(weight, by_value), Graphs(1).input(WIDTH)))
    runner = start(graph, plain)
    for changes in moved([weight]), {weight: weight}:
        assert runner.replace_weights(changes) != by_value
        assert_as_loaded(runner, graph, changes)


def test_a_worker_without_the_method_is_replaced_and_keeps_earlier_changes():
    runner = start(GRAPH, FirstRelease)
    first, second = moved(GRAPH.weights[:5]), moved(GRAPH.weights[3:9], 1)
    assert not (runner.updates_in_place or runner.replace_weights(first))
    runner.replace_weights(second)
    assert_as_loaded(runner, GRAPH, first | second)


def test_two_weights_that_get_one_value_stay_two():
    a, b = (Graphs(seed).weight(WIDTH, WIDTH) for seed in (1, 2))
    graph = Graph.ending_at(f.linear(f.linear(Graphs().input(WIDTH), a), b))
    runner, same = start(graph, plain), moved([a])[a]
    runner.sleep()
    runner.replace_weights({a: same, b: same})
    runner.wake_up()
    runner.replace_weights({b: b})
    assert_as_loaded(runner, graph, {a: same})


def test_a_wrong_shape_or_an_interruption_changes_nothing(monkeypatch):
    runner, changes = start(GRAPH, plain), moved(GRAPH.weights)
    with pytest.raises(ValueError, match=r"cannot take values of the shape \(3,\)"):
        runner.replace_weights(changes | {GRAPH.weights[-1]: Weight.zeros("short", (3,))})
    assert_as_loaded(runner, GRAPH, {})

    def halfway(changes, update=runner.worker.update_weights):
        update(dict(itertools.islice(changes.items(), 5)))
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.worker, "update_weights", halfway)
    with pytest.raises(KeyboardInterrupt):
        runner.replace_weights(changes)
    assert_as_loaded(runner, GRAPH, {})


@pytest.mark.parametrize("loading", [torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("updating", [torch.inference_mode, contextlib.nullcontext])
def test_a_callers_inference_mode_does_not_matter(loading, updating):
    with loading():
        runner, changes = start(GRAPH, merging), moved(GRAPH.weights)
    with updating():
        assert runner.replace_weights(changes)
    with loading():
        assert_as_equations(logits(runner), changed(GRAPH, changes))


@pytest.mark.simulated
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_captured_graphs_see_the_new_values(quantization):
    device, changes = SimulatedDevice(), moved(GRAPH.weights)
    runner = start(GRAPH, lambda: static_worker(default_parts(), device), quantization=quantization)
    assert runner.replace_weights(changes)
    expected = logits(start(changed(GRAPH, changes), plain, quantization=quantization))
    np.testing.assert_allclose(logits(runner), expected, atol=1e-3)
    assert runner.compilations == 0


def test_a_capture_that_makes_constants_of_the_weights_is_done_again():
    def capture(forward, inputs):
        """Stands in for a compiler that folds constants, by remembering each result."""
        known = {}
        return lambda *given: known.setdefault(given[0].numpy().tobytes(), forward(*given))

    static = Capabilities(buckets=Buckets())
    runner = start(GRAPH, lambda: TorchWorker(default_parts(), static, capture=capture))
    logits(runner)
    changes = moved(GRAPH.weights)
    assert runner.replace_weights(changes)
    assert_as_equations(logits(runner), changed(GRAPH, changes))


def test_a_subclass_that_may_keep_copies_is_loaded_again():
    class Own(TorchWorker):
        def load(self, graph, settings):
            return super().load(graph, settings)

        def step(self, plan):
            return super().step(plan)

    assert not start(GRAPH, lambda: Own(default_parts())).updates_in_place
    live = Capabilities(live_weights=True)
    assert start(GRAPH, lambda: Own(default_parts(), live)).updates_in_place


@pytest.mark.simulated
def test_sleep_frees_the_device_and_waking_resumes_with_the_latest_weights():
    device, vision = SimulatedDevice(memory=1 << 30), tower()
    runner = start(GRAPH, lambda: dynamic_worker(default_parts(), device), Draft(GRAPH), vision)
    awake, asleep = moved(GRAPH.weights[:9]), moved(GRAPH.weights[7:] + vision.graph.weights, 1)
    assert runner.replace_weights(awake)
    used = device.memory.used
    for _ in range(2):
        runner.sleep()
    assert device.memory.used == 0 < used
    with pytest.raises(RuntimeError, match="asleep"):
        logits(runner)
    runner.replace_weights(asleep)
    assert device.memory.used == 0
    for _ in range(2):
        runner.wake_up()
    assert device.memory.used == used
    assert_as_equations(logits(runner), changed(GRAPH, awake | asleep))
    assert_as_equations(runner.begin_draft(plan_of())().logits, changed(GRAPH, awake | asleep))
    assert_encodes(runner, changed(vision.graph, asleep))


@pytest.mark.parametrize("new_worker", [None, plain], ids=["cpu", "torch"])
def test_sleep_gives_resident_memory_back(new_worker):
    """The matrices are small enough to lie in the allocator's heap, which keeps freed pages."""
    x, ones = table(np.ones((TOKENS, 128))), Weight.from_array("w", np.full((128, 128), 0.1 / 13))
    for layer in range(1024):
        x = f.linear(x, replace(ones, name=f"w{layer}"))
    runner, process = start(Graph.ending_at(x), new_worker, device="cpu"), psutil.Process()
    runner.sleep()
    runner.wake_up()
    awake = process.memory_info().rss
    runner.sleep()
    assert awake - process.memory_info().rss > 0.9 * 1024 * ones.size * 4


def test_weights_are_never_read_again_from_a_file_that_has_changed(tmp_path):
    tiny_model("llama", tmp_path)
    graph = load_model_info(EngineConfig(model=str(tmp_path))).graph
    sleeping, waking, changes = start(graph, plain), start(graph, plain), moved(graph.weights)
    before = logits(sleeping)
    waking.sleep()
    os.utime(tmp_path / "model.safetensors", (1, 1))
    some = moved(graph.weights[:1])
    for call in sleeping.sleep, waking.wake_up, lambda: sleeping.replace_weights(some):
        with pytest.raises(ValueError, match=r"model\.safetensors has been changed or removed"):
            call()
    np.testing.assert_array_equal(logits(sleeping), before)
    (tmp_path / "model.safetensors").unlink()
    waking.replace_weights(changes)
    waking.wake_up()
    assert_as_loaded(waking, graph, changes)


def test_a_closed_runner_does_not_wake():
    runner = start(GRAPH, plain)
    runner.sleep()
    runner.close()
    with pytest.raises(RuntimeError, match="closed"):
        runner.wake_up()
