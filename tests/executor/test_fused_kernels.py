"""Fused kernels replace the runs of nodes that they stand for, once they have passed a trial."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from core.graph.functions import activate, attention, linear, rms_norm, rope
from core.graph.ops import AllReduce
from core.plugin import Attention, Buckets, Capabilities, Graph, Node, Rope, Weight
from core.reference import KERNELS, TorchAttention, TorchWorker
from core.reference.fusion import FUSED, calls_of
from core.testing import Chunk, Harness, table
from tests.executor.parts import compiling_whole, default_parts

STEP = [Chunk([3, 1, 4, 1, 5], [1])]
ROPE, OP = Rope(4, (1.0, 0.3)), Attention(4, 2, 4, 0.5)
apply_rope = KERNELS["rope"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path))


def weights():
    rng = np.random.default_rng(0)
    return lambda *shape: Weight.from_array("weight", rng.normal(0, 0.4, shape))


def layer():
    weight, x = weights(), table(np.random.default_rng(1).normal(size=(8, 16)))
    q, k, v = (linear(x, weight(width, 16), weight(width)) for width in (16, 8, 8))
    x = x + attention(rope(q, ROPE), rope(k, ROPE), v, OP)
    h = rms_norm(x, weight(16), 1e-5)
    h = linear(h, weight(24, 16)) * activate(linear(h, weight(24, 16)), "silu")
    return x + linear(h, weight(16, 24))


class FusedRope(TorchAttention):
    direction = 1

    def rope_attend(self, op, q, k, v, cache, meta, cos, sin):
        sin = self.direction * sin
        q, k = apply_rope(ROPE, q, cos, sin), apply_rope(ROPE, k, cos, sin)
        return self.attend(op, q, k, v, cache, meta)


def load(kernels, backend=None, capabilities=None, capture=None, **options):
    parts = replace(default_parts(), attention=backend or TorchAttention())
    worker = TorchWorker(parts, capabilities, kernels=kernels, capture=capture)
    return worker, Harness(worker, layer(), max_num_batched_tokens=16, context=32, **options)


def is_unchanged(harness):
    return np.allclose(harness.values(STEP), load({})[1].values(STEP), rtol=0, atol=1e-5)


def names(output):
    calls = calls_of(Graph.ending_at(output), [*FUSED, "rope_attend"])
    return [call.name for call in calls if call.name not in ("embed", "pick")]


def test_a_layer_takes_few_calls_and_gives_the_same_values():
    calls = Counter()

    def counted(name, kernel):
        return lambda *args: calls.update([name]) or kernel(*args)

    kernels = {name: counted(name, kernel) for name, kernel in {**KERNELS, **FUSED}.items()}
    worker, harness = load(kernels, FusedRope())
    calls.clear()
    assert is_unchanged(harness) and not worker.rejected_kernels
    once = dict.fromkeys(["embed", "add_rms_norm", "gated_silu", "linear", "add"], 1)
    assert {name: n for name, n in calls.items() if name != "pick"} == once | {"merged_linear": 2}
    assert harness.footprint == load({})[1].footprint


def test_a_fused_step_compiles_whole():
    capture, graphs = compiling_whole()
    buckets = Buckets(decode_sequences=(1,), prefill_tokens=(16,), prefill_context=(32,))
    worker, harness = load(FUSED, FusedRope(), Capabilities(buckets=buckets), capture)
    assert is_unchanged(harness) and graphs and not worker.rejected_kernels


def forgets_the_sum(op, a, b, weight):
    return a, FUSED["add_rms_norm"](op, a, b, weight)[1]


def gives_only_the_norm(op, a, b, weight):
    return FUSED["add_rms_norm"](op, a, b, weight)[1]


def takes_no_slices(op, gate, up):
    gate, up = (x.as_strided(x.shape, (x.shape[1], 1)) for x in (gate, up))
    return FUSED["gated_silu"](op, gate, up)


def forgets_the_bias(ops, x, weight, bias):
    return x @ weight.T


@pytest.mark.parametrize(
    ("name", "kernel", "reason"),
    [
        ("add_rms_norm", forgets_the_sum, "is off by"),
        ("add_rms_norm", gives_only_the_norm, "returned torch.float32 [1, 16] on cpu, not"),
        ("gated_silu", takes_no_slices, "is off by"),
        ("merged_linear", forgets_the_bias, "is off by"),
    ],
)
def test_a_faulty_fused_kernel_leaves_its_nodes_unfused(name, kernel, reason, caplog):
    worker, harness = load({**FUSED, name: kernel})
    assert list(worker.rejected_kernels) == [name] and reason in worker.rejected_kernels[name]
    assert f"Using the reference for {name}: the kernel {kernel.__name__}" in caplog.text
    assert is_unchanged(harness)


def test_only_merged_linears_give_slices():
    assert not load({"gated_silu": takes_no_slices})[0].rejected_kernels


def test_a_backend_with_a_wrong_rope_attend_falls_back_to_attend():
    backend = FusedRope()
    backend.direction = -1
    worker, harness = load({}, backend)
    assert "is off by" in worker.rejected_kernels["rope_attend"]
    assert is_unchanged(harness)


def test_what_another_node_reads_is_not_fused_away():
    x, kv = table(np.zeros((1, 16))), table(np.zeros((1, 8)))
    gate, q = activate(x, "relu"), rope(x, ROPE)
    assert names(gate * x + gate) == ["relu", "multiply", "add"]
    assert names(gate * gate) == ["relu", "multiply"]
    assert "rope_attend" in names(attention(q, rope(kv, ROPE), kv, OP))
    assert "rope_attend" not in names(attention(q, rope(kv, ROPE), kv, OP) + q)
    assert "rope_attend" not in names(attention(q, rope(kv, Rope(4, (1.0,))), kv, OP))


def test_linears_are_not_merged_if_tied_or_sent_or_only_one_has_a_bias():
    weight, x = weights(), table(np.zeros((1, 4)))
    first, second = linear(x, tied := weight(4, 4)), linear(x, weight(4, 4))
    assert names(first + second) == ["merged_linear", "add"]
    assert "merged_linear" not in names(linear(first + second, tied))
    assert "merged_linear" not in names(first + Node(AllReduce(), (second,), 4, picked=False))
    assert "merged_linear" not in names(first + linear(x, weight(4, 4), weight(4)))
