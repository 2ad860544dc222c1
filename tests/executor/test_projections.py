"""In short steps, a product and the ops around it are one call, once it has passed a trial."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from core.graph import functions as f
from core.graph.rewrites import pick_early
from core.plugin import Attention, Buckets, Capabilities, Graph, Rope, Weight
from core.reference import KERNELS, TorchAttention, TorchWorker, unpack
from core.reference.fusion import FUSED
from core.testing import ENCODINGS, Chunk, Harness, random_quantized, table
from tests.executor.parts import compiling_whole, default_parts
from tests.executor.projections import ROWS, SplitAttention, bind, offering

ROPE, OP = Rope(4, (1.0,)), Attention(4, 2, 4, 0.5)
LONG, SHORT = Chunk(list(range(ROWS + 1)), [1]), Chunk([3, 1, 4], [1], cached=ROWS + 1)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path))


class Nodes:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def weight(self, *shape):
        return Weight.from_array("weight", self.rng.normal(0.1, 0.4, shape))

    def input(self):
        return table(self.rng.normal(size=(8, 16)))

    def norm(self, x, size=None):
        return f.rms_norm(x, self.weight(size or x.width), 1e-5, per_head=bool(size))

    def linear(self, x, width=16):
        return f.linear(x, self.weight(width, x.width), self.weight(width))

    def attention(self, x, size=None, ropes=(ROPE, ROPE)):
        q, k, v = (self.linear(x, width) for width in (16, 8, 8))
        if size:
            q, k = self.norm(q, size), self.norm(k, size)
        return f.attention(f.rope(q, ropes[0]), f.rope(k, ropes[1]), v, OP)

    def mlp(self, x):
        return self.linear(self.linear(x, 24) * f.activate(self.linear(x, 24), "silu"))


def llama(n, post=lambda n, x: x):
    x = n.input()
    for size in None, 4:
        x = x + post(n, n.linear(n.attention(n.norm(x), size)))
        x = x + post(n, n.mlp(n.norm(x)))
    return pick_early(Graph.ending_at(x)).output


def load(model, kernels, capabilities=None, capture=None, **options):
    parts = replace(default_parts(), attention=SplitAttention())
    worker = TorchWorker(parts, capabilities, kernels=kernels, capture=capture)
    return worker, Harness(worker, model(Nodes()), max_num_batched_tokens=16, context=32, **options)


def is_unchanged(model, harness):
    plain = load(model, {})[1]
    steps = ([harness.values([step]), plain.values([step])] for step in (LONG, SHORT))
    return all(np.allclose(*values, rtol=1e-4, atol=1e-4) for values in steps)


def calls(model, chunk=SHORT, bind=bind, **options):
    """The kernels that a step calls. A projection is named by the fields that it sets."""
    made = []

    def noted(name, kernel):
        return lambda *args, **named: made.append(name) or kernel(*args, **named)

    def noting(op, weights):
        fields = [name for name, value in vars(op).items() if value and name != "linears"]
        return noted(" ".join(fields) or "product", bind(op, weights))

    plain = {**KERNELS, **FUSED}
    kernels = offering(noting) | {name: noted(name, plain[name]) for name in plain}
    del kernels["embed"]
    worker, harness = load(model, kernels, **options)
    assert is_unchanged(model, harness) and not worker.rejected_kernels
    made.clear()
    harness.values([chunk])
    return made


def test_a_layer_is_four_projections_in_a_short_step_and_none_in_a_longer_one():
    mlp = ["norm activation gate", "adds"]
    first, last = ["norm attention rope", "adds"], ["norm attention head_norms rope", "picks adds"]
    assert calls(llama) == first + mlp + last + mlp
    assert set(calls(llama, LONG)) <= {*KERNELS, *FUSED}


def test_a_sum_that_no_product_can_take_goes_with_the_next_norm():
    found = calls(lambda n: llama(n, Nodes.norm))
    assert found[1:5] == ["product", "rms_norm", "sums norm activation gate", "product"]


def summed(n):
    return n.input() + n.input()


def shared_norm(n):
    return n.linear(x := n.norm(n.input())) * x


def sum_read_earlier(n):
    return f.scale(x := summed(n), 2) * n.linear(n.norm(x))


def shared_gate(n):
    gate, up = n.linear(x := n.input()), n.linear(x)
    return f.activate(gate, "relu") * up * gate


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (shared_norm, "rms_norm, product, multiply"),
        (sum_read_earlier, "add, scale, norm, multiply"),
        (lambda n: (x := summed(n)) + n.linear(n.norm(x)), "add, norm adds"),
        (lambda n: n.linear(n.input()) + n.linear(n.input()), "product, adds"),
        (lambda n: (y := n.linear(n.input())) + y, "product, add"),
        (shared_gate, "product, gated_relu, multiply"),
        (lambda n: n.attention(n.input(), 8), "product, head_rms_norm, rope, head_rms_norm, rope"),
        (lambda n: n.attention(n.input(), None, (ROPE, Rope(4, (0.5,)))), "product, rope, rope"),
    ],
)
def test_only_what_fits_is_fused(model, expected):
    assert calls(model) == [*expected.split(", "), "pick"]


def test_a_declined_projection_leaves_its_ops_without_a_warning(caplog):
    def only_sums(op, weights):
        if not op.adds:
            raise NotImplementedError
        return bind(op, weights)

    mlp = ["adds", "rms_norm", "merged_linear", "gated_silu", "adds"]
    assert calls(llama, bind=only_sums)[4:9] == mlp
    assert not caplog.records


def test_batch_invariant_steps_all_take_the_same_calls():
    options = {"capabilities": Capabilities(batch_invariant="on_request"), "batch_invariant": True}
    assert calls(llama, **options) == calls(llama, LONG, **options)


def test_a_kernel_gets_packed_weights_only_if_the_plain_product_does():
    def model(n):
        return f.linear(
            n.norm(n.input()), random_quantized("w", ENCODINGS["int8 by row"], 8, 16, 1)
        )

    def quantized(op, x, weight, bias):
        return x @ unpack(weight, x.dtype).T

    for kernels, count in ({}, 0), ({"quantized_linear": quantized}, 1):
        seen = set()
        noting = offering(lambda op, weights, seen=seen: seen.add(op) or bind(op, weights))
        worker, harness = load(model, noting | kernels)
        assert len(seen) == count and is_unchanged(model, harness) and not worker.rejected_kernels


def editing(name, edit):
    def faulty(op, weights):
        run = bind(op, weights)
        return lambda x, **named: run(x, **named | {n: edit(named[n]) for n in {name} & {*named}})

    return faulty


def spoils_its_weight(op, weights):
    run, weight = bind(op, weights), weights[op.linears][0]
    return lambda x, **named: (run(x, **named), weight.mul_(1 + 1e-6))[0]


@pytest.mark.parametrize(
    ("faulty", "name", "reason"),
    [
        (editing("rows", lambda rows: rows * 0), "projection", "of pick, linear 16 -> 16, add in"),
        (editing("sin", torch.neg), "qkv_projection", "is off by"),
        (editing("cache", lambda cache: cache[::-1]), "qkv_projection", "in the cache, on 6 rows"),
        (editing("residual", lambda x: (x.clone(), x.zero_())[0]), "projection", "an input"),
        (editing("residual", lambda x: x.item()), "projection", "raised RuntimeError"),
        (spoils_its_weight, "projection", "overwrote a weight"),
    ],
)
def test_a_faulty_projection_leaves_its_ops_apart(faulty, name, reason, caplog):
    worker, harness = load(llama, offering() | {name: offering(faulty)[name]})
    assert list(worker.rejected_kernels) == [name] and reason in worker.rejected_kernels[name]
    assert f"Using the reference for {name}" in caplog.text and is_unchanged(llama, harness)


def test_a_kernel_that_only_short_steps_call_is_tried_too():
    def model(n):
        return n.norm(n.input() + n.linear(n.input()))

    worker, harness = load(model, {**FUSED, **offering(), "rms_norm": lambda op, x, weight: x})
    assert list(worker.rejected_kernels) == ["rms_norm"] and is_unchanged(model, harness)


def test_a_kernel_that_is_the_reference_is_not_tried(tmp_path):
    load(llama, {**KERNELS, **FUSED})
    assert not list(tmp_path.glob("kernels/*"))


def test_a_trial_does_not_keep_the_weights_until_garbage_is_collected():
    gc.disable()
    try:
        worker, harness = load(llama, offering())
        with harness:
            weights = [*map(weakref.ref, worker.weight_tensors)]
        assert weights and all(each() is None for each in weights)
    finally:
        gc.enable()


def test_a_short_step_compiles_whole():
    capture, graphs = compiling_whole()
    buckets = Buckets(decode_sequences=(1,), decode_context=(32,), decode_only=True)
    worker, harness = load(llama, offering(), Capabilities(buckets=buckets), capture)
    step = [Chunk([5], [1])]
    assert np.allclose(harness.values(step), load(llama, {})[1].values(step), atol=1e-4)
    assert len(graphs) == 1 and "split" in graphs[0].code and not worker.rejected_kernels


def test_what_is_missing_from_the_contract_is_named():
    with pytest.raises(Exception, match="projection kernel must be a ShortKernel"):
        load(llama, {"projection": bind})
    worker = TorchWorker(replace(default_parts(), attention=TorchAttention()), kernels=offering())
    with pytest.raises(Exception, match="needs an attention backend with attend_written"):
        Harness(worker, llama(Nodes()))
