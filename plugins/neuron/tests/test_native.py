"""The native path on its stand-in, which changes torch, and so gets processes of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

TRACED = "two_ranks or every_reference or stand_in"
"""The tests that go through dynamo unless `--every-check` sends all. Each takes many seconds."""
ALSO_COSTLY = ("-float32]", "scale/context[float32]", "sampling/many_draws", "four_ranks")
UNDECLARED = (
    *("[float16]", "-float16]", "mixed_batches", "invarian", "quantization", "float16_cache"),
    *("int8_cache", "fp8_cache", "quantized_cache", "quantized_inputs", "many_texts"),
)


def run(environment, *arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_plugin_conforms(trn2, costly, tmp_path):
    """The command that the README gives an owner."""
    path, costly = tmp_path / "report.json", costly and (*costly, *ALSO_COSTLY)
    options = "--report", path, "--max-context", 8192, *(f"--skip={text}" for text in costly)
    run(trn2 | {"CORE_NEURON_BATCH_BUCKETS": "8,32"}, "core", "conformance", "neuron", *options)
    [checks] = [value for value in json.loads(path.read_text()).values() if isinstance(value, list)]
    declared = [c for c in checks if not any(text in c["name"] for text in (*UNDECLARED, *costly))]
    assert declared
    assert [c for c in declared if (c["outcome"], c["message"]) != ("pass", "")] == []


@pytest.mark.parametrize("dynamo", ["0", "1"])
def test_whole_models(dynamo, trn2, costly, tmp_path):
    chosen = {"0": "not two_ranks", "1": TRACED}[dynamo] if costly else ""
    options = "-pno:cacheprovider", "-pno:logging", "--basetemp", tmp_path / "inner", "-k", chosen
    file = Path(__file__).with_name("in_native.py")
    run(trn2 | {"STANDIN_DYNAMO": dynamo}, "pytest", file, *options)
