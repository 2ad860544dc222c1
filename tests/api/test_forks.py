"""Threads that load at once, and forks at the worst moments. See also test_process."""

import threading

import pytest

from core import LLM, SamplingParams
from core.testing import tiny_model
from core.utils.locks import ProcessLock
from tests.support import run_python

PRELUDE = """
import asyncio, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from core import LLM, AsyncLLM, BackendError, SamplingParams

def generate(llm, prompt=(5, 6)):
    return llm.generate(list(prompt), SamplingParams(temperature=0))[0].outputs

def in_a_fork(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not check())
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, *arguments, **options):
    done = run_python("-c", PRELUDE + script, *arguments, **options)
    assert done.returncode == 0, done.stderr


def test_a_child_forked_while_another_thread_is_in_a_step_can_generate(tiny_folder):
    script = """
llm = LLM(sys.argv[1])
expected, runner = generate(llm), llm._engine.runner
inside, forked = threading.Event(), threading.Event()

def held(plan):
    del runner.run
    inside.set()
    forked.wait()
    return runner.run(plan)

runner.run = held
threading.Thread(target=generate, args=[llm], daemon=True).start()
inside.wait()
in_a_fork(lambda: generate(llm) == expected)
forked.set()
assert generate(llm) == expected
"""
    run(script, tiny_folder)


def test_forked_children_sample_independently(tiny_folder):
    script = """
llm, (readable, writable) = LLM(sys.argv[1]), os.pipe()

def sample():
    params = SamplingParams(ignore_eos=True)
    return b"%a\\n" % llm.generate([5], params)[0].outputs[0].token_ids

for _ in range(3):
    in_a_fork(lambda: os.write(writable, sample()))
assert len({*os.read(readable, 9999).splitlines(True), sample()}) == 4
"""
    run(script, tiny_folder)


def test_a_child_keeps_neither_the_lock_nor_the_requests_of_its_parent(tiny_folder):
    llm = LLM(tiny_folder, device="cpu")
    stream = llm.stream([5], SamplingParams(max_tokens=500, ignore_eos=True))
    next(stream)
    inherited = llm._shared._lock  # A thread may own it before `locked()` says so.
    llm._shared.after_fork()
    assert llm._shared._lock is not inherited
    assert [output.outputs[0].finish_reason for output in stream] == ["abort"]


def test_a_process_lock_excludes_threads_but_not_another_process(monkeypatch):
    lock, entered = ProcessLock(), []
    enter = lock.held()(lambda: entered.append(True))
    with lock.held():
        (waiting := threading.Thread(target=enter)).start()
        waiting.join(0.05)
        assert not entered
        with monkeypatch.context() as patch:
            patch.setattr("os.getpid", lambda: -1)
            (forked := threading.Thread(target=enter)).start()
            forked.join(60)
        assert entered
    waiting.join()


@pytest.mark.slow
def test_threads_load_at_once_from_a_cold_start_and_torch_survives_a_fork(tmp_path):
    tiny_model("llama", tmp_path, hidden_size=192, intermediate_size=768)
    script = """
choices = [{"model_impl": "transformers", "dtype": x} for x in ("float32", "bfloat16")] + [{}]
with ThreadPoolExecutor() as pool:
    llms = list(pool.map(lambda x: LLM(sys.argv[1], device="cpu", **x), choices))
import torch
assert torch.get_default_dtype() == torch.float32
torch.set_num_threads(2)
assert generate(llms[0], range(99)) == generate(llms[2], range(99))
expected = generate(llms[2], range(1, 99))
in_a_fork(lambda: generate(llms[0], range(1, 99)) == expected)
"""
    run(script, tmp_path, env={"CORE_CACHE_DIR": str(tmp_path / "cache")})


def test_an_async_llm_is_refused_in_a_fork_and_goes_on_in_its_parent(tiny_folder):
    script = """
llm = AsyncLLM(sys.argv[1], device="cpu")

async def ask():
    return [output async for output in llm.generate([5, 6])][-1].finished

def is_refused():
    try:
        asyncio.run(ask())
    except BackendError as error:
        llm.shutdown()
        return "make it after the fork" in str(error)

in_a_fork(is_refused)
assert asyncio.run(ask())
"""
    run(script, tiny_folder)
