"""The first-contact kit's very command, on the stand-in, offline, with a bare host's packages.

`make test-kit` runs this, since it needs `.ci/kit-stack` and `make gpu-kit`.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from benchmarks.first_contact import plan
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

FAULTS = """
import multiprocessing, os
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction

def run(kernel, *args, _run=InterpretedFunction.run, **kwargs):
    if multiprocessing.current_process().name == "tiles/bits":
        os.kill(os.getpid(), 11)
    if kernel.fn.__module__.endswith(".norms"):
        raise OutOfResources(300_000, 232_448, "shared memory")
    return _run(kernel, *args, **kwargs)

InterpretedFunction.run = run
"""
NO_FORKS = """
import multiprocessing
assert multiprocessing.get_start_method() != "forkserver", "Cannot re-initialize CUDA"
"""


@pytest.fixture
def rehearse(tmp_path):
    def rehearse(*options, planted=""):
        from gpu_stand_ins.machines import write_entry_point

        write_entry_point("cuda", tmp_path)
        with (tmp_path / "on_simulated_cuda.py").open("a") as file:
            file.write(planted)
        environment = os.environ | {
            "PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parent}",
            "GPU_STAND_IN_LAUNCHES": str(tmp_path),
            "OMP_NUM_THREADS": "1",
        }
        command = [".venv-kit/bin/python", "-m", "benchmarks.first_contact", "gpu-kit", "--tiny"]
        command += ["--minutes", "60", "--output", tmp_path, *options]  # CI's cores are shared.
        offline = ["unshare", "--net", "--map-root-user", *command]
        done = subprocess.run(offline, cwd=ROOT, env=environment, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert len((done.stdout + done.stderr).splitlines()) <= 40
        lines = (tmp_path / "first-contact.jsonl").read_text().splitlines()
        return done, {each["name"]: each for each in map(json.loads, lines)}

    return rehearse


def test_every_job_passes(rehearse):
    done, results = rehearse()
    assert done.returncode == 0
    assert {each["outcome"] for each in results.values()} == {"pass"}
    facts = results["facts/device"]["figures"]
    assert "Triton 3.6" in facts["description"] and facts["start_method"] == "forkserver"
    for job in plan.select(["models"], tiny=True):
        assert results[f"{job.name}/values"]["figures"]["2 at once"]["error"] > 0
        assert results[f"{job.name}/prompt"]["figures"]["kernels"]
    assert {"ops/rms_norm[bfloat16]", "memory/weights_are_counted[linear]"} <= results.keys()
    assert len(results["tiles/prefill-8/times"]["figures"]["seconds"]) == 2
    printed = " ".join(done.stdout.split())
    for text in "target 85%", "target 70%", "it costs: decode 1", "after close", "bits: attention":
        assert text in printed


def test_a_kernel_that_raises_fails_each_stage_and_is_never_timed(rehearse):
    jobs = "conformance/1", "models/eager", "speed/1b", "tiles/bits", "tiles/few_int4-4"
    done, results = rehearse("--only", *jobs, planted=FAULTS)
    assert done.returncode == 1
    for name in "ops/rms_norm[float32]", "models/eager/load", "speed/1b/load":
        assert results[name]["outcome"] == "fail" and "OutOfResources" in results[name]["message"]
        assert f"FAIL {name}" in done.stdout
    assert not [name for name in results if "/decode" in name]
    assert "Segmentation fault" in results["tiles/bits"]["message"]
    assert results["tiles/few_int4-4/times"]["outcome"] == "pass"


def test_jobs_are_spawned_if_no_fork_can_use_the_gpu(rehearse):
    done, results = rehearse("--only", "facts", planted=NO_FORKS)
    assert done.returncode == 0
    assert results["facts/device"]["figures"]["start_method"] == "spawn"
