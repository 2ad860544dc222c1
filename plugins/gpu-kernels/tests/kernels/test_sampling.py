"""The device's sampler gives the tokens and scores of the reference, for the same logits."""

import numpy as np
import pytest
import torch

from core.plugin import BIAS, DRAW, DRAW_CHUNK, NO_TOKEN, PhiloxGenerator, StepPlan, noise_count
from core.reference import sample as reference
from core_gpu_kernels.kernels import cuts, sampling
from core_gpu_kernels.kernels.noise import gumbel
from core_gpu_kernels.kernels.sampling import resolve, sample, score, unpack

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def plan_of(rows, history=(), biases=None, masks=None, **fields):
    draws = np.zeros(rows, DRAW)
    plain = {"token": NO_TOKEN, "logprobs": -1, "mask": -1, "top_p": 1, "repetition_penalty": 1}
    for name, value in (plain | {"seed": np.arange(rows)} | fields).items():
        draws[name] = value
    masks = np.zeros((0, 0), np.uint32) if masks is None else masks
    return StepPlan(
        None, None, draws, np.array(history, np.int32), np.array(biases or [], BIAS), masks
    )


def random_plan(rng, rows, vocabulary):
    def sometimes(values, otherwise):
        return np.where(rng.random(rows) < 0.5, values, otherwise)

    row, biased = np.arange(rows), min(vocabulary, 5)
    tokens = np.concatenate([rng.choice(vocabulary, biased, replace=False) for _ in row])
    return plan_of(
        rows,
        history=rng.integers(min(vocabulary, 40), size=30 * rows),
        biases=list(zip(tokens, rng.choice([3, -1, -np.inf], len(tokens)), strict=True)),
        masks=rng.integers(2**32, size=(3, -(-vocabulary // 32)), dtype=np.uint32),
        seed=rng.integers(2**64, size=rows, dtype=np.uint64),
        position=rng.integers(2**31, size=rows),
        token=np.where(rng.random(rows) < 0.1, rng.integers(vocabulary, size=rows), NO_TOKEN),
        logprobs=sometimes(rng.integers(min(vocabulary, 5) + 1, size=rows), -1),
        temperature=rng.choice([0, 0.01, 0.6, 1, 1, 2, 50], rows),
        top_k=sometimes(rng.integers(min(vocabulary, 100), size=rows), 0),
        top_p=sometimes(rng.uniform(0.05, 1, rows), 1),
        min_p=sometimes(rng.uniform(0, 0.3, rows), 0),
        repetition_penalty=sometimes(1.3, 1),
        frequency_penalty=sometimes(0.7, 0),
        presence_penalty=sometimes(-0.9, 0),
        history_start=30 * row,
        output_start=30 * row + 10,
        history_stop=30 * row + sometimes(30, 10),
        bias_start=biased * row,
        bias_stop=biased * row + sometimes(biased, 0),
        mask=sometimes(row % 3, -1),
    )


def words(array):
    shape = (len(array), array.itemsize // 4) if array.dtype.names else array.shape
    return torch.from_numpy(array.view(np.int32).reshape(shape))


def compare(tuning, logits, plan, generator=None):
    """Two rows of padding go along."""
    draws, noise = np.concatenate([plan.draws, np.zeros(2, DRAW)]), None
    if generator:
        noise = generator.noise(draws["seed"], draws["position"], noise_count(logits.shape[1]))
        noise = torch.from_numpy(noise)
    padded = torch.nn.functional.pad(logits, (0, 3, 0, 2), value=9e3)[:, :-3]
    draws, *edits = map(words, (draws, plan.history, plan.biases, plan.masks))
    tokens, count = sample(tuning, padded, draws, *edits, noise), int(plan.draws["logprobs"].max())
    out = tokens[None] if count < 0 else score(tuning, padded, draws, tokens, count)
    assert tokens[-2:].tolist() == [0, 0]
    torch.testing.assert_close(padded[:-2], logits, rtol=0, atol=0, equal_nan=True)

    actual = unpack(out.numpy()[:, :-2])
    expected = reference(logits.float().numpy(), plan, generator or PhiloxGenerator())
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    assert (actual.scores is None) == (expected.scores is None)
    for row, count in enumerate(plan.draws["logprobs"]):
        if count >= 0 and expected.tokens[row] != NO_TOKEN:
            for name, wanted in (
                ("logprobs", 0),
                ("ranks", 0),
                ("top_tokens", 1),
                ("top_logprobs", 1),
            ):
                index = (row, slice(count)) if wanted else row
                found, wanted = (getattr(x.scores, name)[index] for x in (actual, expected))
                np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-5, err_msg=name)
    return actual.tokens


@pytest.mark.parametrize(
    ("tuning", "rows", "vocabulary"),
    [
        ("interpreter", 30, 1),
        ("interpreter", 254, 19),
        ("interpreter", 254, 256),
        ("interpreter", 254, 777),
        ("interpreter", 6, 128_256),
        ("hopper", 6, 2500),
    ],
    indirect=["tuning"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_mix_of_draws(tuning, rows, vocabulary, dtype, random):
    logits = (random(rows, vocabulary) * 2).to(dtype)  # In bfloat16, many tie.
    compare(tuning, logits, random_plan(np.random.default_rng(vocabulary), rows, vocabulary))


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 0.8}, {"temperature": 1, "top_k": 3}, {"temperature": 1, "top_p": 0.3}],
    ids=str,
)
def test_draws_that_are_all_of_a_kind(tuning, fields, random):
    compare(tuning, random(30, 600), plan_of(30, **fields))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"top_k": 2}, {0, 1, 2}),
        ({"top_k": 299}, {0, 1, 2, 3}),
        ({"top_p": 1e-9}, {0}),
        ({"top_p": 0.4}, {0, 1, 2}),
        ({"top_k": 3, "top_p": 0.4}, {0}),
        ({"min_p": 1}, {0}),
        ({"temperature": 1e-40}, {0}),
    ],
    ids=str,
)
def test_top_k_top_p_and_min_p_keep_ties(tuning, fields, kept):
    logits = torch.full((126, 300), -torch.inf)
    logits[:, :4] = torch.tensor([1, 0.5, 0.5, 0.4])
    assert set(compare(tuning, logits, plan_of(126, **{"temperature": 1} | fields))) == kept


