"""Cutting a step into micro-batches, so that the stages of a pipeline work at the same time.

A cut may fall inside a sequence. Each stage runs the parts in order, so a token finds the keys of
those before it in the cache, as it does after any earlier step. No sequence reads a block that
another writes in the same step: blocks are shared only once they have been computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from core.executor.buckets import bounds, smallest_shape
from core.plugin import Shape, StepPlan, StepResult
from core.plugin.step import blank_scores

PARTS_PER_STAGE = 4
"""With m parts, each of n stages idles for (n - 1) / (m + n - 1) of a step."""


def cut(
    plan: StepPlan, stages: int, min_tokens: int, shapes: tuple[Shape, ...], whole: bool = False
) -> list[StepPlan]:
    """A micro-batch has about `min_tokens` tokens or more, since each reads all the weights again.

    With `whole`, each cut moves on to the end of its sequence.
    """
    tokens = len(plan.batch.tokens)
    count = min(tokens // min_tokens, stages * PARTS_PER_STAGE)
    if stages == 1 or count < 2 or (np.diff(plan.rows) < 0).any():
        return [plan]

    def into(count: int) -> list[StepPlan]:
        cuts, starts = [tokens * index // count for index in range(count + 1)], plan.batch.starts
        return parts(plan, np.unique(starts[starts.searchsorted(cuts)]).tolist() if whole else cuts)

    def padded_duration(parts: list[StepPlan]) -> int:
        sizes = [
            shape.tokens if (shape := smallest_shape(part, shapes)) else len(part.batch.tokens)
            for part in parts
        ]
        return sum(sizes) + (stages - 1) * max(sizes)

    if shapes:
        return min(map(into, range(1, count + 1)), key=padded_duration)
    return into(count)


def fit(plan: StepPlan, shapes: tuple[Shape, ...]) -> list[StepPlan]:
    """Split `plan` if it reads more blocks in total than any bucket holds."""
    cuts = bounds(plan.batch, shapes)
    return parts(plan, cuts) if len(cuts) > 2 else [plan]


def parts(plan: StepPlan, cuts: list[int]) -> list[StepPlan]:
    return [_part(plan, start, stop) for start, stop in itertools.pairwise(cuts)]


def _part(plan: StepPlan, start: int, stop: int) -> StepPlan:
    """The step that has only the tokens from `start` to `stop`."""
    batch = plan.batch
    first = int(np.searchsorted(batch.starts, start, "right")) - 1
    end = int(np.searchsorted(batch.starts, stop, "left"))
    starts = np.clip(batch.starts[first : end + 1], start, stop)
    cached = batch.cached[first:end] + starts[:-1] - batch.starts[first:end]
    width = -(-int((cached + np.diff(starts)).max()) // batch.block_size)
    own, windows, slots = (slice(first, end), slice(width)), batch.window_tables, batch.state_slots
    if slots is not None:
        slots = slots[first:end].copy()
        if start > batch.starts[first]:  # The sequence goes on from the state that it just wrote.
            slots[0, 0] = slots[0, 1]
    part = replace(
        batch,
        tokens=batch.tokens[start:stop],
        starts=starts - start,
        cached=cached,
        block_table=batch.block_table[own].copy(),
        window_tables=windows and {n: table[own].copy() for n, table in windows.items()},
        state_slots=slots,
    )

    rows = slice(*np.searchsorted(plan.rows, [start, stop]))
    draws = plan.draws[rows].copy()
    masked = draws["mask"] >= 0
    masks, draws["mask"][masked] = np.unique(draws["mask"][masked], return_inverse=True)
    return replace(
        plan,
        batch=part,
        inputs=plan.inputs and {label: x[start:stop] for label, x in plan.inputs.items()},
        rows=plan.rows[rows] - start,
        draws=draws,
        masks=plan.masks[masks],
    )


def join(plan: StepPlan, results: Sequence[StepResult]) -> StepResult:
    """Merge the results of the micro-batches of `plan`."""
    scores, row = blank_scores(plan.draws), 0
    for result in results:
        rows = slice(row, row := row + len(result.tokens))
        if scores and (part := result.scores):
            top = rows, slice(part.top_tokens.shape[1])
            scores.logprobs[rows], scores.ranks[rows] = part.logprobs, part.ranks
            scores.top_tokens[top], scores.top_logprobs[top] = part.top_tokens, part.top_logprobs
    logits = [result.logits for result in results if result.logits is not None]
    named = [result.outputs for result in results if result.outputs]
    return StepResult(
        np.concatenate([result.tokens for result in results]),
        scores,
        np.concatenate(logits) if logits else None,
        sum(result.compilations for result in results),
        {label: np.concatenate([x[label] for x in named]) for label in named[0]} if named else None,
    )
