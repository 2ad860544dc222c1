"""The commands that measure GPUs run to their end. Nothing here is a measurement."""

import re

import pytest

from tests.support import SMOLLM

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
def test_the_bytes_of_a_step_are_those_of_the_published_models(shape, parameters):
    """Llama 3.2 1B, and Llama 3.1 8B without its input embedding. The norms are left out."""
    from benchmarks.gpu import SHAPES

    assert SHAPES[shape].bytes_read(context=0) == pytest.approx(2 * parameters, rel=1e-4)


def test_bandwidth_is_measured_where_the_device_does_not_give_it(installed, monkeypatch):
    from benchmarks import gpu_timings

    monkeypatch.setattr(gpu_timings, "COPIED_BYTES", 1000)
    with installed("xpu"):
        rate, source = gpu_timings.bandwidth("xpu")
    assert rate > 0 and "copy" in source


def test_the_measurement_of_host_work():
    from benchmarks import host_work

    medians = host_work.measure(SMOLLM, output_tokens=64)
    assert medians.keys() == host_work.TARGETS.keys() and all(medians.values())