def test_top_k_separates_weights_that_differ_in_their_last_bits(tuning):
    logits = -torch.arange(300.0).expand(126, -1) * 2**-20
    assert set(compare(tuning, logits, plan_of(126, temperature=1, top_k=3))) == {0, 1, 2}


class Favouring:
    """Noise under which a draw takes the token that is its seed, if that is kept."""

    def noise(self, seeds, positions, count):
        noise, row = np.zeros((len(seeds), count), np.float32), np.arange(len(seeds))
        chunk, place = np.divmod(seeds.astype(int), DRAW_CHUNK)
        noise[row, chunk] = noise[row, count - DRAW_CHUNK + place] = 60
        return noise


CUTS = [
    {"top_p": 0.95},
    {"top_p": 0.02},
    {"top_k": 20},
    {"top_k": 5000},
    {"top_k": 3000, "top_p": 0.8},
    {"top_p": 0.9, "min_p": 0.01},
]


@pytest.mark.parametrize(
    ("tuning", "vocabulary", "spread", "filters"),
    [
        *(("interpreter", 40_000, spread, CUTS) for spread in (0.01, 1, 4)),
        ("hopper", 6000, 1, CUTS[::4]),
    ],
    indirect=["tuning"],
)
def test_a_cut_is_exact_to_the_token(tuning, vocabulary, spread, filters, random):
    logits = random(vocabulary) * spread
    falling, order = np.sort(logits.double().numpy())[::-1], logits.argsort(descending=True)
    plan = plan_of(2 * len(filters), temperature=1)
    for pair, fields in zip(plan.draws.reshape(-1, 2), filters, strict=True):
        weights = np.exp(falling - falling[0])[: fields.get("top_k")]
        mass = weights[weights >= fields.get("min_p", 0)].cumsum()
        last = np.searchsorted(mass, mass[-1] * fields.get("top_p", 1))
        for name, value in (fields | {"seed": order[last : last + 2].numpy()}).items():
            pair[name] = value
    tokens = compare(tuning, logits.expand(len(plan.draws), -1), plan, Favouring())
    assert list(tokens == plan.draws["seed"]) == [True, False] * len(filters)


