"""A rank publishes that it waits, whatever its communicator is made of."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from core.executor import rank_state
from core.executor.distributed.failure_report import describe_failure
from core.executor.distributed.rank_main import RankError
from core.executor.distributed.rank_process import RankStatus
from core.executor.rank_state import BUSY, IDLE, WAITING
from core.plugin import Rank


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    """A stand-in for `core.reference`, whose class `connect` may change."""
    module = SimpleNamespace(TorchCommunicator=type("Torch", (), {"all_gather": current_state}))
    monkeypatch.setitem(sys.modules, "core.reference", module)
    monkeypatch.setattr(rank_state, "_state", bytearray(1))
    return module


@pytest.fixture
def track(reference):
    """Has core create `communicator`, as if a plugin's factory gave it."""

    def track(communicator):
        def create(rank):
            assert rank_state.get() == WAITING
            return communicator

        reference.create = create
        assert rank_state.connect("core.reference:create", Rank()) is communicator

    return track


def current_state(*_):
    return rank_state.get()


class Plain:
    all_reduce = send = current_state


class Slotted:
    __slots__ = ()
    all_reduce = current_state


@dataclass(frozen=True)
class Frozen:
    all_reduce = current_state


@pytest.mark.parametrize(
    "communicator", [Plain(), Slotted(), Frozen(), SimpleNamespace(all_reduce=current_state)]
)
def test_a_rank_waits_only_during_a_collective(track, communicator):
    track(communicator)
    assert (communicator.all_reduce(1), rank_state.get()) == (WAITING, BUSY)


def test_a_torch_communicator_inside_a_native_one_is_tracked(track, reference):
    inner = reference.TorchCommunicator()
    track(Plain())
    assert inner.all_gather(1) == WAITING


def test_capturable_collectives_are_left_for_the_compiler(track):
    communicator = Plain()
    communicator.capturable = True
    track(communicator)
    assert (communicator.all_reduce(1), communicator.send(1, 0)) == (BUSY, WAITING)


def test_an_error_in_a_collective_is_taken_for_the_result_of_another():
    with pytest.raises(ZeroDivisionError):
        rank_state.waiting(lambda: 1 / 0)()
    errors = {0: RankError("reset", rank_state.get() == WAITING), 1: RankError("in send", False)}
    assert describe_failure("AB", [RankStatus()] * 2, errors, "") == "B failed with in send"


@pytest.mark.parametrize(
    ("states", "suspects"),
    [([IDLE, WAITING, BUSY], "C"), ([IDLE, WAITING, WAITING], "B or C"), ([IDLE] * 2, "A or B")],
)
def test_a_hang_is_pinned_on_busy_ranks_before_waiting_ones(states, suspects):
    statuses = [RankStatus(state=state) for state in states]
    assert describe_failure("ABC"[: len(states)], statuses, {}, "hung") == f"{suspects} hung"
