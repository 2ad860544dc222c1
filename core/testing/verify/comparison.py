"""The engine's logprobs against the judge's, and each case's outcome."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from core.plugin.step import Floats
from core.testing.verify.cases import Answer, Case
from core.testing.verify.findings import Outcome
from core.testing.verify.reference import Reference
from core.testing.verify.tolerance import SHORTEST_RUN, Tolerance, is_routed

Logits = Callable[[Sequence[Sequence[int]]], Iterator[Floats]]
"""Gives the logits after every token of some sequences, a few rows at a time."""

CHEAP_TOKENS = 512
"""Rounding is measured on a longer sequence only if it fails by the measure of the shorter ones."""
GROSS = 5
"""Nor is it measured there if the error is so many times the limit, which length cannot explain."""


def logprobs_of(logits: Logits, answers: Sequence[Answer]) -> list[Floats]:
    """For each answer, what `logits` gives in the place of its `logprobs`."""
    if not answers:
        return []
    sequences = list(dict.fromkeys(answer.tokens for answer in answers))
    starts = dict(
        zip(sequences, itertools.accumulate(map(len, sequences), initial=0), strict=False)
    )
    rows = np.concatenate([starts[answer.tokens] + answer.positions for answer in answers])
    candidates = np.concatenate([answer.candidates for answer in answers])
    found, start = np.full(candidates.shape, np.nan, np.float32), 0
    for block in logits(sequences):
        wanted = np.flatnonzero((start <= rows) & (rows < start + len(block)))
        shifted = block - block.max(1, keepdims=True)
        totals = np.log(np.exp(shifted).sum(1, keepdims=True))
        own = rows[wanted] - start
        found[wanted] = shifted[own[:, None], candidates[wanted]] - totals[own]
        start += len(block)
    return np.split(found, np.cumsum([len(answer.positions) for answer in answers[:-1]], dtype=int))


class Comparison:
    """A position's error is the root mean square of the differences in its logprobs."""

    def __init__(
        self, answers: Sequence[Answer], expected: Sequence[Floats], reference: Reference
    ) -> None:
        self._reference, self._routed = reference, is_routed(reference.graph.nodes)
        self._expected = {id(a): each for a, each in zip(answers, expected, strict=True)}
        self._noise: dict[int, Floats] = {}
        self._measure([answer for answer in answers if len(answer.tokens) <= CHEAP_TOKENS])

    def outcome(self, case: Case, invariant: bool) -> Outcome:
        if case.traceback:
            return Outcome(case.name, "fail", case.traceback[-1], traceback=case.traceback)
        if case.finding:
            return Outcome(case.name, "fail", case.finding.message)
        if not case.answers:
            return Outcome(case.name, "skip" if case.skipped else "pass", case.summary)
        outcome = self._judged(case)
        if outcome.outcome == "pass" and invariant and case.twins:
            if all(itertools.starmap(_same_bits, case.twins)):
                return replace(outcome, message=f"{outcome.message}; the same bits")
            message = f"{case.summary}: the bits differ, though the device declares batch_invariant"
            return replace(outcome, outcome="fail", message=message, figures={"same_bits": False})
        return outcome

    def _measure(self, answers: Sequence[Answer]) -> bool:
        """Find the error that rounding alone makes. False if it was known for all of `answers`."""
        new = [answer for answer in answers if id(answer) not in self._noise]
        noisy = logprobs_of(lambda sequences: self._reference.logits(sequences, noisy=True), new)
        for answer, logprobs in zip(new, noisy, strict=True):
            self._noise[id(answer)] = self._errors(answer, logprobs)
        return bool(new)

    def _errors(self, answer: Answer, logprobs: Floats) -> Floats:
        with np.errstate(all="ignore"):
            errors: Floats = np.sqrt(np.square(logprobs - self._expected[id(answer)]).mean(1))
        return np.where(np.isnan(errors), np.float32(np.inf), errors)

    def _judged(self, case: Case) -> Outcome:
        answers = case.answers
        if not self._noise:
            self._measure(answers)
        errors = np.concatenate([self._errors(answer, answer.logprobs) for answer in answers])
        positions = np.concatenate([answer.positions for answer in answers])
        decodes = np.concatenate([answer.positions >= answer.prompt_length for answer in answers])
        own = [self._noise.get(id(a), np.zeros(len(a.positions), np.float32)) for a in answers]
        overall = Tolerance.around(np.concatenate([*self._noise.values()]), routed=self._routed)
        tolerance = replace(overall, local=Tolerance.around(np.concatenate(own)).local)
        figures = {
            "positions": len(errors),
            "median_error": float(np.median(errors)),
            "allowed_median_error": tolerance.typical,
            "largest_error": float(errors.max()),
            "allowed_largest_error": tolerance.worst,
        }
        wrong = np.flatnonzero(tolerance.exceeded(errors, decodes))
        if not len(wrong):
            message = f"error {np.median(errors):.2g} of {tolerance.typical:.2g} allowed"
            return Outcome(case.name, "pass", f"{case.summary}; {message}", figures)
        is_gross = len(wrong) >= SHORTEST_RUN and np.median(errors[wrong]) > GROSS * overall.typical
        if not is_gross and self._measure(answers):
            return self._judged(case)
        first = wrong[0]
        figures["first_wrong_position"] = int(positions[first])
        message = (
            f"{case.summary}; {len(wrong):,} of {len(errors):,} positions are off by about "
            f"{np.median(errors[wrong]):.2g}, with {tolerance.typical:.2g} allowed; the first is "
            f"{positions[first]:,}, in {'decode' if decodes[first] else 'prefill'}"
        )
        return Outcome(case.name, "fail", message, figures)


def _same_bits(one: Answer, other: Answer) -> bool:
    return one.tokens == other.tokens and np.array_equal(one.logprobs, other.logprobs)
