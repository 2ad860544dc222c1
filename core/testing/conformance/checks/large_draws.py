"""Sampling with a real vocabulary, long histories and many draws in a step."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import Device
from core.testing.conformance.draws import Draw, Sampler, random_draw
from core.testing.conformance.graphs import VOCABULARY, Graphs

group = CheckGroup("sampling")

HISTORY = 2**17 + 3
DRAWS = 1030
DISTINCT = 20_011
_FEW_BITS = "a token id, a count or an offset is held in too few bits"


@group.check()
def high_token_ids(device: Device) -> None:
    a, b, c = 2**16 + 1, 2**17 + 1, VOCABULARY - 1
    logits = np.full(VOCABULARY, -64.0)
    logits[[a, b, c]] = 4, 3, 1.5
    with Sampler(device, logits, sequences=4, suspect=_FEW_BITS) as sampler:
        sampler.expect_tokens({
            "A high id can win": (Draw(), a),
            "A high id can be drawn": (Draw(temperature=1, top_k=1), a),
            "A mask reaches the last token": (Draw(allowed=[1, c]), c),
            "A bias reaches the last token": (Draw(biases={c: 3}), c),
            "repetition_penalty reaches a high id": (Draw(repetition_penalty=2, prompt=[a]), b),
            "frequency_penalty reaches a high id": (Draw(frequency_penalty=3, output=[a, b]), c),
        })  # fmt: skip


@group.check()
def large_vocabulary(device: Device) -> None:
    """The logits are so flat that each filter keeps many thousands of tokens."""
    logits = np.round(Graphs().values(VOCABULARY) * 8) / 8
    filters: list[Draw] = [Draw(), Draw(top_k=70_000), Draw(top_p=0.9), Draw(min_p=0.02)]
    draws = [replace(each, temperature=1, seed=seed) for seed in range(3) for each in filters]
    draws += [Draw(logprobs=20, token=int(logits.argmin())), Draw(logprobs=0, token=VOCABULARY - 1)]
    suspect = f"{_FEW_BITS}, a sum is not in float32, or only the likeliest few tokens are kept"
    with Sampler(device, logits, sequences=4, suspect=suspect) as sampler:
        sampler.expect_the_references(draws)


@group.check()
def long_history(device: Device) -> None:
    a, b, other = 5, 6, [0] * HISTORY
    logits = np.full(19, -64.0)
    logits[[a, b]] = 4, 3
    repetition, often = Draw(repetition_penalty=2), 2**16 + 2**10
    frequency = Draw(frequency_penalty=2**-16)
    with Sampler(device, logits, sequences=4, suspect=_FEW_BITS) as sampler:
        sampler.expect_tokens({
            "The first token of a long prompt counts": (replace(repetition, prompt=[a, *other]), b),
            "The last token of a long output counts": (replace(repetition, output=[*other, a]), b),
            "Each of many repeats counts": (replace(frequency, output=[a] * often), b),
            "A history that follows long ones is its own": (replace(repetition, output=[b]), a),
        })  # fmt: skip


@group.check()
def many_tokens(device: Device) -> None:
    """min_tokens, bad words and long texts name thousands of different tokens in one draw."""
    logits = np.ones(DISTINCT)
    logits[(spared := DISTINCT // 2)] = 0.5
    others = np.delete(np.arange(DISTINCT), spared).tolist()
    suspect = "a draw's biases, or the different tokens of its history, have a fixed limit"
    with Sampler(device, logits, sequences=4, suspect=suspect) as sampler:
        sampler.expect_tokens({
            "Every bias counts": (Draw(biases=dict.fromkeys(others, -1)), spared),
            "Every token of a prompt counts": (Draw(repetition_penalty=4, prompt=others), spared),
            "Every token of an output counts": (Draw(presence_penalty=1, output=others), spared),
        })  # fmt: skip


@group.check()
def many_draws(device: Device) -> None:
    """Each has its own mask, and so many biases that their offsets need more than 16 bits."""
    rng, vocabulary = np.random.default_rng(0), 131
    draws = [random_draw(rng, 4, vocabulary) for _ in range(DRAWS)]
    for draw in draws:
        draw.biases = dict(enumerate(rng.integers(-2, 3, 70).tolist()))
        draw.allowed = rng.integers(vocabulary, size=40).tolist()
        draw.logprobs = int(rng.integers(-1, 3))
    with Sampler(device, Graphs().values(4, vocabulary), DRAWS, _FEW_BITS) as sampler:
        sampler.expect_the_references(draws)
