import contextlib
import logging
import os
import shlex
import subprocess
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from core import LLM, SamplingParams
from core.models import causal_conv, named_input, named_output
from core.plugin import Attention, BackendError, Node, Parts, PhiloxGenerator, Rank, Weight
from core.reference import TorchWorker
from core.testing import Chunk, Harness, table, tiny_model
from core_plugin_neuron import base, host, replay, worker
from core_plugin_neuron.attention import NeuronAttention
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.runtime import Xla
from tests.executor import drawing, every_op, hosting, quantized_ops

SMALL = {"max_num_seqs": 1, "max_model_len": 256, "max_num_batched_tokens": 128, "dtype": "float32"}
TINY = {"device": "neuron", "skip_tokenizer_init": True, "num_gpu_blocks_override": 8, **SMALL}
ISA_ERROR = "[XCG863] (uint32<1 x 8> $1[i0]) ISA check failed"


def parts():
    return Parts(
        rank=Rank(), attention=NeuronAttention(), generator=PhiloxGenerator(), communicator=None
    )


def attention():
    x = table(np.random.default_rng(0).normal(size=(9, 8)).astype(np.float32))
    return Node(Attention(2, 2, 4, 0.5, window=3, soft_cap=2.0), (x, x, x), 8, picked=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model("llama", folder)
    return folder


@pytest.mark.parametrize("eager", [False, True], ids=["replayed", "traced"])
def test_a_step_is_one_graph_that_waits_for_nothing_and_writes_the_cache_in_place(
    eager, xla, metrics, monkeypatch
):
    caches, attend = [], NeuronAttention.attend

    def spy(self, op, q, k, v, cache, meta):
        caches.append(cache)
        return attend(self, op, q, k, v, cache, meta)

    def addresses():
        xla.model.wait_device_ops()
        return [xla.module._XLAC._unsafe_buffer_pointer(store) for store in caches[0]]

    monkeypatch.setattr(NeuronAttention, "attend", spy)
    neuron = worker.NeuronWorker(parts())
    with Harness(neuron, attention(), enforce_eager=eager, **SMALL) as harness:
        before, traces = addresses(), len(caches)
        for cached in range(3):
            plan = harness.plan([Chunk([5], [1], cached)])
            plan.batch.shape = shape = harness.settings.shapes[0]
            plan.batch.block_table = np.pad(plan.batch.block_table, [(0, 0), (0, shape.blocks - 1)])
            metrics.clear_all()
            collect = neuron.step(plan)
            assert metrics.metric_data("TransferFromDeviceTime") is None
            assert collect().compilations == 0
            assert metrics.metric_data("TransferFromDeviceTime")[0] == 1
            assert metrics.metric_data("ExecuteTime")[0] == 1 + 2  # And a greedy draw's stages.
            assert addresses() == before
        assert len(caches) == traces + 3 * eager


def test_every_reference_is_part_of_the_steps_graphs_and_writes_in_place(
    two_shapes, graphs, metrics
):
    metrics.clear_all()
    assert every_op.WINDOW in every_op.check_every_op(worker.NeuronWorker(parts())).windows
    aliased = [count for _, count in metrics.metric_data("InputOutputAliasCount")[2]]
    # Two tensors for each of five paged caches, of which two layers share one; and three states.
    writes = [hlo.count(" scatter(") for hlo in graphs]
    assert sum(writes) == 2 * (2 * 5 + 3)  # In each of two shapes.
    assert not Counter(writes) - Counter(aliased)


def test_packed_weights_are_expanded_within_the_step(two_shapes, graphs, caplog):
    quantized_ops.check_against_floats(worker.NeuronWorker(parts()))
    assert len(graphs) == 2 and "Holding" not in caplog.text


def test_named_outputs_may_repeat_a_value_or_an_input(two_shapes):
    extra = named_output(named_input("extra", every_op.WIDTH), "given")
    every_op.check_every_op(
        worker.NeuronWorker(parts()), named_output(named_output(extra + extra, "a"), "b")
    )


@pytest.mark.parametrize("eager", [False, True], ids=["replayed", "traced"])
def test_the_device_draws_the_tokens_of_the_reference(eager, monkeypatch):
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "16")
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", "16")
    drawing.check_draws(worker.NeuronWorker(parts()), enforce_eager=eager)


