"""A tower runs on a worker of its own, and a decoder's named inputs cost nothing while absent."""

from dataclasses import replace

import numpy as np
import pytest

from core.config import EngineConfig
from core.errors import TooLittleMemory
from core.executor.hosted_model import Draft
from core.executor.tower import why_no_images
from core.plugin import OPS, Capabilities, Memory
from core.reference import TorchWorker
from core.testing.conformance import maths
from core.testing.simulated import static_worker
from tests.executor.hosting import (
    PIXELS,
    PROMPT,
    WIDTH,
    assert_as_equations,
    assert_encodes,
    decoder,
    logits,
    plan_of,
    start,
    tower,
)
from tests.executor.parts import default_parts

GRAPH = decoder()


def plain(**options):
    return TorchWorker(default_parts(), **options)


def static():
    return static_worker(default_parts())


WORKERS = pytest.mark.parametrize(
    "new_worker", [None, plain, pytest.param(static, marks=pytest.mark.simulated)]
)


@WORKERS
def test_tiles_of_any_size_between_the_steps_of_a_decoder(new_worker):
    vision = tower(600)
    runner = start(GRAPH, new_worker, tower=vision, device="cpu")
    logits(runner, PROMPT[:-1])
    for length in 1, 301, 600:
        assert_encodes(runner, vision.graph, length)
    assert_as_equations(logits(runner, PROMPT[-1:], len(PROMPT) - 1), GRAPH)
    assert runner.compilations == 0
    with pytest.raises(ValueError, match="takes 600 rows at a time, not 601"):
        runner.encode({}, np.array([0, 601]), np.array([0]))


@WORKERS
def test_a_tile_of_several_sequences_with_rows_in_any_order(new_worker):
    vision, starts, rows = tower(), [0, 20, 21, 50], [49, 3, 20, 3]
    runner = start(GRAPH, new_worker, tower=vision, device="cpu")
    found = runner.encode({"pixels": PIXELS[:50]}, np.array(starts), np.array(rows))
    each = np.split(PIXELS[:50], starts[1:-1])
    expected = [maths.evaluate(vision.graph, [0] * len(x), named={"pixels": x}) for x in each]
    np.testing.assert_allclose(found, np.concatenate(expected)[rows], atol=1e-4)


@pytest.mark.parametrize("new_worker", [None, plain])
def test_a_tower_stays_in_floats_beside_a_rounded_model_and_its_draft(new_worker):
    vision, draft = tower(), decoder(1)
    runner = start(GRAPH, new_worker, Draft(draft), vision, quantization="int4", device="cpu")
    assert_encodes(runner, vision.graph)
    assert_as_equations(runner.begin_draft(plan_of())().logits, draft)


def test_a_tower_counts_in_the_memory():
    vision, alone = tower(), start(GRAPH, plain).footprint
    weights = [4 * sum(w.size for w in graph.weights) for graph in (GRAPH, vision.graph)]
    both = start(GRAPH, plain, tower=vision).footprint
    assert both.per_block == alone.per_block and both.fixed > alone.fixed + weights[1]
    small = Memory(total=1 << 30, free=sum(weights) - 1)
    with pytest.raises(TooLittleMemory, match="the weights take"):
        start(GRAPH, lambda: plain(memory=lambda: small), tower=vision)


def test_the_reason_why_a_worker_takes_no_images():
    def reason(capabilities, **options):
        config = EngineConfig(model="m", device="acme", **options)
        return why_no_images(capabilities, GRAPH, tower().graph, config)

    by_reference = plain().capabilities()
    assert reason(by_reference, batch_invariant=True) is None
    assert reason(Capabilities()) == "its decoder needs input, which the acme plugin lacks"
    assert reason(Capabilities(ops=OPS | {"input"})).startswith("its vision tower needs encoder_")
    assert "heads of size 16" in reason(replace(by_reference, head_sizes=(64,)))
    assert "batch_invariant" in reason(replace(by_reference, ops=OPS), batch_invariant=True)


@WORKERS
def test_an_input_may_come_and_go(new_worker):
    runner, extra = start(GRAPH, new_worker, device="cpu"), PIXELS.reshape(-1, WIDTH)[: len(PROMPT)]
    for inputs in {}, {"extra": extra}, {}:
        assert_as_equations(logits(runner, **inputs), GRAPH, **inputs)
    assert runner.compilations == 0


def test_an_absent_input_takes_no_memory_on_the_host():
    arrays = start(GRAPH, plain).worker.inputs(plan_of())
    (absent,) = (array for array in arrays if array.shape == (len(PROMPT), WIDTH))
    assert absent.strides == (0, 0) and not absent.any()
