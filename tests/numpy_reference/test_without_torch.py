"""The manual's road, in an environment that has no torch."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from core.testing import tiny_model
from tests.server import running
from tests.support import ROOT, SMOLLM, write_plugin

pytestmark = pytest.mark.slow

LEFT_OUT = re.compile(r"core_plugin|core_gpu|vllm|(func)?torch|triton|__pycache__|.*\.pth$")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs Python where this environment's libraries and a generated plugin are, but no torch."""
    folder = tmp_path_factory.mktemp("no-torch")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (packages,) = folder.glob("venv/lib/python3.*/site-packages")
    for path in Path(metadata.distribution("torch").locate_file("")).iterdir():
        if not LEFT_OUT.match(path.name):
            (packages / path.name).symlink_to(path)
    (packages / "core.pth").write_text(f"{ROOT}\n")

    def run(*arguments, code=0):
        command = [run.python, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == code, done.stdout[-4000:] + done.stderr[-4000:]
        return done

    run.python, run.folder = folder / "venv/bin/python", folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_CACHE_DIR", str(folder / "cache"))  # So that transformers is imported.
        assert "No module named 'torch'" in run("-c", "import torch", code=1).stderr
        run("-m", "core", "new-plugin", "acme", "--no-torch")
        run("-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "./core-plugin-acme")
        run("-m", "pip", "install", "--no-index", *folder.glob("*.whl"))
        yield run


def test_a_generated_backend_conforms(run):
    run("-m", "core", "conformance", "acme")
    report = json.loads((run.folder / "conformance-acme.json").read_text())
    passed = {each["name"] for each in report["checks"] if each["outcome"] == "pass"}
    assert {name.partition("/")[0] for name in passed} >= {"collectives", "state", "tower"}


def test_it_generates_on_three_ranks_and_nothing_speaks_of_torch(run):
    assert "auto chooses acme" in run("-m", "core", "doctor").stdout
    flags = "--device=acme", "--temperature=0", "--max-tokens=3", "--tensor-parallel-size=3"
    done = run("-m", "core", "generate", SMOLLM, "A B C D E F G H", *flags)
    assert done.stdout == "A B C D E F G H I J K\n"
    assert "torch" not in done.stderr.lower()


def test_it_serves_structured_output_with_processed_logprobs(run, monkeypatch):
    monkeypatch.setattr(running.sys, "executable", str(run.python))
    with running.Server(SMOLLM, "--device=acme", "--logprobs-mode=processed_logprobs") as server:
        choice = {"structured_outputs": {"choice": ["Paris"]}}
        body = {"prompt": "France:", "logprobs": 1, "top_k": 1, **choice}
        (answer,) = server.call("/v1/completions", body)[1]["choices"]
        assert answer["text"] == "Paris"
        assert set(answer["logprobs"]["token_logprobs"]) == {0}
        assert "torch" not in server.log.lower()


ASK_FOR_WHAT_NEEDS_TORCH = """
import sys
from core import LLM

def ask(call):
    try:
        call()
    except Exception as error:
        print(repr(error))

ask(lambda: LLM(sys.argv[1], device="acme", model_impl="transformers"))
ask(lambda: LLM(sys.argv[1], device="eager"))
ask(lambda: LLM(sys.argv[1], device="acme", runner="pooling").encode([[5, 6]]))
"""


def test_what_needs_torch_says_how_to_get_it(run, tmp_path, monkeypatch):
    tiny_model("llama", tmp_path)
    write_plugin(tmp_path, "eager", "import torch")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    errors = run("-c", ASK_FOR_WHAT_NEEDS_TORCH, tmp_path).stdout.splitlines()
    assert [error.count("`pip install torch`") for error in errors] == [1] * 3, errors