def test_freed_blocks_do_not_spread_an_overflow(two_shapes):
    every_op.check_after_an_overflow(worker.NeuronWorker(parts()))


def test_a_second_engine_has_only_what_the_first_left(two_shapes, monkeypatch):
    output = causal_conv(attention(), Weight.from_array("taps", np.ones((8, 3))))
    pools = {"blocks": 9, "windows": {3: 2}}
    with Harness(worker.NeuronWorker(parts()), output, context=64, **pools) as harness:
        monkeypatch.setattr(host, "dry_run", lambda: False)
        monkeypatch.setattr(host, "chip", lambda: host.CHIPS[0])
        states = 10 * 2 * 8 * 4  # Slots, inputs, columns and bytes.
        taken = harness.footprint.fixed + 3 * harness.footprint.per_block + states
        assert base.core_memory().free == (16 << 30) - taken
    assert base.core_memory().free == 16 << 30


def test_a_compilation_after_warm_up_is_counted():
    neuron = worker.NeuronWorker(parts())
    with Harness(neuron, attention(), **SMALL) as harness:
        plan = harness.plan([Chunk([5], [1], 0)])
        plan.batch.shape = harness.settings.shapes[0]._replace(blocks=1, total_blocks=1)
        assert [neuron.step(plan)().compilations for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    ("call", "traced"), [("_run_cached_graph", "the model"), ("_set_buffer_donation", "attention")]
)
def test_a_torch_xla_that_lacks_a_call_traces_more_and_says_so(
    call, traced, xla, model, monkeypatch, caplog
):
    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)

    def generate():
        with contextlib.closing(LLM(model, **TINY)) as llm:
            return llm.generate([[4, 8, 15]], greedy)[0].outputs[0].token_ids

    expected = generate()
    assert "traces" not in caplog.text
    monkeypatch.delattr(xla.module._XLAC, call)
    assert "every step" in worker.NeuronWorker(parts()).capabilities().description
    assert generate() == expected
    assert f"every step traces {traced} again" in caplog.text


def test_the_step_passes_torch_compile_as_one_graph():
    compiled, chunks = [], [Chunk([1, 5, 2, 7, 3], [2])]

    def backend(graph, inputs):
        compiled.append(graph)
        return graph

    def capture(forward, inputs):
        return torch.compile(forward, backend=backend, fullgraph=True, dynamic=False)

    on_host = replace(capabilities(), device="cpu")
    with Harness(TorchWorker(parts(), on_host, capture=capture), attention(), **SMALL) as harness:
        found = harness.values(chunks)
        assert len(compiled) == len(harness.settings.shapes)
    with Harness(worker.NeuronWorker(parts()), attention(), **SMALL) as harness:
        np.testing.assert_allclose(harness.values(chunks), found, atol=1e-6)


