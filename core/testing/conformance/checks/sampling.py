"""Sampling, checked against known answers and against `core.plugin.sample`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from core.plugin import NO_TOKEN
from core.testing.conformance.check import CheckGroup, Failure, expect
from core.testing.conformance.device import Device
from core.testing.conformance.draws import Draw, Sampler, random_draw
from core.testing.conformance.graphs import Graphs
from core.testing.conformance.maths import Array

group = CheckGroup("sampling")

VOCABULARY = 777
A, B, C, D, E = 31, 256, 300, 511, 776
"""Tokens at the edges of mask words, of a draw's chunks and of the vocabulary."""

# The weights are 1, 0.61, 0.61, 0.37 and 0.22; their running shares 0.36, 0.57, 0.79, 0.92 and 1.
LADDER = {C: 1.0, A: 0.5, E: 0.5, B: 0.0, D: -0.5}
FILTERS: dict[str, list[tuple[dict[str, Any], set[int]]]] = {
    "top_k": [
        ({"top_k": 1}, {C}),
        ({"top_k": 4}, {C, A, E, B}),
        ({"top_k": 2}, {C, A, E}),
        ({"top_k": 3, "allowed": [B, D]}, {B, D}),
    ],
    "top_p": [
        ({"top_p": 1e-6}, {C}),
        ({"top_p": 0.85}, {C, A, E, B}),
        ({"top_p": 0.45}, {C, A, E}),
    ],
    "min_p": [({"min_p": 0.3}, {C, A, E, B}), ({"min_p": 1, "allowed": [A, B, E]}, {A, E})],
    "order": [
        ({"top_k": 3, "top_p": 0.42}, {C}),
        ({"min_p": 0.5, "top_p": 0.42}, {C}),
        ({"temperature": 0.5, "min_p": 0.3}, {C, A, E}),
        ({"temperature": 0.5, "top_p": 0.45}, {C}),
    ],
}


def _logits(*rows: dict[int, float], rest: float = -64) -> Array:
    logits = np.full((len(rows), VOCABULARY), float(rest))
    for row, values in zip(logits, rows, strict=True):
        row[list(values)] = list(values.values())
    return logits


def _seeded(count: int, **fields: Any) -> list[Draw]:
    return [Draw(**{"seed": seed, "temperature": 1, **fields}) for seed in range(count)]


@group.check()
def greedy(device: Device) -> None:
    logits = _logits({E: 1}, {0: -2}, {A: 3, B: 3, E: 3}, {B: 3, B + 1: 3, D: 3}, {})
    with Sampler(device, logits) as sampler:
        sampler.expect_tokens({
            "The last token can win": (Draw(row=0), E),
            "A negative logit can win": (Draw(row=1), 0),
            "A greedy tie goes to the lowest id": (Draw(row=2), A),
            "A greedy tie of neighbours goes to the lowest id": (Draw(row=3), B),
            "A greedy tie of all tokens goes to the lowest id": (Draw(row=4), 0),
            "Filters do not affect greedy draws": (Draw(top_k=5, top_p=0.1, min_p=0.9, seed=3), E),
        })  # fmt: skip


@group.check(kind=FILTERS)
def filters(device: Device, kind: str) -> None:
    with Sampler(device, _logits(LADDER)) as sampler:
        for fields, kept in FILTERS[kind]:
            drawn = set(sampler.tokens(_seeded(128, **fields)))
            expect(
                drawn == kept,
                f"With {fields} on the logits {LADDER}, draws gave {sorted(drawn)} instead of "
                f"{sorted(kept)}. The order is temperature, min_p, top_k, top_p, and tokens that "
                "tie at a threshold are all kept",
            )


@group.check()
def huge_top_k(device: Device) -> None:
    logits = np.random.default_rng(0).permutation(np.repeat([0.25, 0, -0.25], [400, 200, 177]))
    with Sampler(device, logits) as sampler:
        for top_k, lowest in (600, 0), (VOCABULARY - 1, -0.25):
            found = logits[sampler.tokens(_seeded(128, top_k=top_k))].min()
            expect(
                found == lowest,
                f"top_k={top_k} keeps logits down to {lowest}, but the lowest drawn is {found}",
            )


