"""lm-eval, in process and against servers, compared item by item with its `hf` backend."""

import json
from pathlib import Path

import pytest

from tests.server.running import KEY, Server
from tests.support import run_python, write_plugin

pytestmark = pytest.mark.slow

TASKS = Path(__file__).with_name("lmeval")
SCORES = {
    ("tiny_mc", "acc,none"): 22 / 30,
    ("tiny_mc", "acc_norm,none"): 20 / 30,
    ("tiny_gen", "exact_match,strip"): 19 / 30,
}
NO_GENERATOR = """
    from core.plugin import Backend, hookimpl

    @hookimpl
    def core_backend():
        return Backend(name="sim", api=1, worker="core.testing.simulated:dynamic_worker")
"""
COMMANDS = """
import functools, json, sys
import lm_eval.tasks
from lm_eval.__main__ import cli_evaluate

# Most of a short run goes on importing lm-eval, and on reading its thousands of other tasks.
manager = lm_eval.tasks.TaskManager
manager.__init__ = functools.partialmethod(manager.__init__, include_defaults=False)
for sys.argv[1:] in json.load(sys.stdin):
    cli_evaluate()
"""


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def simulated(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    write_plugin(folder, "sim", NO_GENERATOR)
    flags = "--device", "sim", "--dtype", "float32", "--max-model-len", 1024
    flags += "--num-gpu-blocks-override", 512
    with Server(smol_folder, *flags, env={"PYTHONPATH": str(folder)}) as server:
        yield server


@pytest.fixture(scope="module")
def runs(server, simulated, smol_folder, tmp_path_factory):
    """A folder with the results of each of these commands, which share one process."""

    def client(server, tokenized):
        arguments = f"model={server.model},base_url={server.url}/v1/completions,num_concurrent=16"
        arguments += f",tokenizer={smol_folder},tokenized_requests={tokenized},max_retries=1"
        return "local-completions", arguments

    models = {
        "vllm": ("vllm", f"pretrained={smol_folder},dtype=float32"),
        "ids": client(server, tokenized=True),
        "text": client(server, tokenized=False),
        "simulated": client(simulated, tokenized=True),
    }
    folder = tmp_path_factory.mktemp("results")
    common = ["--include_path", ".", "--tasks", "tiny_mc,tiny_gen", "--log_samples"]
    commands = [
        ["--model", model, "--model_args", arguments, *common, "--output_path", str(folder / name)]
        for name, (model, arguments) in models.items()
    ]
    commands[0] += ["--batch_size", "auto"]
    env = {
        "OPENAI_API_KEY": KEY,
        "CORE_DEVICE": "cpu",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(folder / "datasets"),
    }
    done = run_python("-c", COMMANDS, input=json.dumps(commands), cwd=TASKS, env=env, timeout=1800)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def checked(folder):
    """The answers to each item of each task, once they have been checked."""
    results = json.loads(next(folder.rglob("results_*.json")).read_bytes())["results"]
    assert {key: results[key[0]][key[1]] for key in SCORES} == pytest.approx(SCORES)

    answers = {
        (task, row["doc"]["id"]): [response[0] for response in row["resps"]]
        for task in ("mc", "gen")
        for row in rows(next(folder.rglob(f"samples_tiny_{task}_*.jsonl")))
    }
    for expected in rows(TASKS / "expected_mc.jsonl"):
        sums, greedy = zip(*answers["mc", expected["id"]], strict=True)
        assert list(map(float, sums)) == pytest.approx(expected["loglikelihoods"], abs=1e-3)
        assert list(map(str, greedy)) == list(map(str, expected["is_greedy"]))
    for expected in rows(TASKS / "expected_gen.jsonl"):
        assert answers["gen", expected["id"]] == [expected["text"]]
    return answers


def test_its_vllm_backend_gives_the_reference(runs):
    checked(runs / "vllm")


def test_text_and_token_prompts_give_the_reference_and_identical_samples(runs):
    assert checked(runs / "ids") == checked(runs / "text")


def test_a_device_with_no_torch_generator_gives_the_reference(runs, simulated):
    checked(runs / "simulated")
    seeded = [simulated.complete("Once", seed=1234, temperature=1) for _ in range(2)]
    assert seeded[0]["choices"] == seeded[1]["choices"]
