"""Start-up leaves the garbage collector as it found it."""

import gc
import sys
from unittest.mock import Mock

import pytest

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


@pytest.mark.parametrize("frozen", [0, 5])
def test_only_a_first_import_moves_objects_and_never_frozen_ones(frozen, monkeypatch):
    monkeypatch.setattr(collector, "gc", fake := Mock(get_freeze_count=lambda: frozen))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert collector.import_uncollected("colorsys") is collector.import_uncollected("colorsys")
    assert fake.freeze.call_count == fake.unfreeze.call_count == (not frozen)
