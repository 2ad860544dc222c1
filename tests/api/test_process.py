"""What only a process of its own can show. One script does it all, since starting one is slow."""

import json

import pytest

from core.testing.models import tiny_model
from tests.api.cases import ABC_TEXT
from tests.support import SMOLLM, run_python

SCRIPT = """
import gc, json, os, signal, sys, threading
import psutil
from core import LLM, SamplingParams

print("started", flush=True)
gc.disable()  # Dropping an LLM must free it then and there.
process, facts = psutil.Process(), {"imported": list(sys.modules)}

def resident():
    return process.memory_info().rss

def abc(llm):
    params = SamplingParams(temperature=0, max_tokens=10)
    return llm.generate("A B C D E F G H", params, use_tqdm=False)[0].outputs[0].text

wide = LLM(sys.argv[2], device="cpu")
before = peak = resident()
scoring = SamplingParams(max_tokens=1, prompt_logprobs=1)
thread = threading.Thread(
    target=lambda: facts.update(
        scored=len(wide.generate(list(range(4096)), scoring, use_tqdm=False)[0].prompt_logprobs)
    )
)
thread.start()
while thread.is_alive():
    thread.join(0.002)
    peak = max(peak, resident())
facts["scoring_growth"] = peak - before

facts.update(texts=[], loaded=[], unloaded=[])
for _ in range(3):
    llm = LLM(sys.argv[1], device="cpu")
    facts["texts"].append(abc(llm))
    facts["loaded"].append(resident())
    del llm
    facts["unloaded"].append(resident())

llm = LLM(sys.argv[1], device="cpu")
abc(llm)
if (child := os.fork()) == 0:
    signal.alarm(100)
    print("child:" + abc(llm))
    sys.exit()
facts["child_status"] = os.waitpid(child, 0)[1]
facts["after_fork"] = abc(llm)

unfinished = llm.stream("A", SamplingParams(max_tokens=100))
next(unfinished)
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def run(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tiny_model("llama", folder, vocab_size=49152, max_position_embeddings=4097)
    (folder / "script.py").write_text(SCRIPT)
    env = {"HF_HUB_OFFLINE": "1", "CORE_CPU_THREADS": "2", "TOKENIZERS_PARALLELISM": "false"}
    run = run_python(folder / "script.py", SMOLLM, folder, env=env)
    assert run.returncode == 0, run.stderr
    return run


@pytest.fixture(scope="module")
def facts(run):
    return json.loads(run.stdout.splitlines()[-1])


def test_a_script_without_a_main_guard_runs_once(run):
    assert run.stdout.count("started") == 1


def test_importing_llm_brings_in_nothing_of_the_server_or_of_training(facts):
    heavy = {"asyncio", "core.engine.client", "prometheus_client", "torch", "transformers", "PIL"}
    assert heavy.isdisjoint(facts["imported"])


def test_a_cached_model_loads_by_name_offline(facts):
    assert facts["texts"] == [ABC_TEXT] * 3


def test_prompt_logprobs_do_not_need_a_whole_matrix_of_logits(facts):
    assert facts["scored"] == 4096
    assert facts["scoring_growth"] < 4096 * 49152 * 4 / 3


def test_unloading_a_model_frees_its_memory(facts):
    weights = 135e6 * 2
    for loaded, unloaded in zip(facts["loaded"], facts["unloaded"], strict=True):
        assert loaded - unloaded > weights / 2
    assert facts["unloaded"][-1] - facts["unloaded"][0] < weights / 2


def test_both_sides_of_a_fork_can_generate_and_exit(run, facts):
    assert f"child:{ABC_TEXT}" in run.stdout.splitlines()
    assert (facts["child_status"], facts["after_fork"]) == (0, ABC_TEXT)


def test_exit_with_an_open_stream_is_quiet(run):
    assert "Traceback" not in run.stderr and "Exception" not in run.stderr
