import functools
import io

import pytest
from tqdm import tqdm

from core.entrypoints import progress
from tests.api.cases import greedy

PROMPTS = [[5] * 10, [6] * 20]
PARAMS = greedy(temperature=1, n=2, max_tokens=30, ignore_eos=True)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "INTERVAL", 0)


def test_short_work_shows_no_bar(tiny, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 3600)
    tiny.generate(PROMPTS, PARAMS)
    assert capsys.readouterr() == ("", "")


def test_long_work_shows_a_bar_on_stderr_unless_told_not_to(tiny, capsys, at_once):
    tiny.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    tiny.generate(PROMPTS, PARAMS)
    out, err = capsys.readouterr()
    assert not out and "180/180" in err and "2/2 prompts" in err


def test_the_bar_of_interrupted_work_is_not_filled(tiny, at_once, monkeypatch):
    run, steps, screen = tiny._engine.runner.run, iter(range(5)), io.StringIO()

    def interrupted(plan):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return run(plan)

    monkeypatch.setattr(tiny._engine.runner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.generate(PROMPTS, PARAMS, use_tqdm=functools.partial(tqdm, file=screen))
    assert "0/2 prompts" in screen.getvalue() and "100%" not in screen.getvalue()
