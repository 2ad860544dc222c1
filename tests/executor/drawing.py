"""Draws of every kind from awkward logits, for any worker that samples on its device."""

import numpy as np

from core.plugin import NO_TOKEN, PhiloxGenerator, sample
from core.testing import Chunk, Harness, table
from core.testing.conformance.draws import random_draw, with_draws

VOCABULARY = 300


def assert_same(found, expected, draws):
    assert found.tokens.tolist() == expected.tokens.tolist()
    for row, draw in enumerate(draws):
        if draw.logprobs >= 0 and expected.tokens[row] != NO_TOKEN:
            ours, theirs, top = found.scores, expected.scores, (row, slice(draw.logprobs))
            assert ours.ranks[row] == theirs.ranks[row]
            assert ours.top_tokens[top].tolist() == theirs.top_tokens[top].tolist()
            np.testing.assert_allclose(ours.logprobs[row], theirs.logprobs[row], 1e-6, 1e-5)
            np.testing.assert_allclose(ours.top_logprobs[top], theirs.top_logprobs[top], 1e-6, 1e-5)


def awkward_logits(rng, vocabulary):
    logits = rng.normal(0, 3, (16, vocabulary)).astype(np.float32)
    logits[:4] = logits[:4].round()  # Ties, at the top and at every threshold.
    logits[4:8, ::2] = [[np.nan], [-np.inf], [-1e30], [np.inf]]
    logits[8], logits[9], logits[10], logits[11, 2:] = np.nan, -np.inf, 0, -np.inf
    return logits


def any_draw(rng, vocabulary, most_logprobs):
    draw = random_draw(rng, 1, vocabulary)
    draw.temperature = rng.choice([0, 1e-5, 0.6, 1, 1, 50])
    draw.top_k = min(rng.choice([0, 0, 1, 3, 64, 65, vocabulary]), vocabulary - 1)
    draw.top_p, draw.min_p = rng.choice([1, 1, 1e-9, 0.43, 0.93]), rng.choice([0, 0, 0, 0.1, 1])
    draw.logprobs = min(rng.choice([-1, 0, 1, most_logprobs]), vocabulary)
    draw.token = rng.choice([NO_TOKEN] * 5 + [rng.integers(vocabulary)])
    draw.biases = {**draw.biases, int(rng.integers(vocabulary)): rng.choice([-np.inf, 0, 2])}
    return draw


def check_draws(worker, **options):
    """Overlapping steps of several sizes give the reference's results, and compile nothing."""
    rng, last = np.random.default_rng(0), None
    logits = awkward_logits(rng, VOCABULARY)
    with Harness(worker, table(logits), context=16, max_num_seqs=16, **options) as harness:
        for count in 16, 1, 2, 5, 16, 3, 16:
            rows = rng.permutation(16)[:count]
            draws = [any_draw(rng, VOCABULARY, 47) for _ in rows]
            draws[0].prompt = rng.integers(VOCABULARY, size=9000)  # More than one call tallies.
            chunks = [Chunk([row], [block]) for block, row in enumerate(rows, 1)]
            plan = with_draws(harness.plan(chunks), draws, VOCABULARY)
            with np.errstate(invalid="ignore"):
                begun = harness.begin(plan), sample(logits[rows], plan, PhiloxGenerator()), draws
            if last:
                assert_same(last[0](), *last[1:])
            last = begun
        assert_same(last[0](), *last[1:])
        assert not harness.compilations
