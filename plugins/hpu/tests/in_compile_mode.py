"""The default mode. `test_on_the_standin.py` runs this, with real dynamo on host tensors."""

import contextlib
import gc
import weakref
from dataclasses import replace

import pytest
import torch

from core import LLM
from tests.executor import every_op, quantized_ops

ONE_LAYER = {"num_hidden_layers": 1}
OPTIONS = {"device": "hpu", "skip_tokenizer_init": True, "max_model_len": 128, "max_num_seqs": 1}
PROMPTS = [list(range(3, 40)), [9]]


@pytest.mark.parametrize("model", [("llama", ONE_LAYER)], indirect=True)
def test_two_ranks_compile_their_collectives_with_the_step(
    check_greedy, tmp_path, monkeypatch, warnings
):
    """First, as a process keeps its card. The step is one graph, or `fullgraph` raises."""
    monkeypatch.setenv("HLS_MODULE_ID", "2")  # As if inherited: both ranks would want that card.
    with contextlib.closing(LLM(tmp_path, tensor_parallel_size=2, **OPTIONS)) as llm:
        check_greedy(llm, PROMPTS)
    assert not warnings()


@pytest.mark.parametrize("model", [("gemma2", ONE_LAYER)], indirect=True)
def test_each_shape_is_one_graph_that_writes_the_cache_in_place(check_greedy, tmp_path, warnings):
    limits = {"recompile_limit": 1, "accumulated_recompile_limit": 1}
    with torch._dynamo.config.patch(limits), contextlib.closing(LLM(tmp_path, **OPTIONS)) as llm:
        from habana_frameworks.torch import card  # Only now has the plugin chosen the mode.

        # Decoding, a chunk and a scored chunk; sorting and drawing, for one row and for 128.
        assert len(card.compiled) == 3 + 2 * 2
        check_greedy(llm, PROMPTS)
        weights = [*map(weakref.ref, llm._engine.runner.worker._constants.weights.values())]
    gc.collect()
    assert not any(weight() is not None for weight in weights), "Dynamo keeps a closed model"
    assert len(card.compiled) == 7 and not warnings()
    writes = [graph.code.count("torch.ops.aten.copy_.") for graph in card.compiled]
    assert sorted(writes) == [0] * 4 + [2] * 3


@pytest.fixture
def hpu(monkeypatch):
    """A worker with two shapes."""
    from habana_frameworks.torch import card

    from core.plugin import Parts, Rank
    from core_plugin_hpu.generator import HostNoise
    from core_plugin_hpu.runtime import attention, worker

    offered = worker.capabilities()
    buckets = replace(offered.buckets, prefill_tokens=(32,), decode_sequences=(2,))
    two_shapes = replace(offered, buckets=buckets, max_scored_rows=1)
    monkeypatch.setattr(worker, "capabilities", lambda description: two_shapes)
    monkeypatch.setattr(worker.sampler, "Sampler", lambda *_: None)  # It is compiled above.
    monkeypatch.setattr(card, "compiled", [])
    parts = {"attention": attention.HpuAttention(), "generator": HostNoise()}
    return worker.HpuWorker(Parts(rank=Rank(), communicator=None, **parts))


def test_every_reference_compiles_with_the_step(hpu):
    from habana_frameworks.torch import card

    every_op.check_every_op(hpu, device="hpu")
    # Two tensors for each of five paged caches, of which two layers share one; and three states.
    writes = [graph.code.count("torch.ops.aten.copy_.") for graph in card.compiled]
    assert writes == [2 * 5 + 3] * 2


def test_packed_weights_compile_with_the_step(hpu, warnings):
    from habana_frameworks.torch import card

    quantized_ops.check_against_floats(hpu, device="hpu")
    assert len(card.compiled) == 2
    assert not [text for text in warnings() if text.startswith("Holding")]
