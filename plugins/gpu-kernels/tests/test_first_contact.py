"""The parts of the first-contact kit that its rehearsal, with tiny sizes, does not reach."""

import json
import os
import sys
import time
import zipfile

import numpy as np
import pytest

from benchmarks.first_contact import plan, processes
from benchmarks.first_contact.cases import CASES
from benchmarks.first_contact.install import install
from benchmarks.first_contact.results import Result, Results
from benchmarks.first_contact.summary import summary
from tests.support import ROOT, run_python


@pytest.fixture
def results(tmp_path):
    return Results.continuing(tmp_path / "results.jsonl")


def test_the_command_starts_on_the_standard_library(tmp_path):
    done = run_python("-S", "-m", "benchmarks.first_contact", str(tmp_path), cwd=ROOT)
    assert done.returncode == 1 and "has no wheel of the cuda plugin" in done.stdout


def test_a_wheel_for_another_python_is_refused(tmp_path):
    for name in "core_plugin_cuda-1-py3-none-any.whl", "a-1-cp27-cp27m-manylinux1_x86_64.whl":
        zipfile.ZipFile(tmp_path / name, "w").close()
    with pytest.raises(ValueError, match=f"KIT_PYTHON=3.{sys.version_info.minor}"):
        install(tmp_path, tmp_path / "site", "cuda")


@pytest.mark.parametrize(("gib", "skipped"), [(78, []), (23, ["speed/8b", "speed/8b-invariant"])])
def test_waves_fit_the_gpu(gib, skipped, results, monkeypatch):
    monkeypatch.setattr(plan, "cores", lambda: 16)
    jobs = plan.select(["*"], tiny=False)
    waves = plan.waves(jobs, gib, results)
    assert [each.name for each in results.read()] == skipped
    assert sum(map(len, waves)) == len(jobs) - len(skipped)
    assert all(len(wave) == 1 or sum(job.gib for job in wave) <= gib for wave in waves)
    if not skipped:
        stages = ["conformance", "models", "speed", "memory", "memory", "tiles"]
        assert [wave[0].stage for wave in waves] == stages


def test_a_job_that_outlasts_its_limit_is_ended_and_fails(results, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(processes, "PRELOADED", [])
    runner = processes.Runner(plan.Setup("cuda", True, results, tmp_path))
    runner.run([plan.FACTS], deadline=time.monotonic())
    (result,) = results.read()
    assert result.outcome == "fail" and result.message.startswith("stopped after")


def test_a_run_reads_only_its_own_results_and_no_skip_that_was_made_up_for(results):
    results.add(Result("speed", "speed/old", "fail"))
    later = Results.continuing(results.path)
    for name, outcome in ("a", "skip"), ("b", "skip"), ("a", "pass"):
        later.add(Result("conformance", name, outcome))
    assert [(each.name, each.outcome) for each in later.read()] == [("b", "skip"), ("a", "pass")]


def test_the_summary_has_40_lines_and_a_failure_of_every_stage(results):
    found = [
        Result(stage, f"{stage}/{n}", outcome, f"{n}\nlines", brief="word " * 20)
        for stage in plan.STAGES
        for n in range(100)
        for outcome in ("pass", "fail")
    ]
    lines = "\n".join(summary(found, results.path, 1)).splitlines()
    assert len(lines) == 40 and lines[-1].startswith("FAILED")
    assert all(f"FAIL {stage}/0: 0 lines" in lines for stage in plan.STAGES)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_core_and_transformers_read_a_real_shape_alike(name, tmp_path):
    import torch

    from benchmarks.first_contact.checkpoints import config_of, model_class
    from benchmarks.floors import graph_of

    config = config_of(case := CASES[name], tiny=False)
    with torch.device("meta"):
        model = model_class(case).from_config(config)
    given = json.loads(config.to_json_string()) | {"architectures": [type(model).__name__]}
    (tmp_path / "config.json").write_text(json.dumps(given))
    size = sum(each.numel() for name, each in model.named_parameters() if "pooler" not in name)
    assert sum(each.size for each in graph_of(tmp_path, dummy=True).weights) == pytest.approx(
        size, rel=1e-3
    )
    assert 4 * size / 2**30 + 1 < case.gib, "Transformers holds it in float32"


@pytest.mark.slow
@pytest.mark.parametrize(("errors", "wrong"), [(1, 0), (5, 32)])
def test_an_error_beyond_rounding_is_found(errors, wrong, tmp_path):
    from benchmarks.first_contact.models import _judge
    from benchmarks.first_contact.oracle import Expected
    from benchmarks.floors import graph_of
    from benchmarks.gpu import SHAPES

    exact, ours, theirs = np.random.default_rng(0).standard_normal((3, 32, 20))
    answer = [dict(enumerate(row)) for row in exact + 0.01 * errors * ours]
    graph = graph_of(SHAPES["tiny"].write(tmp_path), dummy=True)
    figures = _judge(CASES["llama"], graph, [answer], [Expected(exact, exact + 0.01 * theirs)])
    assert figures["wrong_rows"] == pytest.approx(wrong, abs=0.1 * wrong)
