import pytest

from core import LLM
from core.executor.discovery import create_worker
from core.plugin import Backend, Rank
from core.weights import progress


@pytest.mark.parametrize("worker", ["native", "torch"])
def test_slow_loading_shows_a_bar_that_fills(worker, tiny_folder, monkeypatch, capsys):
    if worker == "torch":
        made = create_worker(Backend(name="plain", api=1), Rank())
        monkeypatch.setattr("core.engine.launch.open_worker", lambda *_: ("plain", made))
    monkeypatch.setattr(progress, "DELAY", 0)
    LLM(tiny_folder, device="cpu")
    out, err = capsys.readouterr()
    assert not out and "Loading: 100%" in err


def test_quick_loading_shows_none(tiny_folder, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 3600)
    LLM(tiny_folder, device="cpu")
    assert "Loading" not in capsys.readouterr().err
