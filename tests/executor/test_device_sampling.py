"""Sampling with static shapes gives the reference's tokens, and sends the host little else."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from core import LLM, SamplingParams
from core.executor.hosted_model import dummy_plan
from core.plugin import (
    NO_TOKEN,
    Buckets,
    Capabilities,
    Parts,
    PhiloxGenerator,
    Rank,
    Shape,
    sample,
)
from core.plugin.sampler import filter_logits
from core.reference import SamplingWorker, TorchAttention
from core.reference.sampling import selection, stages
from core.reference.sampling.sampler import Sampler
from core.testing import Chunk, Harness, table
from core.testing.conformance.draws import Draw, with_draws
from core.testing.simulated import SimulatedDevice
from tests.engine import overlapping
from tests.executor.drawing import any_draw, assert_same, awkward_logits, check_draws

QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
QWEN_VOCABULARY = 151_936


def new_worker(device=None, buckets=None):
    """On a simulated device, whose graphs overwrite their outputs, or else on the host."""
    parts = Parts(
        rank=Rank(), attention=TorchAttention(), generator=PhiloxGenerator(), communicator=None
    )
    offered = Capabilities(buckets=buckets or Buckets(), max_scored_rows=1)
    if device is None:
        return SamplingWorker(parts, offered)
    offered = replace(offered, device=device.name)
    return SamplingWorker(parts, offered, scope=device.scope, capture=device.capture)


def drawn(logits, draws, ran=None):
    """The sampler's result and the reference's. `ran` gets each stage's name and outputs."""
    rows, vocabulary = logits.shape
    plan = with_draws(dummy_plan(8), draws, vocabulary)
    shapes = (Shape(1, 1, 1, rows + 1), Shape(1, 2, 1, rows + 2))
    sampler = Sampler(PhiloxGenerator(), "cpu", vocabulary, shapes, lambda stage, _: stage)
    if ran is not None:
        run = sampler._run

        def recorded(stage, *inputs, **sizes):
            ran.append((stage.__name__, run(stage, *inputs, **sizes)))
            return ran[-1][1]

        sampler._run = recorded
    with np.errstate(invalid="ignore"):
        expected = sample(logits, plan, PhiloxGenerator())
    return sampler.draw(torch.from_numpy(logits), plan, torch.clone)(), expected


@pytest.mark.parametrize("vocabulary", [5, 256, 1000, 16_500])
def test_any_mixture_of_draws_gives_what_the_reference_does(vocabulary):
    rng = np.random.default_rng(vocabulary)
    logits = awkward_logits(rng, vocabulary)
    for most_logprobs in 3, 20, 47, 201:
        draws = [any_draw(rng, vocabulary, most_logprobs) for _ in logits]
        found, expected = drawn(logits, draws)
        assert_same(found, expected, draws)
        assert (found.tokens[8:10] == NO_TOKEN).all()


@pytest.mark.parametrize("width", [64, 256, 257, 5000, 16_385, 70_001])
def test_the_largest_values_are_those_of_a_stable_sort(width):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(5, width)).astype(np.float32)
    x[0], x[1], x[2], x[3, 3:] = x[0].round(), np.sort(x[1]), 0, -np.inf
    values, indices = selection.largest(torch.from_numpy(x), 64)
    expected = np.sort(np.argsort(-x, kind="stable")[:, :64])
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


def test_bisection_tells_neighbouring_floats_apart():
    rng = np.random.default_rng(0)
    edges = np.float32(2) ** np.arange(-59, 1, dtype=np.float32)
    kth = np.concatenate([2 ** rng.uniform(-59, 0, 4000), edges, np.nextafter(edges, 0)])
    kth = kth.astype(np.float32)[:, None]
    weights = np.hstack([np.nextafter(kth, np.float32(0)), kth, np.ones_like(kth)])
    weights, ones = torch.from_numpy(weights), torch.ones(len(kth), 1)
    low, high = ones * stages.LEAST_WEIGHT, ones * 2
    for _ in range(stages.BISECTIONS):
        low, high = stages.bisect(weights, low, high, ones * 2, ones)
    np.testing.assert_array_equal(low, kth)


@pytest.mark.parametrize("fields", [{"top_k": 3, "top_p": 0.1}, {"top_k": 70}, {"top_p": 0.5}])
def test_ties_beyond_the_shortlist_are_kept_and_weighed(fields):
    logits, ran = np.zeros((1, 1000), np.float32), []
    logits[0, :2], logits[0, 500:] = 2, -1
    draws = [Draw(temperature=1, **fields)]
    drawn(logits, draws, ran)
    weights, floor = dict(ran)["weigh"][0], ran[-2][1][0]
    expected = filter_logits(logits[0], with_draws(dummy_plan(8), draws, 1000).draws[0]) > 0
    assert expected.sum() == 500
    np.testing.assert_array_equal((weights >= floor)[0, :1000], expected)


