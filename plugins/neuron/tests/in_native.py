"""Whole models on the native stand-in. `test_native.py` runs this, with and without dynamo."""

import contextlib
import os
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams
from core.plugin import BackendError, Parts, PhiloxGenerator, Rank
from core.testing import Chunk, Harness, table, tiny_model
from core_plugin_neuron.attention import NeuronAttention
from core_plugin_neuron.capabilities import BATCH, DECODE, PREFILL, capabilities
from core_plugin_neuron.native import worker
from tests.executor import drawing, every_op, quantized_ops
from tests.executor.families import check_family, selected
from tests.lora.adapters import assert_matches, engine, request, scored, write_adapter
from tests.pooling.cases import check_backend
from tests.quantized.checkpoints import quantized
from tests.quantized.formats import FORMATS

DYNAMO = os.getenv("STANDIN_DYNAMO") == "1"
OPTIONS = {"skip_tokenizer_init": True, "max_num_seqs": 2, "num_gpu_blocks_override": 16}


@pytest.fixture(autouse=True)
def few_shapes(monkeypatch):
    for name, sizes in (BATCH, "2"), (PREFILL, "64"), (DECODE, "64"):
        monkeypatch.setenv(name, sizes)
    yield
    assert "torch_xla" not in sys.modules


@pytest.fixture
def two_shapes(monkeypatch):
    """One to prefill and one to decode."""
    unscored = replace(capabilities(), max_scored_rows=1)
    monkeypatch.setattr(worker, "capabilities", lambda description: unscored)


@pytest.fixture
def chip():
    from torch_neuronx import chip

    return chip


def new_worker():
    parts = {"attention": NeuronAttention(), "generator": PhiloxGenerator()}
    return worker.NativeWorker(Parts(rank=Rank(), communicator=None, **parts))


@contextlib.contextmanager
def started(folder, **options):
    with contextlib.closing(engine(folder, "neuron", **OPTIONS | options)) as llm:
        yield llm
        assert llm._engine.runner.compilations == 0


def test_llama_on_two_ranks(tmp_path, monkeypatch, warnings):
    """First, as a process keeps its core. Each piece is one graph, or `fullgraph` raises."""
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "2-3")
    monkeypatch.setenv("LOCAL_RANK", "5")  # As if inherited.
    monkeypatch.delenv(DECODE)  # So decoding reads a flat list of blocks, as by default.
    for name in BATCH, PREFILL:  # So the sampler is compiled for one number of rows.
        monkeypatch.setenv(name, "16")
    model = tiny_model("llama", tmp_path, num_hidden_layers=3)
    with started(tmp_path, tensor_parallel_size=2, max_num_seqs=16) as llm:
        assert_matches(scored(llm), [model] * 4)
    assert not warnings()


