"""TRL's colocated GRPO trainer, unchanged, and lm-eval on the adapter that it trains."""

import json

import numpy as np
import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    env = {"CORE_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = run_python(ROOT / "tests/compat/trainers.py", folder, env=env, cwd=folder, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "found.json").read_bytes())


@pytest.mark.parametrize("mode", ["plain", "asleep", "peft"])
def test_after_two_steps_the_logprobs_are_the_trained_models(found, mode):
    run = found[mode]
    assert np.abs(np.subtract(run["trained"], run["before"])).max() > 0.05
    np.testing.assert_allclose(run["core"], run["trained"], atol=1e-3)
    # TRL's own comparison of the sampler with the trainer, at each step.
    assert len(run["gaps"]) == 2 and max(run["gaps"]) < 1e-3


def test_lm_eval_scores_with_a_local_adapter(found):
    trained = sum(found["peft"]["trained"])
    assert found["lm-eval"] == pytest.approx(trained, abs=1e-3)
    assert abs(trained - sum(found["peft"]["before"])) > 0.05
