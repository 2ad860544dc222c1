"""The host's side of sampling on a device: which stages a step needs, and their inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import (
    DRAW_CHUNK,
    NO_TOKEN,
    Batch,
    GeneratorFactory,
    Scores,
    Shape,
    StepPlan,
    StepResult,
    noise_count,
)
from core.plugin.sampler import score_token
from core.plugin.step import Floats, Ints, blank_scores, greedy_plan
from core.reference.program import Forward, Values
from core.reference.sampling import stages

ENTRIES_PER_ROW, FEWEST_ENTRIES = 512, 4096
"""How many tokens of history, or biases, one call of `stages.tally` takes."""
MOST_PAGES = 10
"""For more top logprobs than so many pages hold, it is cheaper to send the host the logits."""
BYTES_PER_LOGIT, BYTES_PER_ROW = 40, 8 * (4 * stages.SHORTLIST) ** 2
"""Scratch memory: copies of the logits, and the comparisons of a shortlist's pairs."""
GREEDY_BYTES = 16

BITS = 1 << np.arange(8, dtype=np.uint8)

Download = Callable[[Tensor], Tensor]


class Sampler:
    """A step runs only the stages that one of its rows needs, and a row's token is its own alone.

    Call it inside the device's scope. `capture` is as for `TorchWorker`: a captured stage may
    overwrite its last outputs.
    """

    def __init__(
        self,
        generator: GeneratorFactory,
        device: str,
        vocabulary: int,
        shapes: tuple[Shape, ...],
        capture: Callable[[Forward, Values], Forward],
    ) -> None:
        self._generator, self._device, self._capture = generator, device, capture
        self._vocabulary, self._shapes = vocabulary, shapes
        self._sizes = _sizes(shapes)
        self.captured: dict[tuple[Any, ...], Forward] = {}
        self._drawn: Tensor | None = None
        """The latest tokens, padded to the largest size, which placeholders refer to."""

    def working_bytes(self, greedy: bool) -> int:
        width = self._vocabulary + -self._vocabulary % DRAW_CHUNK
        row = width * GREEDY_BYTES if greedy else width * BYTES_PER_LOGIT + BYTES_PER_ROW
        return max(self._sizes, default=0) * row

    def warm_up(self, download: Download) -> Iterator[Callable[[], StepResult]]:
        """Begin all that core's own warm-up, which is greedy, leaves out. Collect each in turn."""
        for rows in sorted({shape.rows for shape in self._shapes}, reverse=True):
            logits = self._upload(np.zeros((rows, self._vocabulary), np.float32))
            plain, *others = _rehearsals(self._vocabulary)
            for plan in [plain, *others] if rows in self._sizes else [plain]:
                yield self.draw(logits, plan, download)
        for count in sorted({shape.tokens for shape in self._shapes}):
            self.resolve(self._upload(np.zeros(count, np.int32)))

    def resolve(self, tokens: Tensor) -> Tensor:
        return self._run(stages.resolve, tokens, self._latest())[0]

    def draw(self, logits: Tensor, plan: StepPlan, download: Download) -> Callable[[], StepResult]:
        """Returns a function that reads the result, once the copies of `download` have arrived."""
        draws, count = plan.draws, len(plan.draws)
        size = next((size for size in self._sizes if size >= len(logits)), max(len(logits), 1))
        [raw] = self._run(stages.widen, logits, rows=size)
        x = self._edited(raw, plan)
        given = np.full(max(size, *self._sizes, 0), NO_TOKEN, np.int32)
        given[:count] = draws["token"]
        tokens, peak = self._run(stages.greedy, x, given)
        if (random := (draws["token"] == NO_TOKEN) & (draws["temperature"] > 0)).any():
            tokens = self._sampled(x, peak, tokens, draws, random)
        self._drawn = tokens

        scores = blank_scores(draws)
        pages = -(-scores.top_tokens.shape[1] // stages.PAGE) if scores else 0
        on_host = pages > MOST_PAGES
        copies = [download(tokens)]
        if scores and not on_host:
            copies += map(download, self._scored(raw, tokens, pages))
        whole = download(logits) if plan.return_logits or on_host else None

        def collect() -> StepResult:
            drawn, *scored = (copy.cpu().numpy()[:count].copy() for copy in copies)
            values = None if whole is None else whole.cpu().numpy()[:count].copy()
            if scores and scored:
                _read_scores(scores, *scored)
            elif scores and values is not None:
                _score_on_host(scores, values, drawn, draws["logprobs"])
            return StepResult(drawn, scores, values if plan.return_logits else None)

        return collect

    def _edited(self, x: Tensor, plan: StepPlan) -> Tensor:
        """Apply the masks, biases and penalties. A token that is only scored has none."""
        draws, (size, width) = plan.draws, x.shape
        sampled = draws["token"] == NO_TOKEN
        if len(rows := np.flatnonzero(sampled & (draws["mask"] >= 0))):
            allowed = np.full((size, width // 8), 255, np.uint8)
            own = plan.masks[draws["mask"][rows]].view(np.uint8)
            allowed[rows, : own.shape[1]] = own
            [x] = self._run(stages.mask, x, allowed, BITS)

        def edit(
            chosen: NDArray[np.bool_], start: str, stop: str, *fields: Any, biases: bool = False
        ) -> Tensor:
            if not len(rows := np.flatnonzero(chosen & (draws[start] < draws[stop]))):
                return x
            spans = np.column_stack([rows, draws[start][rows], draws[stop][rows]]).tolist()
            entries = (plan.biases["token"], plan.biases["value"]) if biases else (plan.history,)
            table = self._tally(x, spans, *entries)
            return self._run(stages.edit, x, table, _columns(size, chosen, *fields))[0]

        if len(plan.biases):
            x = edit(sampled, "bias_start", "bias_stop", 1, 1, 0, biases=True)
        if len(plan.history):
            repetition = draws["repetition_penalty"]
            frequency, presence = draws["frequency_penalty"], draws["presence_penalty"]
            x = edit(sampled & (repetition != 1), "history_start", "history_stop", repetition, 0, 0)
            counted = sampled & ((frequency != 0) | (presence != 0))
            x = edit(counted, "output_start", "history_stop", 1, -frequency, presence)
        return x

    def _tally(
        self,
        like: Tensor,
        spans: list[list[int]],
        tokens: Ints,
        values: Floats | None = None,
    ) -> Tensor:
        """By row and token, the sum of `values`, or of ones. A span is a row, start and stop."""
        length = max(len(like) * ENTRIES_PER_ROW, FEWEST_ENTRIES)
        total = sum(stop - start for _, start, stop in spans)
        padded = total + -total % length
        rows, own = np.zeros((2, padded), np.int32)
        amounts, end = np.zeros(padded, np.float32), 0
        amounts[:total] = 1
        for row, start, stop in spans:
            place = slice(end, end := end + stop - start)
            rows[place], own[place] = row, tokens[start:stop]
            if values is not None:
                amounts[place] = values[start:stop]
        table, drawn = like, self._latest()
        for first in range(0, padded, length):
            afresh = np.full((1, 1), not first, np.float32)
            entries = (array[first : first + length] for array in (rows, own, amounts))
            [table] = self._run(stages.tally, table, afresh, *entries, drawn)
        return table

    def _sampled(
        self,
        x: Tensor,
        peak: Tensor,
        tokens: Tensor,
        draws: NDArray[Any],
        random: NDArray[np.bool_],
    ) -> Tensor:
        size, top_k, top_p = len(x), draws["top_k"], draws["top_p"]
        temperature = self._upload(_columns(size, random, draws["temperature"]))
        [weights] = self._run(stages.weigh, x, peak, temperature)
        floor = self._upload(_columns(size, random, draws["min_p"]).clip(stages.LEAST_WEIGHT))
        if (short := random & (top_k > 0) & (top_k <= stages.SHORTLIST)).any():
            columns = _columns(size, short, top_k, top_p)
            [floor] = self._run(stages.shortlist, weights, floor, columns)
        if (counted := random & (top_k > stages.SHORTLIST)).any():
            floor = self._bisected(weights, floor, self._upload(_columns(size, counted, top_k)), 1)
        if (weighed := random & ~short & (top_p < 1)).any():
            [mass] = self._run(stages.goal, weights, floor, _columns(size, weighed, top_p))
            floor = self._bisected(weights, floor, mass, 0)

        noise = np.zeros((size, noise_count(self._vocabulary)), np.float32)
        own = draws[rows := np.flatnonzero(random)]
        noise[rows] = self._generator.noise(own["seed"], own["position"], noise.shape[1])
        return self._run(stages.pick, weights, floor, temperature, noise, tokens)[0]

    def _bisected(self, weights: Tensor, low: Tensor, wanted: Tensor, least: int) -> Tensor:
        high = self._upload(np.full((len(weights), 1), 2, np.float32))
        amount = self._upload(np.full((1, 1), least, np.float32))
        for _ in range(stages.BISECTIONS):
            low, high = self._run(stages.bisect, weights, low, high, wanted, amount)
        return low

    def _scored(self, raw: Tensor, tokens: Tensor, pages: int) -> Iterator[Tensor]:
        """Download each before asking for the next, which may overwrite it."""
        yield self._run(stages.score, raw, tokens)[0]
        last: Any = np.tile(np.array([np.inf, -1], np.float32), (len(raw), 1))
        for _ in range(pages):
            page, last = self._run(stages.page, raw, last)
            yield page

    def _latest(self) -> Tensor:
        if self._drawn is None:
            self._drawn = self._upload(np.zeros(max(self._sizes, default=1), np.int32))
        return self._drawn

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _run(self, stage: Forward, *inputs: Tensor | NDArray[Any], **sizes: int) -> Values:
        tensors = tuple(x if isinstance(x, Tensor) else self._upload(x) for x in inputs)
        if (key := (stage, *(x.shape for x in tensors))) not in self.captured:
            self.captured[key] = self._capture(lambda *given: stage(*given, **sizes), tensors)
        return self.captured[key](*tensors)


def _sizes(shapes: tuple[Shape, ...]) -> list[int]:
    """The numbers of rows that the stages are compiled for, which takes time for each.

    They are the most of any step, the most of a decode step, and about a quarter of that.
    """
    rows = {shape.rows for shape in shapes}
    decodes = max((s.rows for s in shapes if s.tokens == s.sequences), default=0)
    quarter = max((count for count in rows if 4 * count <= decodes), default=0)
    return sorted({quarter, decodes, max(rows, default=0)} - {0})


def _columns(size: int, chosen: NDArray[np.bool_], *fields: Any) -> Floats:
    """[size, fields], with zeros but in the `chosen` rows."""
    columns = np.zeros((size, len(fields)), np.float32)
    for column, values in zip(columns.T, fields, strict=True):
        np.copyto(column[: len(chosen)], values, where=chosen)
    return columns


def _read_scores(scores: Scores, own: Floats, *pages: Floats) -> None:
    logit, rank, peak, log_total = own.T[:, :, None]
    logit[logit <= stages.LOWEST] = -np.inf
    with np.errstate(invalid="ignore"):  # In the rows that have no token.
        scores.logprobs[:], scores.ranks[:] = (logit - peak - log_total)[:, 0], rank[:, 0]
        if pages:
            logits, tokens = np.concatenate([np.hsplit(page, 2) for page in pages], 2)
            order = np.argsort(-logits, kind="stable")[:, : scores.top_tokens.shape[1]]
            logits[logits <= stages.LOWEST] = -np.inf
            scores.top_tokens[:] = np.take_along_axis(tokens, order, 1)
            scores.top_logprobs[:] = np.take_along_axis(logits, order, 1) - peak - log_total


def _score_on_host(scores: Scores, logits: Floats, tokens: Ints, counts: Ints) -> None:
    for row in np.flatnonzero((counts >= 0) & (tokens != NO_TOKEN)).tolist():
        raw = np.where(np.isnan(logits[row]), np.float32(-np.inf), logits[row])
        score_token(raw, tokens[row], counts[row], scores, row)


def _rehearsals(vocabulary: int) -> list[StepPlan]:
    """A greedy plan of one draw, and two that need every other stage between them."""
    zero = np.zeros(1, np.int32)
    plain = greedy_plan(Batch(zero, zero, zero, zero, 1), zero)
    short, wide = plain.draws.copy(), plain.draws.copy()
    short["temperature"] = short["top_k"] = short["presence_penalty"] = short["history_stop"] = 1
    wide["temperature"], wide["top_p"], wide["logprobs"], wide["mask"] = 1, 0.5, 1, 0
    masks = np.ones((1, -(-vocabulary // 32)), np.uint32)
    return [
        replace(plain, return_logits=True),
        replace(plain, draws=short, history=zero),
        replace(plain, draws=wide, masks=masks),
    ]