@pytest.mark.parametrize(
    ("fields", "between"),
    [
        ({}, "greedy"),
        ({"top_k": 5, "top_p": 0.5, "prompt": [1]}, "greedy"),
        ({"temperature": 1, "min_p": 0.1}, "greedy weigh pick"),
        ({"prompt": [1], **QWEN}, "tally edit greedy weigh shortlist pick"),
        ({"token": 3, "logprobs": 0, "allowed": [1], "temperature": 1}, "greedy score"),
    ],
)
def test_a_step_runs_only_the_stages_that_it_needs(fields, between):
    ran = []
    drawn(np.zeros((1, 99), np.float32), [Draw(**fields)], ran)
    assert [name for name, _ in ran] == ["widen", *between.split()]


def test_captured_stages_are_right_and_nothing_is_compiled_after_warm_up():
    device = SimulatedDevice(banned_ops=["sort", "topk", "cumsum"], banned_dtypes=[torch.float64])
    check_draws(new_worker(device, Buckets(prefill_tokens=(16,), decode_sequences=(1, 4, 8, 16))))


@pytest.mark.slow
def test_a_step_of_qwens_defaults_copies_only_tokens_and_the_logprobs_asked_for():
    rng, device, count = np.random.default_rng(0), SimulatedDevice(), 128
    logits = rng.normal(0, 3, (2, QWEN_VOCABULARY)).astype(np.float32)
    worker = new_worker(device, Buckets(prefill_tokens=(128,), decode_sequences=(count,)))
    copied, dispatch = [], device._machine.dispatch

    def counting(op, args, kwargs):
        result = dispatch(op, args, kwargs)
        if op is torch.ops.aten._to_copy.default and type(result) is torch.Tensor:
            copied.append(result.numel() * result.element_size())
        return result

    options = {"max_num_seqs": count, "enforce_eager": True, "logits_only": True}  # No warm-up.
    with Harness(worker, table(logits), context=16, blocks=count, **options) as harness:
        device._machine.dispatch = counting
        plan = harness.plan([Chunk([row % 2], [row + 1]) for row in range(count)])
        prompts = rng.integers(QWEN_VOCABULARY, size=(count, 1000))
        prompts[:, :10] = np.argsort(-logits)[np.arange(count) % 2, :20:2]
        for logprobs, numbers in (-1, 1), (20, 1 + 4 + 2 * 20):
            draws = [
                Draw(seed=seed, prompt=prompt, logprobs=logprobs, **QWEN)
                for seed, prompt in enumerate(prompts.tolist())
            ]
            plan = with_draws(plan, draws, QWEN_VOCABULARY)
            copied.clear()
            found = harness.run(plan)
            assert sum(copied) == 4 * numbers * count
            assert_same(found, sample(logits[plan.batch.tokens], plan, PhiloxGenerator()), draws)


def test_only_steps_that_are_split_give_up_the_overlap(tmp_path, monkeypatch):
    """The long requests soon read more blocks than a bucket holds, until two of them end."""
    folder = overlapping.spelling_model("llama", tmp_path, num_hidden_layers=1)
    common = {"ignore_eos": True, "temperature": 1, "seed": 1}
    params = [
        SamplingParams(max_tokens=24, presence_penalty=1.5, logprobs=2, **common),
        SamplingParams(max_tokens=24, structured_outputs={"regex": "([a-f][0-9])+"}, **common),
        SamplingParams(max_tokens=12, bad_words=["ab"], **common),
        SamplingParams(max_tokens=12, structured_outputs=overlapping.DISTINCT, seed=2),
    ]
    prompts = [list(range(5, 10 + i)) for i in range(4)]
    options = {"device": "cpu", "dtype": "float32", "max_model_len": 32, "block_size": 8}

    def tokens(llm):
        return [output.outputs[0].token_ids for output in llm.generate(prompts, params)]

    with contextlib.closing(LLM(folder, **options)) as llm:
        expected = tokens(llm)
    sizes = {"prefill_tokens": (16,), "decode_sequences": (4,), "decode_context": (64,)}
    worker = new_worker(buckets=Buckets(summed_context=True, **sizes))
    monkeypatch.setattr("core_plugin_cpu.worker.CpuWorker", lambda parts: worker)
    with contextlib.closing(LLM(folder, max_num_seqs=4, **options)) as llm:
        runner, steps = llm._engine.runner, []
        splits = runner.splits

        def watched(plan):
            steps.append("S" if splits(plan) else "o" if plan.batch.tokens.min() < 0 else ".")
            return steps[-1] == "S"

        monkeypatch.setattr(runner, "splits", watched)
        assert tokens(llm) == expected
    assert "oS" in (order := "".join(steps)) and "S.ooo" in order and "So" not in order, order