def test_few_weights_are_left_for_a_rows_own_program(tuning, random, monkeypatch):
    def close_in(launch, searches, *rest):
        cuts.close_in(launch, searches, *rest)
        gathered.extend(searches[:-2, cuts.GATHERED.value].tolist())

    gathered = []
    monkeypatch.setattr(sampling, "close_in", close_in)
    fields = {"top_p": [0.95, 0.5, 0.9, 0.9, 0.8, 1], "top_k": [0, 0, 0, 0, 20, 50_000]}
    plan = plan_of(6, temperature=[1, 1, 1000, 0.3, 0.7, 1], **fields)
    compare(tuning, random(6, 151_936), plan)
    assert 0 < min(gathered) <= max(gathered) < 151_936 / 50


def test_history_may_name_the_last_steps_draws_and_be_followed_by_anything(tuning):
    spans = {"history_start": [0, 2], "output_start": [1, 2], "history_stop": [2, 5]}
    draws = plan_of(2, repetition_penalty=9, frequency_penalty=[0, 1], **spans).draws
    history = torch.tensor([-2, 1, -1, -3, 1, 2**30, -(2**30)], dtype=torch.int32)
    previous = torch.tensor([2, NO_TOKEN, 0], dtype=torch.int32)
    logits, unused = torch.tensor([[5.0, 4, 3, 2]] * 2), history[5:].expand(3, 2)
    tokens = sample(tuning, logits, words(draws), history, unused, unused, previous=previous)
    assert tokens.tolist() == [2, 3]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("token", [NO_TOKEN, 5])
def test_logits_that_are_not_numbers(tuning, temperature, token, random):
    logits = random(6, 300)
    logits[0], logits[1], logits[2, 7], logits[3, ::2] = torch.nan, -torch.inf, torch.inf, torch.nan
    logits[4], logits[4, :9], logits[5, 2:] = 0.0, -0.0, -torch.inf
    plan = plan_of(6, temperature=temperature, token=token, logprobs=4)
    for top_k, top_p in (0, 1), (3, 0.9), (0, 0.9):
        plan.draws["top_k"], plan.draws["top_p"] = top_k, top_p
        assert list(compare(tuning, logits, plan)[:3]) == [NO_TOKEN] * 3


def test_top_logprobs_can_cover_the_whole_vocabulary(tuning, random):
    compare(tuning, random(1, 260).round(), plan_of(1, logprobs=260))


def test_a_long_history(tuning):
    history = [*[0] * 1500, *[1] * 1100, *[2] * 1099]
    plan = plan_of(1, history, output_start=1500, history_stop=len(history), frequency_penalty=1)
    assert compare(tuning, torch.tensor([[-1099.5, 0, 0]]), plan) == [2]


def test_noise_may_come_from_any_generator(tuning, random):
    class Reversed(PhiloxGenerator):
        def noise(self, *args):
            return super().noise(*args)[:, ::-1].copy()

    compare(tuning, random(30, 600), plan_of(30, temperature=1), generator=Reversed())


@pytest.mark.parametrize(
    ("tuning", "rows"), [("interpreter", 256), ("hopper", 2)], indirect=["tuning"]
)
def test_the_noise_is_numpys_philox(tuning, rows):
    draws = random_plan(np.random.default_rng(0), rows, 8).draws
    draws["seed"][0], draws["position"][0] = 2**64 - 1, 2**31 - 1
    expected = PhiloxGenerator().noise(draws["seed"], draws["position"], 757)
    np.testing.assert_allclose(gumbel(tuning, words(draws), 757), expected, rtol=0, atol=2e-6)


def test_references_to_the_last_steps_draws_are_resolved():
    tokens = torch.tensor([5, -1, 0, -3, -2] * 300, dtype=torch.int32)
    resolve(tokens[:-1], torch.tensor([7, 8, NO_TOKEN], dtype=torch.int32))
    assert tokens.tolist() == [5, 7, 0, 0, 8] * 299 + [5, 7, 0, 0, -2]
