"""Start-up leaves the garbage collector as it found it."""

import gc
import os
import sys
from unittest.mock import Mock

import pytest

from core.loader.hub import ModelSource
from core.utils import collector


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_ends_as_it_began_even_after_an_error(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), collector.collector_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_pause_that_begins_as_another_ends_leaves_it_on(monkeypatch):
    first = collector.collector_paused()
    first.__enter__()

    def ends_just_after_the_look():
        first.__exit__(None, None, None)
        return False

    monkeypatch.setattr(collector, "gc", Mock(wraps=gc, isenabled=ends_just_after_the_look))
    try:
        with collector.collector_paused():
            pass
        assert gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_pause_collects():
    with collector.collector_paused():
        if not (child := os.fork()):
            os._exit(not gc.isenabled())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("enabled", [True, False])
def test_a_download_is_no_part_of_a_pause(enabled, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(gc.isenabled()))
    (gc.enable if enabled else gc.disable)()
    try:
        with collector.collector_paused():
            assert ModelSource("some/model").fetch(["*"]).name == str(enabled)
            assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("frozen", [0, 5])
def test_only_a_first_import_moves_objects_and_never_frozen_ones(frozen, monkeypatch):
    monkeypatch.setattr(collector, "gc", fake := Mock(get_freeze_count=lambda: frozen))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert collector.import_uncollected("colorsys") is collector.import_uncollected("colorsys")
    assert fake.freeze.call_count == fake.unfreeze.call_count == (not frozen)
