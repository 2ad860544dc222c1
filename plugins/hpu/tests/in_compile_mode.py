"""The default mode. `test_on_the_standin.py` runs this, with real dynamo on host tensors."""

import contextlib
import gc
import weakref
from dataclasses import replace

import pytest
import torch

from core import LLM
from tests.executor import every_op, quantized_ops

OPTIONS = {"device": "hpu", "skip_tokenizer_init": True, "max_model_len": 128, "max_num_seqs": 1}
PROMPTS = [list(range(3, 40)), [9]]


@pytest.mark.parametrize("model", [("llama", {"num_hidden_layers": 3})], indirect=True)
def test_two_ranks_compile_their_collectives_with_the_step(
    check_greedy, tmp_path, monkeypatch, warnings
):
    """First, as a process keeps its card. Each piece is one graph, or `fullgraph` raises."""
    monkeypatch.setenv("HLS_MODULE_ID", "2")  # As if inherited: both ranks would want that card.
    with contextlib.closing(LLM(tmp_path, tensor_parallel_size=2, **OPTIONS)) as llm:
        check_greedy(llm, PROMPTS)
    assert not warnings()


def writes_in_place(graph):
    """How many caches the graph writes, each in the form that the bridge turns into `index_copy_`.

    That is an argument whose only users are an `index_copy` and the `copy_` of its result.
    """
    aten = torch.ops.aten
    caches = [node.args[0] for node in graph.graph.nodes if node.target is aten.copy_.default]
    for cache in caches:
        assert cache.op == "placeholder"
        assert [user.target for user in cache.users] == [
            aten.index_copy.default,
            aten.copy_.default,
        ]
    return len(caches)


@pytest.mark.parametrize("model", [("gemma2", {"num_hidden_layers": 5})], indirect=True)
def test_layers_share_graphs_that_write_the_cache_in_place(check_greedy, tmp_path, warnings):
    limits = {"recompile_limit": 1, "accumulated_recompile_limit": 1}
    with torch._dynamo.config.patch(limits), contextlib.closing(LLM(tmp_path, **OPTIONS)) as llm:
        from habana_frameworks.torch import card  # Only now has the plugin chosen the mode.

        compiled = len(card.compiled)
        check_greedy(llm, PROMPTS)
        weights = [*map(weakref.ref, llm._engine.runner.worker._constants.weights.values())]
    gc.collect()
    assert not any(weight() is not None for weight in weights), "Dynamo keeps a closed model"
    assert len(card.compiled) == compiled and not warnings()
    # Attention with a window and without, in prefill and in decoding; and decoding's first layer.
    assert list(filter(None, map(writes_in_place, card.compiled))) == [3] * 5


@pytest.fixture
def hpu(monkeypatch):
    """A worker with two shapes. Its sampler is compiled above, and not here."""
    from habana_frameworks.torch import card

    from core.plugin import Parts, Rank
    from core_plugin_hpu.generator import HostNoise
    from core_plugin_hpu.runtime import attention, worker

    offered = worker.capabilities()
    buckets = replace(offered.buckets, prefill_tokens=(32,), decode_sequences=(2,))
    two_shapes = replace(offered, buckets=buckets, max_scored_rows=1)
    monkeypatch.setattr(worker, "capabilities", lambda description: two_shapes)
    monkeypatch.setattr(worker.HpuWorker, "capture_stage", lambda _, stage, inputs: stage)
    monkeypatch.setattr(card, "compiled", [])
    parts = {"attention": attention.HpuAttention(), "generator": HostNoise()}
    return worker.HpuWorker(Parts(rank=Rank(), communicator=None, **parts))


def test_every_reference_compiles(hpu):
    from habana_frameworks.torch import card

    every_op.check_every_op(hpu, device="hpu")
    # Two tensors for each of five paged caches, of which two layers share one; the marks of the two
    # that are the plugin's own; and three states.
    writes = [graph.code.count("torch.ops.aten.copy_.") for graph in card.compiled]
    assert sum(writes) == 2 * (2 * 5 + 2 + 3)


def test_packed_weights_compile_as_arguments(hpu, warnings):
    from habana_frameworks.torch import card

    quantized_ops.check_against_floats(hpu, device="hpu")
    assert len(card.compiled) == 5 + 3  # Two attentions and the stretches around them.
    assert not [text for text in warnings() if text.startswith("Holding")]
