"""What the compiler is given."""

import json
import re
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch_xla.core.xla_builder import create_placeholder_tensor

from core import LLM
from core.plugin import (
    AllGather,
    AllReduce,
    Memory,
    Node,
    Parts,
    PhiloxGenerator,
    Rank,
    Weight,
)
from core.testing import Chunk, Harness, table
from core_plugin_neuron import base, worker
from core_plugin_neuron.attention import NeuronAttention
from core_plugin_neuron.communicator import NeuronCommunicator

LLAMA_3_1_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def lowered(xla, rejected, monkeypatch):
    """Each shape's HLO. Nothing is compiled or run, and large tensors have a shape but no data.

    The sampler's stages are scanned as they come.
    """
    found, move = [], torch.Tensor.to

    def to(tensor, *arguments, **options):
        if arguments == ("xla",) and tensor.numel() > 1 << 21:
            return create_placeholder_tensor(tensor.shape, tensor.dtype)
        return move(tensor, *arguments, **options)

    def capture(neuron, forward, inputs):
        caches = neuron.cache_tensors
        before = [cache.clone() for cache in caches]
        (logits,) = forward(*inputs)
        native = xla.module._XLAC
        found.append(native._get_xla_tensors_hlo([logits, *caches]))
        for new, old in zip(caches, before, strict=True):
            native._replace_xla_tensor(new, old)
        return lambda *_: (logits,)

    def capture_stage(_, stage, inputs):
        outputs = stage(*(create_placeholder_tensor(x.shape, x.dtype) for x in inputs))
        assert not rejected(xla.module._XLAC._get_xla_tensors_hlo(list(outputs)))
        return lambda *_: outputs

    monkeypatch.setattr(Weight, "strips", lambda weight: iter(()))
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(worker.NeuronWorker, "_captured_piece", capture)
    monkeypatch.setattr(worker.NeuronWorker, "capture_stage", capture_stage)
    monkeypatch.setattr(
        worker.NeuronWorker, "download", lambda _, x: torch.zeros(1).expand(x.shape)
    )
    monkeypatch.setattr(type(xla), "launch", lambda xla: None)
    return found


@pytest.mark.parametrize("buckets", ["", "128,512,1024,2048"], ids=["defaults", "variables"])
def test_llama_8b_lowers_to_nothing_that_the_compiler_rejects(
    buckets, lowered, rejected, tmp_path, monkeypatch
):
    """In every shape. The last layer differs from the others, so there are two."""
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", buckets)
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", buckets)
    options = {"max_num_seqs": 8, "max_model_len": 2048, "block_size": 2048} if buckets else {}
    memory = Memory(total=16 << 30, free=16 << 30)
    monkeypatch.setattr(base, "host_memory", lambda: memory)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_1_8B | {"num_hidden_layers": 2}))
    LLM(tmp_path, device="neuron", load_format="dummy", skip_tokenizer_init=True, **options).close()

    for hlo in lowered:
        for shape in "bf16[14336,4096]", "bf16[1024,4096]", "bf16[128256,4096]", " scatter(":
            assert shape in hlo
        assert not rejected(hlo)
    scores = r"pred\[(\d+),8,4,(\d+),(\d+)\]"  # The mask of each sequence, token and key.
    shapes = {tuple(map(int, each)) for hlo in lowered for each in re.findall(scores, hlo)}
    if buckets:
        lengths = [128, 512, 1024, 2048]
        prefill = {(1, chunk, keys) for chunk in lengths for keys in lengths if chunk <= keys}
        assert shapes == prefill | {(n, 1, keys) for n in (1, 8) for keys in lengths}
    else:
        assert shapes > {(1, 512, 8192), (1, 128, 256)}
        # Decoding reads one list of blocks, however they are spread over the sequences.
        assert all(tokens > 1 for _, tokens, _ in shapes)
        blocks = {int(n) for hlo in lowered for n in re.findall(r"pred\[(\d+),8,4,32\]", hlo)}
        assert blocks == {64 << power for power in range(8)}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.gather(1, x.long()), "an unsigned integer"),
        (lambda x: x.topk(2).values, "sort"),
        (torch.rand_like, "randomness"),
        (torch.sin, "a sine"),
        (lambda x: x.double() * x.double(), "float64"),
    ],
)
def test_the_scan_can_fail(function, name, xla, rejected):
    result = function(torch.ones(4, 4).to("xla"))
    assert name in rejected(xla.module._XLAC._get_xla_tensors_hlo([result]))


@pytest.fixture
def link():
    return Mock(spec=["all_reduce", "close"])


@pytest.fixture
def communicator(xla, link, monkeypatch):
    """XLA's CPU device has one replica, on which a collective still compiles and runs."""
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")
    yield lambda rank: NeuronCommunicator(rank, link, xla)
    xla.model.set_replication(xla.module.device(), [])


def test_collectives_are_part_of_the_steps_one_graph(communicator, link, graphs):
    values = np.arange(40, dtype=np.float32).reshape(5, 8)
    x = table(values)
    x = Node(AllReduce(), (x,), 8, picked=False) + x
    output = Node(AllGather(7), (Node(AllReduce(), (x,), 8, picked=False),), 7, picked=False)
    parts = Parts(
        rank=Rank(),
        attention=NeuronAttention(),
        generator=PhiloxGenerator(),
        communicator=communicator(Rank()),
    )
    with Harness(worker.NeuronWorker(parts), output, max_num_seqs=1) as harness:
        for tokens in [3, 1, 4], [2]:
            assert (harness.values([Chunk(tokens, [1])]) == 2 * values[tokens, :7]).all()
        # The ranks meet on the host after each compilation, and at no other time.
        assert len(graphs) == len(harness.settings.shapes)
        meetings = link.all_reduce.call_count
        harness.values([Chunk([2], [1])])
        assert link.all_reduce.call_count == meetings >= 2  # For prefill, and for decoding.
    for hlo in graphs:
        assert (hlo.count(" all-reduce("), hlo.count(" all-gather(")) == (2, 1)


def test_a_stage_reduces_and_gathers_among_its_own_ranks(communicator, xla, rejected, monkeypatch):
    rank = Rank(index=2, size=4, stages=2)
    with pytest.raises(RuntimeError, match="takes rank 2 of 4 for rank 0 of 1"):
        communicator(rank)

    monkeypatch.setattr(xla.runtime, "global_ordinal", lambda: 2)
    monkeypatch.setattr(xla.runtime, "world_size", lambda: 4)
    ranks = communicator(rank)
    gathered = ranks.all_gather(ranks.all_reduce(torch.ones(3, 8).to("xla")))
    hlo = xla.module._XLAC._get_xla_tensors_hlo([gathered])
    assert gathered.shape == (3, 16)
    assert hlo.count("replica_groups={{0,1},{2,3}}") == 2
    assert not rejected(hlo)
