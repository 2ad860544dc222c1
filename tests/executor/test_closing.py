"""Core closes the parts that it makes: after their worker, and once each."""

import contextlib
import dataclasses
import io

import pytest

from core import LLM, BackendError
from core.executor.discovery import create_worker
from core.plugin import Backend, Rank
from tests.support import write_plugin

CLOSED = []
PAIR = Rank(size=2)


class Part:
    __slots__ = ()

    def close(self):
        CLOSED.append(type(self).__name__)


class Attention(Part):
    pass


@dataclasses.dataclass(frozen=True)
class Generator(Part):
    pass


class Communicator(Part):
    __slots__ = ()

    def __init__(self, rank):
        pass


class Stubborn(Part):
    def close(self):
        super().close()
        raise OSError("it is busy")


class Worker(Part):
    def __init__(self, parts):
        self.parts = parts


class TidyWorker(Worker):
    def close(self):
        super().close()
        self.parts.communicator.close()


class StubbornWorker(Stubborn, Worker):
    pass


def fail(_):
    raise OSError("no device answers")


@pytest.fixture
def backend(monkeypatch):
    """`backend(part=factory)`, with the classes above for the other parts."""
    CLOSED.clear()
    monkeypatch.setattr("pkgutil.resolve_name", lambda factory: factory)
    monkeypatch.setattr("core.executor.rank_state._track_class", lambda *_: None)
    parts = {each.__name__.lower(): each for each in (Worker, Attention, Generator, Communicator)}
    return lambda **others: Backend(name="acme", api=1, **parts | others)


@pytest.mark.parametrize("factory", [Worker, TidyWorker])
def test_each_part_is_closed_once_after_the_worker_and_keeps_its_type(backend, factory):
    worker, name = create_worker(backend(worker=factory), PAIR), factory.__name__
    assert isinstance(worker.parts.communicator, Communicator)
    assert not hasattr(worker, "size_groups")
    worker.close()
    worker.close()
    assert [name, "Communicator", "Generator", "Attention", name] == CLOSED


def test_a_failure_to_close_is_raised_and_leaves_nothing_open(backend):
    worker = create_worker(backend(worker=StubbornWorker, generator=Stubborn), PAIR)
    with pytest.raises(OSError, match="busy"):
        worker.close()
    assert CLOSED == ["StubbornWorker", "Communicator", "Stubborn", "Attention"]


@pytest.mark.parametrize(
    ("failing", "made"), [("worker", ["Communicator", "Stubborn"]), ("communicator", ["Stubborn"])]
)
def test_a_failed_start_closes_what_was_made_and_keeps_its_error(backend, caplog, failing, made):
    with pytest.raises(OSError, match="no device answers"):
        create_worker(backend(generator=Stubborn, **{failing: fail}), PAIR)
    assert [*made, "Attention"] == CLOSED
    assert "it is busy" in caplog.text


def test_a_rank_can_report_a_failed_start_before_it_closes(backend):
    with contextlib.ExitStack() as later:
        with pytest.raises(OSError):
            create_worker(backend(worker=fail), PAIR, later)
        assert not CLOSED
    assert CLOSED == ["Communicator", "Generator", "Attention"]


def test_a_part_that_cannot_be_watched_is_left_to_its_worker(backend):
    worker = create_worker(backend(attention=lambda: (step for step in [1])), Rank())
    worker.close()
    assert next(worker.parts.attention) == 1


def test_a_native_part_is_closed(backend):
    worker = create_worker(backend(attention=io.BytesIO), Rank())
    worker.close()
    assert worker.parts.attention.closed


RECORDING = """
import os
from dataclasses import replace
from pathlib import Path

from core.plugin import PhiloxGenerator, hookimpl
from core_plugin_cpu import core_backend as cpu_backend
from core_plugin_cpu.communicator import CpuCommunicator


def record(event):
    with Path(os.environ["TEST_EVENTS"]).open("a") as events:
        print(event, file=events)


class Generator(PhiloxGenerator):
    def close(self):
        record("generator")


class Communicator(CpuCommunicator):
    def close(self):
        record("communicator")
        super().close()


def fail(parts):
    raise OSError("no device answers")


@hookimpl
def core_backend():
    parts = {"generator": f"{__name__}:Generator", "communicator": f"{__name__}:Communicator"}
    if "TEST_FAILS" in os.environ:
        parts["worker"] = f"{__name__}:fail"
    return replace(cpu_backend(), name="recording", **parts)
"""


@pytest.fixture
def events(tmp_path, monkeypatch):
    write_plugin(tmp_path, "recording", RECORDING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TEST_EVENTS", str(path := tmp_path / "events"))
    path.touch()
    return lambda: sorted(path.read_text().split())


def test_sleeping_closes_the_parts_and_waking_makes_new_ones(events, tiny_folder):
    llm = LLM(tiny_folder, device="recording")
    llm.sleep()
    assert events() == ["generator"]
    llm.wake_up()
    llm.generate([5, 6], use_tqdm=False)
    llm.close()
    assert events() == ["generator"] * 2


@pytest.mark.slow
def test_ranks_close_their_parts_and_those_of_a_draft_model(events, tiny_folder):
    draft = {"model": str(tiny_folder), "num_speculative_tokens": 2}
    LLM(tiny_folder, device="recording", tensor_parallel_size=2, speculative_config=draft).close()
    assert events() == ["communicator"] * 2 + ["generator"] * 3


@pytest.mark.slow
def test_a_rank_whose_worker_fails_closes_its_parts(events, tiny_folder, monkeypatch):
    monkeypatch.setenv("TEST_FAILS", "1")
    with pytest.raises(BackendError, match="no device answers"):
        LLM(tiny_folder, device="recording", tensor_parallel_size=2)
    assert {"communicator", "generator"} == set(events())