@group.check()
def penalties(device: Device) -> None:
    repetition, frequency = Draw(repetition_penalty=2), Draw(frequency_penalty=0.375)
    presence = Draw(presence_penalty=0.75)
    with Sampler(device, _logits({A: 4, B: 3, C: 1.5}, {A: -2, B: -3})) as sampler:
        sampler.expect_tokens({
            "repetition_penalty covers the prompt": (replace(repetition, prompt=[A]), B),
            "repetition_penalty covers the output": (replace(repetition, output=[A]), B),
            "repetition_penalty applies once": (replace(repetition, output=[A, A, A, B]), A),
            "repetition_penalty multiplies a negative logit":
                (replace(repetition, row=1, output=[A]), B),
            "frequency_penalty grows with the count": (replace(frequency, output=[A] * 3), B),
            "frequency_penalty ignores the prompt":
                (replace(frequency, prompt=[A] * 9, output=[A] * 2), A),
            "presence_penalty applies once": (replace(presence, output=[A] * 3), A),
            "presence_penalty covers the output": (Draw(presence_penalty=2, output=[A]), B),
            "presence_penalty ignores the prompt": (Draw(presence_penalty=2, prompt=[A]), A),
            "A negative presence_penalty is a bonus": (Draw(presence_penalty=-2, output=[B]), B),
            "A negative frequency_penalty is a bonus": (Draw(frequency_penalty=-2, output=[B]), B),
            "repetition_penalty below 1 is a bonus": (Draw(repetition_penalty=0.5, prompt=[B]), B),
            "repetition_penalty comes before presence_penalty":
                (replace(presence, repetition_penalty=2, output=[A, B]), C),
        })  # fmt: skip


@group.check()
def biases_and_masks(device: Device) -> None:
    with Sampler(device, _logits({A: 4, B: 3, C: 1})) as sampler:
        sampler.expect_tokens({
            "A bias is added to the logit": (Draw(biases={C: 2.5, B: 1.5}), B),
            "A bias of -inf bans a token": (Draw(biases={A: -np.inf, B: -np.inf}), C),
            "Biases come before penalties":
                (Draw(biases={C: 6}, repetition_penalty=2, prompt=[C]), A),
            "A mask allows only its tokens": (Draw(allowed=[A - 1, A + 1, C]), C),
            "Biases and masks do not leak into other rows": (Draw(), A),
            "A mask reaches the last token": (Draw(allowed=[E], temperature=1), E),
            "A mask reaches the top bit of a word": (Draw(allowed=[D]), D),
            "A bias cannot override a mask": (Draw(allowed=[B, C], biases={A: 100}), B),
        })  # fmt: skip


@group.check()
def no_token(device: Device) -> None:
    logits = _logits({A: 1}, {0: np.nan, A: np.nan, B: 1, E: np.nan}, {}, {}, {B: np.inf})
    logits[2], logits[3] = np.nan, -np.inf
    with Sampler(device, logits) as sampler:
        for temperature in 0, 1:
            draw = Draw(temperature=temperature)
            sampler.expect_tokens({
                "A row of NaN gives NO_TOKEN": (replace(draw, row=2), NO_TOKEN),
                "A row of -inf gives NO_TOKEN": (replace(draw, row=3), NO_TOKEN),
                "A logit of +inf gives NO_TOKEN": (replace(draw, row=4), NO_TOKEN),
                "Banning all that a mask allows gives NO_TOKEN":
                    (replace(draw, allowed=[B], biases={B: -np.inf}), NO_TOKEN),
                "NaN counts as -inf": (replace(draw, row=1), B),
                "A NO_TOKEN row does not affect other rows": (draw, A),
            })  # fmt: skip


