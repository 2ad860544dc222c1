"""Shards of a model, run by the torch worker with a thread for each rank, against transformers."""

import math
import pickle
import sys
import threading
from collections import defaultdict

import numpy as np
import psutil
import pytest
import torch

from core.config import EngineConfig
from core.graph import functions as f
from core.graph.ops import OPS
from core.graph.sharding import shard
from core.loader.model_info import load_model_info
from core.plugin import OPS as FIRST_RELEASE_OPS
from core.plugin import Graph, Linear
from core.testing import tiny_model
from core.testing.conformance import maths
from core.testing.conformance.graphs import Graphs, rotary
from core.testing.simulated import SimulatedDevice, static_worker
from tests.graph.ranks import logits_of

TOKENS = [5, 0, 96, 48, 49, 33, 7, 64, 2]

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def test_the_op_classes_give_every_name_of_the_first_release():
    assert OPS >= FIRST_RELEASE_OPS


def traced(folder):
    return load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True)).graph


def heads(count, kv):
    return {"num_attention_heads": count, "num_key_value_heads": kv, "hidden_size": 8 * count}


BIASES = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 131}
CASES = {
    "llama-8/2": ("llama", heads(8, 2) | BIASES, [(2, 1), (4, 1), (8, 1), (1, 2), (2, 2)]),
    "llama-14/2": ("llama", heads(14, 2), [(2, 1), (7, 1)]),
    "llama-9/3-tied": (
        "llama",
        heads(9, 3) | {"tie_word_embeddings": True, "num_hidden_layers": 5},
        [(3, 2), (1, 3), (1, 5)],
    ),
    "opt": ("opt", {"ffn_dim": 5}, [(4, 1), (2, 2)]),
    "opt-350m": ("opt", {"word_embed_proj_dim": 24, "do_layer_norm_before": False}, [(2, 2)]),
    "gpt2": ("gpt2", {"n_inner": 77}, [(4, 1), (2, 2)]),
}


@pytest.mark.parametrize(("family", "config", "splits"), CASES.values(), ids=CASES)
def test_ranks_together_give_the_logits_of_transformers(family, config, splits, tmp_path):
    tokens = [5, 0, 332, 166, 167, 111, 84, 252, 2]
    model, graph = tiny_model(family, tmp_path, **config), traced(tmp_path)
    expected = model(torch.tensor([tokens])).logits[0, 2:].detach()
    for tensor, stages in splits:
        found = logits_of(graph, tensor, stages, tokens, capturable=tensor == 4)
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=f"{tensor}x{stages}")


@pytest.mark.simulated
def test_static_shapes_are_captured_between_the_exchanges_and_only_in_warm_up(tmp_path):
    model, devices = tiny_model("llama", tmp_path), defaultdict(SimulatedDevice)
    captures = []

    def worker(parts):
        device = devices[threading.get_ident()]
        capture = device.capture
        device.capture = lambda *given: captures.append(parts.rank.index) or capture(*given)
        return static_worker(parts, device)

    found = logits_of(traced(tmp_path), 2, 2, TOKENS, worker=worker)
    np.testing.assert_allclose(
        found, model(torch.tensor([TOKENS])).logits[0, 2:].detach(), atol=1e-4
    )
    # Three shapes. A stage has one layer, so two sums, and the embedding's or the logits' exchange.
    assert [captures.count(rank) for rank in range(4)] == [3 * 4, 3 * 4, 3 * 3, 3 * 3]


def random_graph(seed):
    """Ops in any order, with values that are read again much later."""
    rng, graphs = np.random.default_rng(seed), Graphs(seed)
    values = [graphs.input(24)]
    for _ in range(14):
        x = values[-1] if rng.random() < 0.7 else rng.choice(values)
        alike = rng.choice([value for value in values if value.width == x.width])
        makers = [
            lambda x=x: graphs.linear(x, int(rng.choice([24, 7])), bias=rng.random() < 0.5),
            lambda x=x: graphs.linear(x, 24),
            lambda x=x: f.activate(x, "gelu"),
            lambda x=x: graphs.rms_norm(x),
            lambda x=x, y=alike: x + y,
            lambda x=x, y=alike: x * y,
            lambda x=x: f.scale(x, 0.7),
            lambda x=x: f.soft_cap(x, 2.0),
            lambda x=x: f.rms_norm(x, graphs.weight(math.gcd(x.width, 28)), 0.1, per_head=True),
            lambda x=x: graphs.experts(x, graphs.values(97, 3), chosen=2, inner=5),
            lambda x=x: graphs.self_attention(x, 4, normed=True),
            lambda x=x: f.rope(x, rotary(x.width, 2)),
            lambda x=x: graphs.self_attention(x, 4, rotary(4, 2)),
        ]
        values.append(rng.choice(makers)())
    return Graph.ending_at(values[-1])


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_keeps_its_value(seed):
    graph = random_graph(seed)
    try:
        stages = len(shard(graph, 1, 2))
    except ValueError:
        stages = 1
    found = logits_of(graph, 2 + seed % 2 * 2, stages, TOKENS)
    assert maths.errors(found, maths.evaluate(graph, TOKENS)[2:]).max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_a_rank_holds_and_reads_only_its_shard_of_each_matrix(family, tmp_path):
    tiny_model(family, tmp_path, tie_word_embeddings=True, vocab_size=334)
    graph = traced(tmp_path)

    def matrices(graph):
        return {node.op.weight for node in graph.nodes if isinstance(node.op, Linear)}

    half = 4 * sum(weight.size for weight in matrices(graph)) // 2
    for share in shard(graph, 2, 1):
        before = psutil.Process().io_counters().read_chars
        assert sum(weight.read().nbytes for weight in matrices(share)) == half
        assert 0 <= psutil.Process().io_counters().read_chars - before - half < 1000
        assert share.body[0].op.table in matrices(share), "The head is still tied"
        assert [node.op.name for node in share.nodes].count("all_reduce") == 1 + 2 * 2


def deep(layers):
    graphs = Graphs()
    x = graphs.input(8)
    for _ in range(layers):
        x = x + graphs.self_attention(x, 2)
    return Graph.ending_at(x)


def test_a_model_deeper_than_the_stack_is_cut_evenly_and_pickled():
    layers = sys.getrecursionlimit() // 3 * 3 + 2
    stages = pickle.loads(pickle.dumps(shard(deep(layers), 1, 3)))
    assert [len(stage.attentions) - layers // 3 for stage in stages] == [1, 1, 0]


@pytest.mark.parametrize(
    ("count", "kv", "ranks", "sizes"),
    [(14, 2, 4, "1, 2, 7, 14"), (9, 3, 2, "1, 3, 9"), (12, 3, 2, "1, 3, 6, 12"), (2, 2, 4, "1, 2")],
)
def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_work(count, kv, ranks, sizes):
    with pytest.raises(ValueError, match=f"tensor_parallel_size to one of {sizes}$"):
        shard(Graph.ending_at(Graphs().attention(count, kv, 4)), ranks, 1)


def test_more_stages_than_layers_are_refused():
    with pytest.raises(ValueError, match="pipeline_parallel_size to 3 or less"):
        shard(deep(3), 2, 4)
