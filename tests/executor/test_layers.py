"""A torch worker that captures `by_layer`."""

import contextlib
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from core import LLM
from core.graph import functions as f
from core.graph import ops
from core.graph.rewrites import pick_early
from core.plugin import OPS, Buckets, Capabilities, Graph, Node, Weight
from core.reference import TorchWorker, compile_static
from core.reference.fusion import FUSED
from core.testing import Chunk, Harness, table
from core.testing.models import tiny_config
from tests.executor import every_op, families, quantized_ops
from tests.executor.every_op import LIMITS, TOKENS, WIDTH, weights
from tests.executor.parts import default_parts

TWO_SHAPES = Buckets(
    prefill_tokens=(32,), prefill_context=(64,), decode_sequences=(2,), decode_context=(64,)
)
PIECES = 4 + 3
"""In both shapes: the first layer, a middle one and the head. In prefill, attention too."""
STEPS = [Chunk(range(3, 22), [1, 2]), Chunk([40], [1, 2], 19), Chunk([7], [1, 2], 20)]


class Tracer(TorchDispatchMode):
    """A `capture` that counts ops, and refuses tensors that are neither given nor computed."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __call__(self, forward, inputs):
        def first(*tensors):
            self.nodes.append(0)
            self._known = {id(x): x for x in tensors}
            with self:
                return forward(*tensors)

        runs = iter([first])
        return lambda *tensors: next(runs, forward)(*tensors)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        read = [x for x in tree_flatten((args, kwargs))[0] if torch.is_tensor(x) and x.dim()]
        assert all(id(x) in self._known for x in read), f"{function} reads a tensor of its own"
        result = function(*args, **kwargs or {})
        self._known |= {id(x): x for x in tree_flatten(result)[0]}
        self.nodes[-1] += 1
        return result


def layered(capture, buckets=TWO_SHAPES, kernels=None, communicator=None, **options):
    given = {"captures_caches": True, "live_weights": True, "max_scored_rows": 1} | options
    capabilities = Capabilities(ops=OPS, mixed_batches=False, buckets=buckets, **given)
    parts = replace(default_parts(), communicator=communicator)
    return TorchWorker(parts, capabilities, kernels=kernels, capture=capture, by_layer=True)


def last_rows(harness):
    return [harness.values([chunk], [len(chunk.tokens) - 1]) for chunk in STEPS]


def traced(output, **options):
    """The size of each trace, having checked the values against a worker that captures nothing."""
    with Harness(TorchWorker(default_parts()), output, **LIMITS) as plain:
        expected = last_rows(plain)
    with Harness(layered(tracer := Tracer(), **options), output, **LIMITS) as harness:
        np.testing.assert_allclose(last_rows(harness), expected, atol=1e-4, equal_nan=False)
        assert harness.compilations == 0
    return tracer.nodes


def attended(x, w, scale=0.5, window=None):
    normal = f.rms_norm(x, w(WIDTH), 1e-6)
    q, k, v = (f.linear(normal, w(width, WIDTH)) for width in (WIDTH, 6, 6))
    return x + f.linear(
        f.attention(q, k, v, ops.Attention(4, 2, 3, scale, window)), w(WIDTH, WIDTH)
    )


def mlp(x, w, eps=1e-6):
    normal = f.rms_norm(x, w(WIDTH), eps)
    gate, up = (f.linear(normal, w(16, WIDTH)) for _ in "gu")
    return x + f.linear(f.activate(gate, "silu") * up, w(WIDTH, 16))


def recurrent(x, w):
    normal = f.rms_norm(x, w(WIDTH), 1e-6)
    q, k, v, a, b = (f.linear(normal, w(width, WIDTH)) for width in (10, 10, WIDTH, 4, 4))
    q, k, v = (f.causal_conv(y, w(y.width, 4), w(y.width), silu=True) for y in (q, k, v))
    return x + f.gated_delta(q, k, v, a, b, ops.GatedDelta(4, 2, 5, 3, w(4), w(4)))


def stack(layer, count):
    w = weights()
    x = table(w(TOKENS, WIDTH).read())
    for i in range(count):
        x = layer(x, w, i)
    return f.linear(f.pick(f.rms_norm(x, w(WIDTH), 1e-6)), w(TOKENS, WIDTH))


LAYERS = {
    "dense": lambda x, w, i: mlp(attended(x, w), w),
    "windows": lambda x, w, i: mlp(attended(x, w, window=None if i % 2 else 9), w),
    "hybrid": lambda x, w, i: mlp(attended(x, w) if i % 2 else recurrent(x, w), w),
    "a factor each": lambda x, w, i: f.scale(mlp(attended(x, w), w), 1 - i / 20),
    "no cache": lambda x, w, i: mlp(x, w),
}


@pytest.mark.parametrize("kernels", [None, FUSED], ids=["plain", "fused"])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_nodes_traced_do_not_grow_with_the_layers(kind, kernels):
    few, many = (traced(stack(LAYERS[kind], count), kernels=kernels) for count in (6, 10))
    assert few == many and few


def alternating(*kinds):
    return lambda layers: {"layer_types": [*kinds] * (layers // 2)}


WINDOWS = alternating("sliding_attention", "full_attention")
FAMILIES = {
    "llama": lambda layers: {},
    "gemma3_text": lambda layers: {},
    "gemma4_text": lambda layers: WINDOWS(layers) | {"num_kv_shared_layers": layers // 2},
    "deepseek_v3": lambda layers: {},
    "qwen3_next": lambda layers: {},
    "granitemoehybrid": alternating("mamba", "attention"),
    "nemotron_h": lambda layers: {"hybrid_override_pattern": "M-*E" * (layers // 4)},
}
"""What else changes in each one's config with the number of layers."""