@group.check()
def scores(device: Device) -> None:
    logits = np.round(Graphs().values(3, VOCABULARY, spread=3) * 2) / 2  # Coarse, to make ties.
    logits[2] += 96  # Its exponentials overflow float32.
    draws = [
        Draw(logprobs=5),
        Draw(row=1),
        Draw(row=1, logprobs=0, token=E),
        Draw(row=2, logprobs=20, token=B),
        Draw(logprobs=3, temperature=0.5, top_k=4, biases={C: 50}, presence_penalty=1, output=[C]),
        Draw(row=1, logprobs=VOCABULARY, allowed=[D]),
    ]
    with Sampler(device, logits) as sampler:
        for batch, _, result in sampler.batches(draws):
            for row, draw in enumerate(batch):
                if draw.logprobs < 0:
                    continue
                if (found := result.scores) is None:
                    raise Failure(f"StepResult.scores is None for {draw}")
                token = result.tokens[row] if draw.token == NO_TOKEN else draw.token
                x, count = logits[draw.row].astype(np.float64), draw.logprobs
                logprobs, order = x - np.logaddexp.reduce(x), np.argsort(-x, kind="stable")
                pairs = {
                    "tokens": (result.tokens[row], token),
                    "logprobs": (found.logprobs[row], logprobs[token]),
                    "ranks": (found.ranks[row], 1 + order.tolist().index(token)),
                    "top_tokens": (found.top_tokens[row, :count], order[:count]),
                    "top_logprobs": (found.top_logprobs[row, :count], logprobs[order[:count]]),
                }
                for name, (actual, wanted) in pairs.items():
                    expect(
                        np.shape(actual) == np.shape(wanted)
                        and np.allclose(actual, wanted, 0, 1e-4),
                        f"{name} is {actual!s:.80} instead of {wanted!s:.80} for {draw}. Logprobs "
                        "come from the raw logits, ranks start at 1, and the lower id wins a tie",
                    )


@group.check(varying=("seed", "position"))
def distribution(device: Device, varying: str) -> None:
    count, temperature = 2000, 0.7
    draws = [Draw(temperature=temperature) for _ in range(count)]
    for index, draw in enumerate(draws):
        setattr(draw, varying, index + 1)
    with Sampler(device, _logits(LADDER)) as sampler:
        tokens = sampler.tokens(draws)
    weights = np.exp(np.array(list(LADDER.values())) / temperature)
    wanted = count * weights / weights.sum()
    found = np.array([tokens.count(token) for token in LADDER])
    expect(
        ((found - wanted) ** 2 / wanted).sum() < 33,  # Chi-squared, 4 degrees of freedom: p = 1e-6.
        f"{count} draws at temperature {temperature} that differ in their {varying} chose "
        f"{list(LADDER)} {found.tolist()} times, instead of about {wanted.round().tolist()}",
    )


@group.check()
def seeded_draws_ignore_neighbours(device: Device) -> None:
    draws = [replace(draw, temperature=draw.seed % 3) for draw in _seeded(24)]
    with Sampler(device, Graphs().values(VOCABULARY)) as sampler:
        alone = [sampler.tokens([draw])[0] for draw in draws]
        for order in 1, -1:
            expect(
                sampler.tokens(draws[::order])[::order] == alone,
                "Seeded draws gave different tokens in a batch than alone; a draw's noise must "
                "depend on nothing but its own seed and position",
            )


@group.check(vocabulary=(19, 256, VOCABULARY, 50257))
def same_as_reference(device: Device, vocabulary: int) -> None:
    rng = np.random.default_rng(vocabulary)
    draws = [random_draw(rng, 4, vocabulary) for _ in range(96)]
    with Sampler(device, Graphs().values(4, vocabulary, spread=2)) as sampler:
        sampler.expect_the_references(draws)


@group.check()
def extreme_draws(device: Device) -> None:
    """The logits are as close as the temperature is low, so that each draw is still in doubt."""
    logits = _logits(*({t: x * scale for t, x in LADDER.items()} for scale in (2**-7, 64)))
    draws = _seeded(16, temperature=2**-7) + _seeded(16, row=1, temperature=64)
    draws += _seeded(16, temperature=2**-7, position=2**24 + 1)
    suspect = "the temperature is clamped or taken for 0, or the position is held in too few bits"
    with Sampler(device, logits, suspect=suspect) as sampler:
        sampler.expect_the_references(draws)
