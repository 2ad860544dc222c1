"""However a model is split over local processes, it gives the tokens of a single worker."""

import contextlib

import pytest

from core import LLM, SamplingParams
from tests.engine import overlapping
from tests.parallel import plugins
from tests.parallel.cases import SPLITS, TEXTS, assert_same_answers, split, tokens

pytestmark = pytest.mark.usefixtures("installed")
QUICK = ("llama-8-2", 2, 2)


@pytest.mark.parametrize(
    ("name", "tensor", "stages"),
    [each if each == QUICK else pytest.param(*each, marks=pytest.mark.slow) for each in SPLITS],
)
def test_on_the_cpu(model, name, tensor, stages):
    folder, alone = model(name)
    assert_same_answers(split(folder, tensor, stages, "cpu"), alone)


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "stages"), [(3, 1), (1, 2)])
def test_smollm(smol_folder, smol, tensor, stages):
    assert_same_answers(split(smol_folder, tensor, stages, "cpu"), smol, TEXTS)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("device", "name", "tensor", "stages"),
    [
        ("dynamic", "opt", 2, 1),
        ("dynamic", "llama-8-2", 4, 1),
        ("dynamic", "opt", 1, 2),
        ("static", "llama-14-2", 2, 2),
    ],
)
def test_on_a_simulated_device(model, device, name, tensor, stages):
    folder, alone = model(name)
    options = {"max_model_len": 128, "max_num_seqs": 2} if device == "static" else {}
    assert_same_answers(split(folder, tensor, stages, device, **options), alone)


@pytest.mark.slow
def test_each_rank_may_be_shown_only_its_own_device(tiny_folder, tiny):
    assert_same_answers(split(tiny_folder, device="twin"), tiny)


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)])
def test_steps_overlap_on_ranks_but_not_in_a_pipeline(model, tensor, stages):
    folder, alone = model("llama-8-2")
    llm = split(folder, tensor, stages, "ahead")
    assert llm._engine.runner.capabilities.overlaps == (stages == 1)
    assert not llm._engine.runner.redraws
    assert_same_answers(llm, alone)


@pytest.mark.slow
@pytest.mark.simulated
def test_ranks_redraw_and_overlap_the_steps_of_a_draft_model(tmp_path):
    folder = overlapping.spelling_model("llama", tmp_path)
    rules = [{"structured_outputs": overlapping.DISTINCT}, {"bad_words": ["ab"]}, {}]
    params = [
        SamplingParams(seed=1, max_tokens=count, ignore_eos=True, **each)
        for each, count in zip(rules, (20, 9, 12), strict=True)
    ]
    prompts = [[5, 6], [7], [8, 9, 10]]
    with contextlib.closing(
        split(folder, device="redrawing", speculative_config={"model": folder})
    ) as llm:
        found, engine = tokens(llm, prompts, params), llm._engine
        assert engine.runner.redraws and engine.runner.draft_overlaps
        assert engine.speculator.accepted == engine.speculator.drafted > 0
    assert found == tokens(LLM(folder, device="cpu"), prompts, params)


def test_stages_work_on_different_batches_at_once(tiny_folder, tiny):
    plugins.direct(overlap=True)
    llm = split(tiny_folder, 1, 2, distributed_timeout_seconds=30)
    prompts = [[plugins.TRIGGER] * 100]
    assert tokens(llm, prompts) == tokens(tiny, prompts)
    assert (plugins.scene() / "second begun").exists()
    llm.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 5}, r"tensor_parallel_size.*1, 2"),
        ({"pipeline_parallel_size": 3}, r"pipeline_parallel_size.*2"),
        ({"tensor_parallel_size": 10**6}, "at most 256"),
        (
            {"device": "twin", "tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            "4 twin devices, but this host has 2",
        ),
    ],
)
def test_an_impossible_split_starts_no_rank(tiny_folder, monkeypatch, options, message):
    monkeypatch.delattr("subprocess.Popen")
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, **{"device": "cpu", **options})