def opened(worker, monkeypatch):
    monkeypatch.setattr("core.engine.launch.open_worker", lambda *_: ("layered", worker))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [*((name, {}) for name in FAMILIES), ("llama", {"enable_lora": True})]
)
def test_a_familys_nodes_do_not_grow_with_its_layers(family, options, tmp_path, monkeypatch):
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    def nodes(layers):
        config = tiny_config(family) | {"num_hidden_layers": layers} | FAMILIES[family](layers)
        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
        AutoConfig.for_model(family, **config).save_pretrained(folder := tmp_path / str(layers))
        opened(layered(tracer := Tracer()), monkeypatch)
        given = {"load_format": "dummy", "num_gpu_blocks_override": 16, **families.LIMITS}
        with contextlib.closing(LLM(folder, skip_tokenizer_init=True, **given, **options)):
            return tracer.nodes

    assert (few := nodes(12)) == nodes(24) and few


@pytest.mark.slow
@pytest.mark.parametrize("family", families.selected("gemma4_text", "qwen3_next"))
def test_a_family_matches_transformers(family, tmp_path, monkeypatch):
    opened(layered(Tracer()), monkeypatch)
    families.check_family(family, tmp_path, "auto")


def test_a_recurrence_is_one_piece_with_its_convolutions():
    pieces = traced(stack(lambda x, w, i: recurrent(x, w), 4))
    assert len(pieces) == PIECES


def test_shapes_share_the_pieces_that_do_not_read_what_they_differ_in():
    output = stack(LAYERS["dense"], 3)
    assert len(traced(output)) == PIECES
    assert len(traced(output, buckets=replace(TWO_SHAPES, prefill_context=(32, 64)))) == PIECES + 1
    assert len(traced(output, buckets=replace(TWO_SHAPES, decode_context=(32, 64)))) == PIECES + 2
    assert len(traced(output, max_scored_rows=32)) == PIECES + 1


@dataclass(frozen=True)
class Shifted(ops.Op):
    """A stranger's op, whose equality overlooks a field, and which reads a weight by itself."""

    name = "shifted"
    by: object
    times: float = field(default=1.0, compare=False)

    def reference(self, x):
        by = float(self.by.read()[0]) if isinstance(self.by, Weight) else self.by
        return x + self.times * np.copysign(abs(by) + 1, by).item()


def shifted(x, *fields):
    return Node(Shifted(*fields), (x,), x.width, x.picked)


UNLIKE = {
    "attention's scale": lambda x, w, i: mlp(attended(x, w, scale=1 / (i + 1)), w),
    "a norm's epsilon": lambda x, w, i: mlp(attended(x, w), w, eps=float(i)),
    "rope": lambda x, w, i: attended(f.rope(x, ops.Rope(6, (1 / (i + 1), 0.1, 0.2))), w),
    "the wiring": lambda x, w, i: (y := attended(x, w)) + f.scale(x if i % 2 else y, 0.5),
    "an uncompared field": lambda x, w, i: attended(shifted(x, 1.0, float(i)), w),
    "the sign of zero": lambda x, w, i: attended(shifted(x, -0.0 if i % 2 else 0.0), w),
    "a weight that is no argument": lambda x, w, i: attended(shifted(x, w(1)), w),
}


