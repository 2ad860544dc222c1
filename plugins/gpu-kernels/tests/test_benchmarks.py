"""The commands that measure GPUs run to their end. Nothing here is a measurement."""

import gc
import json
import re

import pytest

from tests.support import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.simulated]


def test_the_command_for_a_gpu_machine(installed, capfd, monkeypatch, tmp_path):
    from benchmarks import gpu

    monkeypatch.chdir(tmp_path)
    options = ["-k", "generator/known", "--shapes", "tiny", "--rounds", "1", "--peers-on", "cpu"]
    with installed("cuda"):
        assert gpu.main(["cuda", *options, "--bandwidth", "3350"]) == 0
    printed = capfd.readouterr().out
    assert "1 passed, 0 failed" in printed and "Leaving out vLLM" in printed
    for engine in "core", "transformers":
        assert re.search(rf"tiny {engine} +batch +[\d.]+ output tokens/s", printed)
        assert re.search(rf"tiny {engine} .* of a memory bandwidth of 3350 GB/s", printed)


@pytest.mark.parametrize(
    ("shape", "parameters"), [("1b", 1_235_814_400), ("8b", 8_030_261_248 - 128256 * 4096)]
)
def test_the_work_of_a_step_is_that_of_the_published_models(shape, parameters, tmp_path):
    """Llama 3.2 1B, and Llama 3.1 8B without its input embedding."""
    from benchmarks.floors import graph_of, step_work
    from benchmarks.gpu import SHAPES

    graph = graph_of(SHAPES[shape].write(tmp_path), dummy=True)
    assert step_work(graph, [(0, 1)]) == pytest.approx([2 * parameters] * 2, rel=1e-4)
    cache = step_work(graph, [(1000, 1)]).bytes - step_work(graph, [(0, 1)]).bytes
    assert cache == 1000 * {"1b": 32, "8b": 128}[shape] * 1024


def test_a_token_reads_only_its_experts_and_its_window(tmp_path):
    """gpt-oss-20b is published as having 3.6B active parameters. Half its layers have a window."""
    from benchmarks.floors import graph_of, step_work
    from benchmarks.random_quantized import GPT_OSS_20B

    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS_20B))
    graph = graph_of(tmp_path, dummy=True)
    first, early, late = (step_work(graph, [(cached, 1)]) for cached in (0, 1000, 2000))
    assert first == pytest.approx([2 * 3.6e9] * 2, rel=0.01)
    assert late.bytes - early.bytes == 1000 * 12 * 2048
    assert late.operations - early.operations == 1000 * 12 * 4 * 4096


def test_bandwidth_is_measured_by_a_copy(installed):
    from benchmarks import gpu_timings

    with installed("xpu"):
        assert gpu_timings.bandwidth("xpu", 1000) > 0


def test_a_rejected_kernel_is_never_timed(installed, monkeypatch, tmp_path):
    from benchmarks import gpu, gpu_timings

    def norm(*_):
        from triton.runtime.errors import OutOfResources

        raise OutOfResources(300_000, 232_448, "shared memory")

    model, results = gpu.SHAPES["tiny"].write(tmp_path), tmp_path / "results"
    job = {"engine": "core", "plugin": "cuda", "dtype": "bfloat16", "model": str(model)}
    with installed("cuda"):
        monkeypatch.setattr("core_gpu_kernels.kernels.norm", norm)
        with pytest.raises(RuntimeError, match=r"for rms_norm.*OutOfResources"):
            gpu_timings.main(job | {"workloads": gpu.TINY_WORKLOADS, "results": str(results)})
        gc.collect()  # The engine closes while its GPU is still there.
    assert not results.exists()


def test_a_capture_after_warm_up_is_never_timed(installed, monkeypatch, tmp_path):
    from benchmarks import gpu, gpu_timings

    job = {"engine": "core", "plugin": "cuda", "dtype": "bfloat16", "vocab_size": 256, "rounds": 1}
    job |= {"model": str(gpu.SHAPES["tiny"].write(tmp_path)), "workloads": gpu.TINY_WORKLOADS}
    with installed("cuda"):
        from core_gpu_kernels.graphs import Graphs

        run = Graphs.run
        monkeypatch.setattr(Graphs, "run", lambda graphs, _, *rest: run(graphs, object(), *rest))
        with pytest.raises(RuntimeError, match="after warm-up"):
            gpu_timings.main(job)
        gc.collect()  # The engine closes while its GPU is still there.


def test_the_measurement_of_host_work():
    """In a process of its own, where launching a kernel would raise and not be interpreted."""
    source = (
        "from benchmarks.host_work import *; assert measure(MODEL, 64).keys() == TARGETS.keys()"
    )
    done = run_python("-c", source, cwd=ROOT, env={"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr[-3000:]
