"""A server's steps are sized by their predicted time. Every clock here is made up."""

import contextlib
import random
from unittest.mock import Mock

import pytest

from core import LLM, SamplingParams
from core.config import NO_SPECULATION, EngineConfig
from core.engine import launch
from core.engine.pace import FEWEST, Pace
from core.entrypoints import llm as offline
from core.testing.models import tiny_model
from tests.engine import overlapping


def paced(steps):
    """A `Pace` that has timed these (tokens, sampled rows, seconds)."""
    pace = Pace(Mock(side_effect=[moment for *_, seconds in steps for moment in (0, seconds)]))
    for tokens, sampled, _ in steps:
        with pace.timing(tokens, sampled):
            pass
    return pace


@pytest.mark.parametrize(
    ("reading", "budget"), [(1, FEWEST), (10, 64), (20, 128), (160, 960), (1000, 960)]
)
def test_the_longer_the_weights_take_to_read_the_more_tokens_a_step_gets(reading, budget):
    """Times are in units of one token's arithmetic."""
    assert paced([(n, 1, max(reading, n)) for n in (160, 1, 20)]).budget == budget


def test_slow_steps_do_not_move_the_budget():
    rng, calm = random.Random(0), [(1, 1, 16), (160, 1, 160)]
    slow = [(n, 1, max(16, n) * rng.uniform(1, 50)) for n in rng.choices(range(1, 999), k=50)]
    assert paced(slow[:25] + calm + slow[25:]).budget == paced(calm).budget == 96


def test_a_step_without_a_sample_or_a_time_or_an_end_does_not_count():
    assert paced([(5, 0, 1), (5, 1, 0)]).budget is None
    pace = Pace(Mock(side_effect=[0, 1]))
    with pytest.raises(KeyError), pace.timing(1, 1):
        raise KeyError
    assert pace.budget is None


def test_only_a_server_with_default_steps_and_a_dense_model_is_paced(
    tiny_folder, tmp_path, monkeypatch
):
    def is_paced(folder, interactive=True, **options):
        config = EngineConfig(model=folder, device="cpu", **options)
        with contextlib.closing(launch.launch(config, interactive=interactive)[2]) as engine:
            return engine.pace is not None

    tiny_model("mixtral", tmp_path)
    assert is_paced(tiny_folder)
    assert not is_paced(tiny_folder, interactive=False)
    assert not is_paced(tiny_folder, max_num_batched_tokens=512)
    assert not is_paced(tmp_path)
    overlapping.install(monkeypatch)
    assert not is_paced(tiny_folder)


def test_paced_steps_are_shorter_and_give_the_same_bits(tiny_folder, tiny, monkeypatch):
    sizes = []
    monkeypatch.setattr(launch, "Pace", lambda: Pace(lambda: sum(max(8, n) for n in sizes)))
    monkeypatch.setattr(offline, "launch", lambda config: launch.launch(config, interactive=True))
    llm = LLM(tiny_folder, device="cpu", speculative_config=NO_SPECULATION)
    run = llm._engine.runner.run
    llm._engine.runner.run = lambda plan: sizes.append(len(plan.batch.tokens)) or run(plan)
    prompts = [random.Random(seed).choices(range(50), k=100) for seed in range(2)]
    params = SamplingParams(seed=0, max_tokens=9, ignore_eos=True, logprobs=1)

    first = llm.stream(prompts[0], params)
    next(first), next(first)
    (second,) = llm.generate(prompts[1], params)
    assert sizes[:5] == [100, 1, 48, 48, 7]
    assert second.outputs == tiny.generate(prompts[1], params)[0].outputs
