"""The references of the newer ops keep to the rules of strict devices."""

import numpy as np
import pytest
import torch

from core.graph import functions, ops
from core.plugin import Buckets, Capabilities
from core.reference import TorchWorker, moe
from core.testing import Chunk, Harness, table
from core.testing.simulated import SimulatedDevice, static_worker
from tests.executor.every_op import (
    LIMITS,
    WIDTH,
    WINDOW,
    check_after_an_overflow,
    check_every_op,
    weights,
)
from tests.executor.parts import default_parts

BUCKETS = Buckets(prefill_tokens=(32,), decode_sequences=(2,))


@pytest.fixture
def device():
    """Lacks what XLA's compilers are known to reject."""
    banned = ["gather", "sort", "topk", "cumsum", "sin", "cos", "linalg_solve_triangular"]
    return SimulatedDevice(banned_ops=banned, banned_dtypes=[torch.float64])


def capturing(capture, device, **fields):
    """A worker with two shapes, and the list of what it has captured."""
    captured = []

    def noted(forward, inputs):
        captured.append(forward)
        return capture(forward, inputs)

    capabilities = Capabilities(buckets=BUCKETS, max_scored_rows=1, device=device.name, **fields)
    return TorchWorker(default_parts(), capabilities, capture=noted, scope=device.scope), captured


@pytest.mark.simulated
def test_a_step_is_captured_whole_with_its_caches(device):
    worker, captured = capturing(device.capture, device, captures_caches=True)
    assert WINDOW in check_every_op(worker).windows
    assert len(captured) == 2


@pytest.mark.simulated
def test_a_capture_of_the_first_release_never_holds_a_reference_with_a_cache(device):
    """Like Neuron's of that release, it keeps only the writes of its own attention backend."""
    written = []

    def capture(forward, inputs):
        def replay(*given):
            before = [(cache, cache.clone()) for cache in worker.cache_tensors]
            written.clear()
            outputs = forward(*given)
            assert len(set(map(id, written))) == len(written), "Two layers write one tensor"
            for cache, old in before:
                if not any(cache is each for each in written):
                    cache.copy_(old)
            return outputs

        return replay

    def attend(op, q, k, v, cache, meta):
        written.extend(cache)
        return type(backend).attend(backend, op, q, k, v, cache, meta)

    worker, captured = capturing(capture, device)
    backend = worker._parts.attention
    backend.attend = attend
    check_every_op(worker)
    assert len(captured) == 2 * 7  # In each shape, the pieces around six references.


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["window", "sink", "chunked"])
def test_freed_blocks_do_not_spread_an_overflow(kind, device):
    w = weights()
    op = {
        "window": ops.Attention(4, 4, 3, 0.5, WINDOW),
        "sink": ops.SinkAttention(4, 4, 3, 0.5, w(4), WINDOW),
        "chunked": ops.ChunkedAttention(4, 4, 3, 0.5, WINDOW),
    }[kind]
    check_after_an_overflow(static_worker(default_parts(), device, BUCKETS), op)


def test_few_tokens_gather_their_experts_a_few_at_a_time(monkeypatch):
    w, count = weights(), 16
    x = table(w(9, WIDTH).read())
    routing = functions.route(functions.linear(x, w(count, WIDTH)), ops.Route("softmax", 3, True))
    up, down = (tuple(w(*shape) for _ in range(count)) for shape in [(99, WIDTH), (WIDTH, 99)])
    output = functions.experts(x, routing, ops.RoutedExperts(None, up, down, 3, "relu2"))
    gathered, gather = [], moe._gather
    monkeypatch.setattr(moe, "MAX_EXPERT_VALUES", 4 * 99 * WIDTH)
    monkeypatch.setattr(moe, "_gather", lambda s, ids: gathered.append(len(ids)) or gather(s, ids))
    with Harness(TorchWorker(default_parts()), output, **LIMITS) as harness:
        by_all = harness.values([Chunk(range(9), [1])])
        np.testing.assert_allclose(harness.values([Chunk(range(5), [1])]), by_all[:5], atol=1e-5)
    assert gathered == [4, 4, 4, 3]
