"""Weights that change in place give the bits of a fresh load, and take no more memory each time."""

import gc
import weakref
import zlib

import numpy as np
import pytest

import core.models as f
from core.plugin import (
    EncoderAttention,
    GatedDelta,
    Graph,
    LatentAttention,
    Route,
    RoutedExperts,
    SinkAttention,
    Weight,
)
from core.testing import ENCODINGS, Chunk, Harness, random_quantized
from core_plugin_cpu import native
from plugins.cpu.tests.products import pick

STEP = [Chunk(range(1, 8), [1])]


def random(name, shape, seed):
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    return Weight.from_array(name, rng.normal(0, shape[-1] ** -0.5 if shape[1:] else 1, shape))


def mlp(w, x):
    gate, up = (f.linear(x, w(name, 40, x.width), w(f"{name} bias", 40)) for name in ("gate", "up"))
    return x + f.linear(f.activate(gate, "silu") * up, w("down", x.width, 40))


def decoder(w):
    x = f.rms_norm(f.embed_tokens(w("table", 70, 32)), w("norm", 32), 1e-6, offset=1)
    q, k, v = (f.linear(x, w(name, 32, 32), w(f"{name} bias", 32)) for name in "qkv")
    x = mlp(w, f.attention(q, k, v, SinkAttention(2, 2, 16, 0.25, w("sinks", 2))))
    return f.linear(pick(x), w("table", 70, 32))


def encoder(w):
    x = f.layer_norm(f.embed_tokens(w("table", 9, 96)), w("norm", 96), w("norm bias", 96), 1e-6)
    q, k, v = (f.linear(x, w(name, 16, 96)) for name in "qkv")
    return mlp(w, f.attention(q, k, v, EncoderAttention(2, 2, 8, 0.3, None, w("bias", 2, 5))))


def hybrid(w):
    def each(name, *shape):
        return tuple(w(f"{name} {expert}", *shape) for expert in range(2))

    x = f.embed_tokens(w("table", 9, 16))
    q, k, a = (f.linear(x, w(name, size, 16)) for name, size in (("q", 8), ("k", 8), ("a", 2)))
    q = f.causal_conv(q, w("q taps", 8, 3), w("q bias", 8))
    k = f.causal_conv(k, w("k taps", 8, 3))
    x = f.gated_delta(q, k, x, a, a, GatedDelta(2, 2, 4, 8, w("a_log", 2), w("dt", 2)))
    latent = LatentAttention(2, 8, 0.3, w("keys", 16, 16), w("values", 16, 16))
    x = f.latent_attention(x, x, x, k, latent)
    scores = f.route(f.linear(x, w("router", 2, 16)), Route("sigmoid", 2, True))
    matrices = each("gate", 8, 16), each("up", 8, 16), each("down", 16, 8)
    return f.experts(x, scores, RoutedExperts(*matrices, 2, "silu", up_bias=each("bias", 8)))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (decoder, {"dtype": "bfloat16"}),
        (decoder, {"dtype": "float16", "quantization": "int4"}),
        (encoder, {"dtype": "float32"}),
        (encoder, {"quantization": "int8"}),
        (hybrid, {"dtype": "bfloat16"}),
    ],
)
def test_changing_each_weight_in_turn_gives_the_bits_of_a_fresh_load(model, options, new_worker):
    def loaded(changed):
        output = model(lambda name, *shape: random(name, shape, name in changed))
        return Harness(new_worker(), output, max_num_batched_tokens=128, **options), output

    (ours, output), changed = loaded(()), set()
    before = ours.values(STEP)
    for old in Graph.ending_at(output).weights:
        assert ours.replace_weights({old: random(old.name, old.shape, 1)})
        changed.add(old.name)
        after = ours.values(STEP)
        assert np.isfinite(after).all() and (after != before).any(), old
        np.testing.assert_array_equal(before := after, loaded(changed)[0].values(STEP), str(old))


@pytest.mark.usefixtures("isa")
def test_a_matrix_that_compresses_less_moves_once_and_harms_no_other(new_worker, rng):
    def loaded(first):
        x = f.linear(f.embed_tokens(random("table", (9, 130), 0)), first)
        worker = new_worker()
        return Harness(worker, f.linear(x, random("w", (5, 70), 0)), dtype="bfloat16"), worker

    old = random("first", (70, 130), 0)
    wild = Weight.from_array("wild", np.exp2(rng.integers(-60, 0, old.shape)))
    (ours, worker), sizes = loaded(old), []
    for new in wild, old, wild:
        assert ours.replace_weights({old: new})
        np.testing.assert_array_equal(ours.values(STEP), loaded(new)[0].values(STEP))
        sizes.append(worker._engine.call("cpu_allocated_bytes"))
    assert len(set(sizes)) == 1


def test_a_screened_head_gets_new_bounds(new_worker):
    """The old bounds, all near zero, would rule out every strip but the first."""
    zeros = f.embed_tokens(random_quantized("zeros", ENCODINGS["int8 by row"], 400, 256, 0))
    x = pick(f.embed_tokens(Weight.from_array("x", np.ones((9, 256)))) + zeros)
    old = Weight.holding("head", np.zeros((200, 256), np.uint16), "bfloat16")
    worker = new_worker()
    ours = Harness(worker, f.linear(x, old), dtype="bfloat16")
    assert any(name.startswith("screened_linear") for name in worker._names)
    values = np.ones((200, 256), np.float32)
    values[150] = 1.01
    assert ours.replace_weights({old: Weight.holding("head", values)})
    assert ours.run(ours.plan([Chunk([0], [1])])).tokens.tolist() == [150]


def test_a_change_that_does_not_fit_is_refused(new_worker):
    worker, table = new_worker(), random("table", (9, 8), 0)
    with Harness(worker, f.embed_tokens(table)):
        with pytest.raises(ValueError, match="not a weight of the graph"):
            worker.update_weights({random("other", (9, 8), 0): table})
        with pytest.raises(ValueError, match="does not have the shape"):
            worker.update_weights({table: random("table", (8, 8), 0)})


@pytest.mark.parametrize("model", [decoder, encoder, hybrid])
def test_closing_frees_the_engine_without_the_garbage_collector(model, new_worker):
    gc.disable()
    try:
        worker, output = new_worker(), model(lambda name, *shape: random(name, shape, 0))
        harness = Harness(worker, output, quantization="int8")
        engine = weakref.ref(worker._engine)
        assert isinstance(engine(), native.Engine)
        harness.close()
        assert engine() is None
    finally:
        gc.enable()