def test_a_variable_that_would_round_float32_is_refused(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")
    with pytest.raises(ValueError, match=r"XLA_USE_BF16 would round.*unset it"):
        Xla()


@pytest.fixture
def compiler(xla, tmp_path, monkeypatch):
    """A neuronx-cc that fails while the file `broken` exists. It is run as
    libneuronxla runs it, which remembers failures and raises an error that tells nothing.
    """
    program, failures = tmp_path / "neuronx-cc", set()
    program.write_text(
        "#!/bin/sh\n"
        f"if [ -e {tmp_path}/broken ]; then\n"
        f"  echo '2024-12-14T00:55:07Z {ISA_ERROR}' | tee log-neuron-cc.txt >&2; exit 70\n"
        "fi\n"
    )
    program.chmod(0o755)
    (tmp_path / "broken").touch()
    (tmp_path / "neuronx_cc-2.15.143.0.dist-info").mkdir()
    (tmp_path / "neuronx_cc-2.15.143.0.dist-info/METADATA").write_text(
        "Name: neuronx-cc\nVersion: 2.15.143.0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--target=inf2")
    native, log = xla.module._XLAC, logging.getLogger("NEURON_CC_WRAPPER")
    compile_graph = native._xla_warm_up_cache

    def wrapper(results, devices):
        key, flags = native._get_graph_hash(results), shlex.split(os.environ["NEURON_CC_FLAGS"])
        command = ["neuronx-cc", "compile", "--framework=XLA", f"{tmp_path}/model.hlo"]
        command += ["--output", f"{tmp_path}/model.neff"]
        if key in failures and "--retry_failed_compilation" not in flags:
            log.error("Got a cached failed neff")
        elif (done := subprocess.run(command, cwd=tmp_path, capture_output=True)).returncode:
            failures.add(key)
            log.error(f"Failed compilation with {command}:\n{done.stderr.decode()}")
        else:
            return compile_graph(results, devices)
        raise RuntimeError("INTERNAL: RunNeuronCCImpl: error condition error != 0")

    monkeypatch.setattr(native, "_xla_warm_up_cache", wrapper)


def test_a_failing_compiler_gives_one_error_and_the_failure_is_not_replayed(
    compiler, model, tmp_path, monkeypatch
):
    with pytest.raises(BackendError, match="a small graph that comes before the model's"):
        LLM(model, **TINY)
    with pytest.raises(BackendError) as raised, monkeypatch.context() as patch:
        patch.setattr(worker.NeuronWorker, "capture_stage", lambda _, stage, inputs: stage)
        LLM(model, **TINY)
    first, log, flags, advice = str(raised.value).splitlines()
    assert first == (
        "neuronx-cc 2.15.143.0 failed to compile the prefill bucket of 128 tokens and a context "
        f"of 256: {ISA_ERROR}"
    )
    assert log == f"Its log: {tmp_path}/log-neuron-cc.txt"
    assert ISA_ERROR in Path(log.removeprefix("Its log: ")).read_text()
    assert flags.startswith("Its flags: --target=inf2 --model-type=transformer")
    assert advice.startswith("What to try: other lengths in NEURON_CONTEXT_LENGTH_BUCKETS")

    (tmp_path / "broken").unlink()
    with contextlib.closing(LLM(model, **TINY)) as llm:
        one = SamplingParams(max_tokens=2, ignore_eos=True)
        assert len(llm.generate([[4, 8]], one)[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("eager", [False, True], ids=["replayed", "traced"])
def test_no_step_compiles_after_an_update_or_for_an_input_that_comes_and_goes(eager, two_shapes):
    graph, extra = hosting.decoder(), hosting.PIXELS.reshape(-1, hosting.WIDTH)[:5]
    runner = hosting.start(graph, lambda: worker.NeuronWorker(parts()), enforce_eager=eager)
    changes = hosting.moved(graph.weights[::2])
    assert runner.replace_weights(changes)
    for inputs in {}, {"extra": extra}, {}:
        found = hosting.logits(runner, **inputs)
        hosting.assert_as_equations(found, hosting.changed(graph, changes), **inputs)
    assert runner.compilations == 0


def test_graphs_are_compiled_side_by_side_each_at_its_level(xla, monkeypatch):
    native, levels, three = xla.module._XLAC, [], threading.Barrier(3, timeout=60)
    compile_graph = native._xla_warm_up_cache

    def compile_beside_others(results, devices):
        levels.append(os.environ["NEURON_CC_FLAGS"].split()[-1])
        if levels[-1] == "--optlevel=2":
            three.wait()
        compile_graph(results, devices)

    def start_then_watch(blocks):
        worker.NeuronWorker.start(neuron, blocks)
        monkeypatch.setattr(native, "_xla_warm_up_cache", compile_beside_others)
        monkeypatch.setattr(neuron, "capture_stage", lambda stage, inputs: stage)

    monkeypatch.setenv("CORE_NEURON_COMPILE_JOBS", "3")
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "1,2,3")
    monkeypatch.setattr(replay, "_compiled", set())
    neuron = worker.NeuronWorker(parts())
    monkeypatch.setattr(neuron, "start", start_then_watch)
    with Harness(neuron, attention(), max_num_seqs=3, max_model_len=64, dtype="float32") as harness:
        prefills = len(harness.settings.shapes) - 3
    assert levels == ["--optlevel=1"] * prefills + ["--optlevel=2"] * 3
