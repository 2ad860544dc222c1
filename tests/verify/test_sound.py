"""A sound backend raises no alarm, whatever the family, the precision or its steps' shapes."""

import json

import numpy as np
import pytest
import torch

from core.testing import tiny_model
from core.testing.verify.precision import Precision
from tests.support import run_python

slow = pytest.mark.slow


def outcomes(report):
    return {case["case"]: case["outcome"] for case in report["cases"]}


def test_every_case_passes_on_cpu(verify, tiny_folder, capsys):
    report = verify(tiny_folder, "--context", "300", device="cpu")
    assert list(outcomes(report).values()) == ["pass"] * 8
    assert report["judge"]["name"] == "transformers"
    assert report["model"]["shape"]["hidden_size"] == 96
    said = capsys.readouterr().out
    assert said.count("the same bits") == 2 and "up to position 298" in said


@slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_moe", ("-k", "mixed", "--dtype", "bfloat16", "--quantization", "int8")),
        ("lfm2", ("-k", "far", "--dtype", "float16")),
        ("mistral", ("-k", "long", "--kv-cache-dtype", "int8")),
        ("deepseek_v3", ("-k", "long decode")),
    ],
)
def test_a_family_passes_on_cpu(verify, tmp_path, family, flags):
    tiny_model(family, tmp_path / family)
    report = verify(tmp_path / family, *flags, device="cpu")
    assert set(outcomes(report).values()) == {"pass"}


@pytest.mark.parametrize("worker", ["Static", "tests.conformance.sound:Overlapping"])
def test_an_unusual_worker_passes(verify, tiny_folder, worker):
    flags = ("-k", "long decode", "--context", "100", "--against", "reference")
    report = verify(tiny_folder, *flags, worker=worker)
    assert outcomes(report) == {"long decode": "pass", "each op alone": "pass"}
    assert report["judge"]["reason"] == "--against asks for it"


def test_the_reference_judges_weights_that_core_rounds(verify, tiny_folder):
    report = verify(tiny_folder, "-k", "prefix", "-q", "int4", worker="core.reference:TorchWorker")
    assert report["passed"]
    assert report["judge"]["reason"] == "core rounds the weights to int4 at load"
    assert report["cases"][0]["figures"]["largest_error"] < 1e-3  # Rounding them costs about 1.


@slow
def test_it_works_without_torch(tiny_folder, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from core.cli import main; sys.exit(main())"
    words = "verify", tiny_folder, "--device", "cpu", "-k", "far"
    done = run_python("-c", script, *words, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    judge = json.loads((tmp_path / "verify-cpu.json").read_text())["judge"]
    assert judge == {"name": "the reference worker on numpy", "reason": "torch is not installed"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_measure_of_rounding_rounds_as_torch_does(dtype):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal(4000) * 10 ** rng.uniform(-7, 3, 4000)).astype(np.float32)
    precision = Precision(dtype, "auto", {}, frozenset())
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    assert (precision.rounded(values) != expected).mean() < 0.001  # Only exact ties may differ.
    errors = (expected / values - 1)[np.abs(values) > 1e-4]
    assert precision.unit == pytest.approx(np.sqrt(np.square(errors).mean()), rel=0.1)
