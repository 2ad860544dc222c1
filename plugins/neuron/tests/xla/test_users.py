"""Scripts that were written for vLLM on Neuron, with shrunk models, and what a start costs."""

import contextlib
import json
import os
import re
import subprocess
import sys

import torch

from core import LLM, SamplingParams
from core.testing import tiny_model
from core_plugin_neuron import graphs as plugin_graphs

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPTS = [list(range(5, 175)), [9, 4, 7], [11]]
TINYLLAMA = {
    "hidden_size": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 4,
    "num_hidden_layers": 22,
    "max_position_embeddings": 2048,
}
LLAMA_3_1 = {
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
SCRIPT = """
import json, os, sys
from core import LLM, SamplingParams

print("Started")
os.environ["NEURON_CONTEXT_LENGTH_BUCKETS"] = "128,512,1024,2048"
os.environ["NEURON_TOKEN_GEN_BUCKETS"] = "128,512,1024,2048"
llm = LLM(sys.argv[1], max_num_seqs=8, max_model_len=2048, block_size=2048, device="neuron",
          tensor_parallel_size=2, skip_tokenizer_init=True)
greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
outputs = llm.generate(json.loads(sys.argv[2]), greedy)
print("Tokens:", [list(output.outputs[0].token_ids) for output in outputs])
"""


def check_greedy(model, made):
    with torch.no_grad():
        for prompt, tokens in zip(PROMPTS, made, strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            assert len(tokens) == GREEDY.max_tokens and tokens == logits.argmax(-1).tolist()


def test_tinyllama_runs_in_place_and_compiles_nothing_after_warm_up(
    xla, metrics, tmp_path, monkeypatch
):
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", "256")
    model = tiny_model("llama", tmp_path, **TINYLLAMA)
    options = {
        "max_num_seqs": 8,
        "max_model_len": 256,
        "block_size": 128,
        "num_gpu_blocks_override": 16,
    }
    metrics.clear_all()
    with contextlib.closing(
        LLM(tmp_path, device="neuron", skip_tokenizer_init=True, **options)
    ) as llm:
        aliased = {count for _, count in metrics.metric_data("InputOutputAliasCount")[2]}
        assert aliased & {2, 2 * plugin_graphs.LAYERS}  # K and V of each layer in a graph.
        assert metrics.counter_value("xla::silu")
        metrics.clear_all()
        outputs = llm.generate(PROMPTS, GREEDY)
        llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=4))
        assert not xla.compilations()
        assert not metrics.counter_value("xla::silu")  # No MLP was traced again.
    check_greedy(model, [list(output.outputs[0].token_ids) for output in outputs])


def test_the_nodes_compiled_do_not_grow_with_the_layers(two_shapes, xla, tmp_path, monkeypatch):
    class Counted(plugin_graphs.Replay):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            if self.batch:  # Not a stage of the sampler.
                nodes[-1] += xla.module._XLAC._get_xla_tensors_hlo(self.results).count(" = ")

    nodes = []
    monkeypatch.setattr(plugin_graphs, "Replay", Counted)
    for layers in 8, 32:
        nodes.append(0)
        tiny_model("llama", tmp_path / str(layers), num_hidden_layers=layers)
        options = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 4, "max_num_seqs": 2}
        LLM(tmp_path / str(layers), device="neuron", **options).close()
    assert nodes[0] == nodes[1] > 0


def test_llama_3_1_runs_on_two_ranks_and_copies_no_cache(tmp_path):
    """In a dry run, the plugin's communicator is gloo."""
    model = tiny_model("llama", tmp_path, num_hidden_layers=1, **LLAMA_3_1)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path, json.dumps(PROMPTS)]
    dump = f" --xla_dump_to={tmp_path / 'graphs'} --xla_dump_include_timestamp"
    variables = os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"] + dump}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_greedy(model, json.loads(re.search("Tokens: (.*)", done.stdout)[1]))
    assert done.stdout.count("Started") == 1
    assert "no block_size=2048; using 128" in done.stderr

    cache, contexts = r"f32\[\d{4},128,16\]", set()
    for path in (tmp_path / "graphs").glob("*after_optimizations.txt"):
        signature, _, body = path.read_text().partition("\n")
        if re.search(cache + ".*->", signature):  # A graph that takes the cache as an input.
            assert signature.count("may-alias") == 2
            assert not re.search(cache + r"\S* copy\(", body)
            contexts |= {128 * int(blocks) for blocks in re.findall(r"s32\[8,(\d+)\]", signature)}
    assert contexts == {128, 512, 1024, 2048}