def test_seeded_requests_get_the_cpu_plugins_tokens(two_shapes, tmp_path):
    tiny_model("llama", tmp_path)
    kinds = [{}, {"top_p": 0.8}, {"top_k": 20, "repetition_penalty": 1.05}]
    params = [SamplingParams(seed=i, max_tokens=8, **kind) for i, kind in enumerate(kinds)]

    def tokens(llm):
        outputs = llm.generate([[5, 6, 7]] * len(params), params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    with contextlib.closing(engine(tmp_path, **OPTIONS)) as on_cpu, started(tmp_path) as llm:
        assert tokens(llm) == tokens(on_cpu)


def test_draws_of_every_kind(monkeypatch):
    monkeypatch.setenv(BATCH, "2,16")
    drawing.check_draws(new_worker(), device="neuron")


def test_a_quantised_checkpoint(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
    tiny_model("llama", tmp_path / "floats", **sizes)
    packed, expanded = quantized(tmp_path / "floats", tmp_path, FORMATS["awq"])
    with started(packed) as llm:
        assert_matches(scored(llm), [AutoModelForCausalLM.from_pretrained(expanded).float()] * 4)


def test_adapters_take_turns_in_a_slot(tmp_path):
    model = tiny_model("llama", tmp_path / "base")
    first, second = (write_adapter(model, tmp_path / name, seed) for seed, name in enumerate("ab"))
    a, b = (request(tmp_path / name, name) for name in "ab")
    with started(tmp_path / "base", enable_lora=True, max_loras=1) as llm:
        assert_matches(scored(llm, [a, None, b, a]), [first, model, second, first])


def test_pooling_models(two_shapes, tmp_path):
    check_backend(tmp_path, "neuron", max_num_seqs=2)


@pytest.mark.parametrize("family", selected("qwen3_next"))
def test_a_newer_family(family, two_shapes, tmp_path):
    check_family(family, tmp_path, "neuron")


def test_a_model_that_needs_transformers_is_refused_by_name(tmp_path):
    tiny_model("llama", tmp_path)
    with pytest.raises(ValueError, match="transformers"):
        LLM(tmp_path, device="neuron", model_impl="transformers", **OPTIONS)


def test_every_reference_compiles(two_shapes, chip, monkeypatch):
    monkeypatch.setattr(worker.NativeWorker, "capture_stage", lambda self, stage, inputs: stage)
    monkeypatch.setattr(chip, "graphs", [])
    every_op.check_every_op(new_worker(), device="neuron")
    if DYNAMO:  # The backend gives an output its input's memory where it finds this form.
        nodes = [node for graph in chip.graphs for node in graph.graph.nodes]
        written = [node.args[0] for node in nodes if node.target is torch.ops.aten.copy_.default]
        assert len(set(written)) == len(written) >= 2 * (2 * 5 + 3)
        assert all(node.op == "placeholder" for node in written)


def test_every_encoding_compiles(two_shapes, warnings, monkeypatch):
    monkeypatch.setattr(worker.NativeWorker, "capture_stage", lambda self, stage, inputs: stage)
    quantized_ops.check_against_floats(new_worker(), device="neuron")
    assert not [text for text in warnings() if text.startswith("Holding")]


def test_the_graphs_do_not_grow_with_the_layers(two_shapes, chip, tmp_path):
    def graphs(layers):
        tiny_model("llama", tmp_path / str(layers), num_hidden_layers=layers)
        before = len(chip.graphs)
        with started(tmp_path / str(layers)):
            return len(chip.graphs) - before

    assert graphs(3) == graphs(9) > 0


def test_a_failing_compiler_stops_the_start_with_one_error(two_shapes, tmp_path, monkeypatch):
    tiny_model("llama", tmp_path)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--no_cache")
    with pytest.raises(BackendError, match=r"failed to compile(.|\n)*Its flags: --no_cache"):
        engine(tmp_path, "neuron", **OPTIONS)


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_step_that_fails_on_the_device_gives_no_tokens(overlapped, two_shapes, chip):
    with Harness(new_worker(), table(torch.eye(4).numpy()), device="neuron", context=16) as harness:
        plan = harness.plan([Chunk([1], [1])])
        collect = harness.begin(plan)
        chip.failures.append("NRT_EXEC_HW_ERR")
        with pytest.raises(RuntimeError, match="NRT_EXEC_HW_ERR"):
            harness.begin(plan) if overlapped else collect()


def test_collecting_a_step_does_not_wait_for_the_next(two_shapes, chip):
    with Harness(new_worker(), table(torch.eye(4).numpy()), device="neuron", context=16) as harness:
        first, second = (harness.begin(harness.plan([Chunk([n], [n])])) for n in (1, 2))
        chip.failures.append("NRT_EXEC_HW_ERR")
        assert first().tokens.tolist() == [1]
        with pytest.raises(RuntimeError, match="NRT_EXEC_HW_ERR"):
            second()


@pytest.mark.parametrize(
    ("function", "refusal"),
    [
        (lambda x: x.cummax(0), "no lowering"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.sort(), "too long"),
        (lambda x: x.topk(16384), "Neuron limit"),
        (lambda x: x + 1 if x.sum() > 0 else x, "(?i)no lowering|data.dependent"),
    ],
)
def test_the_stand_in_refuses(function, refusal, chip):
    with chip.scope(), pytest.raises(Exception, match=refusal):
        compiled = torch.compile(function, backend="neuron", fullgraph=True, dynamic=False)
        compiled(torch.ones(16385, device="neuron"))