@pytest.mark.parametrize("difference", UNLIKE)
def test_layers_that_only_look_alike_share_no_trace(difference):
    assert len(traced(stack(UNLIKE[difference], 4))) > PIECES


def test_a_weight_that_one_layer_uses_twice_is_not_taken_for_anothers_two():
    def layer(x, w, i):
        first = w(WIDTH, WIDTH)
        return attended(f.linear(f.linear(x, first), first if i == 1 else w(WIDTH, WIDTH)), w)

    assert len(traced(stack(layer, 4))) == PIECES + 2


def test_the_heads_picks_stay_out_of_the_last_layer():
    early = pick_early(Graph.ending_at(stack(LAYERS["dense"], 4)))
    assert len(traced(early.output)) == PIECES


def test_decoding_makes_one_call_a_layer():
    calls = []

    def capture(forward, inputs):
        return lambda *tensors: calls.append(forward) or forward(*tensors)

    with Harness(layered(capture), stack(LAYERS["hybrid"], 6), **LIMITS) as harness:
        calls.clear()
        harness.values([Chunk([5], [1])])
    assert len(calls) == 6 + 1


@pytest.mark.parametrize("inline", [True, False])
def test_layers_repeat_around_collectives(inline):
    """The other rank's share is the same as this one's."""

    def values(worker, total, count):
        output = stack(lambda x, w, i: total(mlp(total(attended(x, w)), w)), count)
        with Harness(worker, output, **LIMITS) as harness:
            return last_rows(harness)

    def reduced(x):
        return Node(ops.AllReduce(), (x,), x.width, x.picked)

    twin = SimpleNamespace(capturable=inline, all_reduce=lambda x: x + x, close=lambda: None)
    tracers = {3: Tracer(), 6: Tracer()}
    for count, tracer in tracers.items():
        found = values(layered(tracer, communicator=twin), reduced, count)
        expected = values(TorchWorker(default_parts()), lambda x: x + x, count)
        np.testing.assert_allclose(found, expected, atol=1e-4, equal_nan=False)
    assert tracers[3].nodes == tracers[6].nodes


def test_new_weights_of_one_layer_are_seen_with_nothing_traced_again():
    output = stack(LAYERS["dense"], 4)
    with (
        Harness(TorchWorker(default_parts()), output, **LIMITS) as plain,
        Harness(worker := layered(Tracer()), output, **LIMITS) as harness,
    ):
        before = last_rows(harness)
        old = [w for w in worker._graph.weights if w.shape == (WIDTH, 16)][2]
        for each in plain, harness:
            assert each.replace_weights({old: weights(1)(*old.shape)})
        np.testing.assert_allclose(after := last_rows(harness), last_rows(plain), atol=1e-4)
        assert harness.compilations == 0 and not np.allclose(after, before, atol=1e-2)


@pytest.mark.parametrize("captures_caches", [True, False])
def test_every_op_runs_in_pieces(captures_caches):
    every_op.check_every_op(layered(Tracer(), captures_caches=captures_caches))


def quantized_layers(names):
    """The products of layer i have the encoding `names[i]`."""
    x = table(weights()(TOKENS, quantized_ops.WIDTH).read())
    for name in names:
        matrix = quantized_ops.matrices(name)
        q, k, v = (f.linear(x, matrix(32)) for _ in "qkv")
        x = x + f.linear(f.attention(q, k, v, ops.Attention(2, 2, 16, 0.2)), matrix(256, 32))
    return x


def test_packed_weights_are_arguments_and_each_encoding_has_its_own_trace():
    quantized_ops.check_against_floats(layered(lambda forward, inputs: forward))
    few, many = (traced(quantized_layers(["int4"] * count)) for count in (2, 5))
    assert few == many
    assert len(traced(quantized_layers(["int4"] * 3 + ["int4 with zeros"] * 3))) == len(few) + 4


@pytest.mark.slow
def test_dynamo_compiles_each_piece_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    worker = layered(lambda forward, inputs: compile_static(forward, backend))
    quantized_ops.check_against_floats(worker, quantized_layers(["int4 with zeros"] * 4))
    assert len(graphs) == PIECES
