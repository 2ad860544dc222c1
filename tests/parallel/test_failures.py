"""A rank that fails is named, the rest are ended, and nothing is left."""

import os
import signal

import pytest

from core import BackendError
from core.executor.distributed import worker_group
from tests.parallel import plugins
from tests.parallel.cases import GREEDY, set_off, split, tokens
from tests.support import alive, eventually

pytestmark = pytest.mark.usefixtures("installed", "nothing_left")
slow = pytest.mark.slow


def fails(message):
    return pytest.raises(BackendError, match=f"(?s)^{message}")


def assert_ended(llm, raised):
    assert not any(alive(rank["pid"]) for rank in plugins.started())
    with pytest.raises(BackendError) as again:
        tokens(llm)
    assert str(again.value) == str(raised.value)


@pytest.mark.parametrize(
    ("fault", "rank", "stages", "message"),
    [
        ("raise", 1, 1, "failed with OSError: acme error 42.*Traceback.*in acme_kernel"),
        pytest.param("raise", 0, 2, "failed with OSError: acme error 42", marks=slow),
        pytest.param("exit", 0, 1, "exited with status 7", marks=slow),
        pytest.param("crash", 3, 2, r"was killed by SIGSEGV.*plugins.py.* in _act", marks=slow),
    ],
)
def test_a_failed_step_names_its_rank(tiny_folder, fault, rank, stages, message):
    plugins.direct(rank=rank, when="step", fault=fault, helper=True)
    llm = split(tiny_folder, 2, stages)
    with fails(f"Rank {rank} {message}") as raised:
        set_off(llm)
    assert_ended(llm, raised)
    eventually(lambda: not any(alive(rank["helper"]) for rank in plugins.started()))


@pytest.mark.parametrize(
    ("device", "how", "message"),
    [
        ("quick", signal.SIGKILL, "was killed by SIGKILL"),
        pytest.param("quick", signal.SIGSTOP, "is frozen.*stood here", marks=slow),
        pytest.param("faulty", signal.SIGKILL, "was killed by SIGKILL", marks=slow),
    ],
)
def test_a_signal_in_mid_generation(tiny_folder, device, how, message):
    timeout = 1 if how == signal.SIGSTOP else 3600
    llm = split(tiny_folder, device=device, distributed_timeout_seconds=timeout)
    stream = llm.stream([5], GREEDY)
    next(stream)
    os.kill(plugins.started()[1]["pid"], how)
    with fails(f"Rank 1 {message}") as raised:
        list(stream)
    assert "Rank 0" not in str(raised.value)
    assert_ended(llm, raised)


@slow
def test_a_caller_that_blocks_signals_still_gets_the_stack(tiny_folder):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        test_a_signal_in_mid_generation(tiny_folder, "quick", signal.SIGSTOP, "is .*stood here")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@slow
def test_a_full_disk_does_not_cost_the_stack(tiny_folder, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    plugins.direct(rank=1, when="step", fault="crash")
    with fails(r"Rank 1 was killed by SIGSEGV.*plugins.py.* in _act"):
        set_off(split(tiny_folder))


@slow
@pytest.mark.parametrize(
    ("device", "tensor", "stages", "rank"),
    [("faulty", 2, 1, 1), ("quick", 2, 1, 1), ("quick", 2, 2, 0)],
)
def test_a_hang_is_blamed_on_the_rank_that_the_others_wait_for(
    tiny_folder, device, tensor, stages, rank
):
    plugins.direct(rank=rank, when="step", fault="hang")
    llm = split(tiny_folder, tensor, stages, device, distributed_timeout_seconds=1)
    with fails(f"Rank {rank} did not finish a step within 1 s.*hang_with_the_gil") as raised:
        set_off(llm)
    assert_ended(llm, raised)


def test_the_names_in_a_stack_do_not_decide_which_rank_hangs(tiny_folder):
    plugins.direct(rank=1, when="step", fault="hang in send")
    llm = split(tiny_folder, distributed_timeout_seconds=1)
    with fails("Rank 1 did not finish a step.* in send"):
        set_off(llm)


@pytest.mark.parametrize(
    ("when", "fault", "message"),
    [
        ("load", "raise", "failed with OSError: acme error 42.*in acme_kernel"),
        pytest.param("create", "raise", "failed with.*quick plugin.*in acme_kernel", marks=slow),
        pytest.param("load", "exit", "exited with status 7", marks=slow),
    ],
)
def test_a_rank_that_fails_to_load(tiny_folder, when, fault, message):
    plugins.direct(rank=1, when=when, fault=fault)
    with fails(f"Rank 1 {message}"):
        split(tiny_folder)


@slow
def test_a_rank_that_hangs_while_loading(tiny_folder, monkeypatch):
    plugins.direct(rank=1, when="load", fault="hang")
    monkeypatch.setattr(worker_group, "MIN_LOADING_SECONDS", 0)
    with fails("Rank 1 did not load the model within 5 s.*hang_with_the_gil"):
        split(tiny_folder, distributed_timeout_seconds=0.5)


@slow
def test_a_communicator_that_does_not_sum_is_found_at_the_start(tiny_folder):
    with fails(r"Rank \d failed with.*a trial of all_reduce"):
        split(tiny_folder, device="liar")


def test_an_idle_caller_learns_of_a_death(tiny_folder):
    llm = split(tiny_folder, 1, distributed_executor_backend="mp")
    llm._engine.runner.check()
    os.kill(plugins.started()[0]["pid"], signal.SIGKILL)
    with fails("Rank 0 was killed by SIGKILL") as raised:
        eventually(llm._engine.runner.check)
    assert_ended(llm, raised)


@pytest.mark.parametrize(
    ("tensor", "stages", "message"),
    [
        (2, 1, "tensor_parallel_size=2, since it lacks all_gather, all_reduce"),
        pytest.param(1, 2, "pipeline_parallel_size=2, since it lacks receive, send;", marks=slow),
    ],
)
def test_a_plugin_without_collectives_names_the_option(tiny_folder, tensor, stages, message):
    plugins.direct(lacks=["partial_embed", "all_reduce", "all_gather", "send", "receive"])
    with pytest.raises(ValueError, match=f"^The quick plugin cannot run {message}"):
        split(tiny_folder, tensor, stages)
