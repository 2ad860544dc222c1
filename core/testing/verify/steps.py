"""The steps that an engine ran, kept so that any worker can run them again on any graph."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from core.executor import microbatches
from core.executor.model_runner import ModelRunner
from core.plugin import SPARE_BLOCK, Batch, StepPlan, StepResult
from core.plugin.step import Ints, greedy_plan

Mask = NDArray[np.bool_]

SLICE = 256
"""The most rows of logits that are held at a time."""


@dataclass
class Step:
    plan: StepPlan
    result: StepResult | None = None
    """None if the worker raised."""


@contextlib.contextmanager
def recording(runner: ModelRunner, steps: list[Step], logits: bool = False) -> Iterator[None]:
    """Append each step that `runner` begins to `steps`. With `logits`, each also returns those."""
    begin = runner.begin

    def begin_and_record(plan: StepPlan) -> Callable[[], StepResult]:
        steps.append(step := Step(copy.deepcopy(plan)))
        collect = begin(replace(plan, return_logits=True) if logits else plan)

        def collect_and_record() -> StepResult:
            step.result = copy.deepcopy(result := collect())  # A worker may reuse its buffers.
            return result

        return collect_and_record

    try:
        with mock.patch.object(runner, "begin", begin_and_record):
            yield
    finally:
        for before, step in itertools.pairwise(steps):
            for tokens in step.plan.batch.tokens, step.plan.history:
                _fill_placeholders(tokens, before.result)


def _fill_placeholders(tokens: Ints, before: StepResult | None) -> None:
    """An overlapped step refers to the tokens that the one before it was still sampling."""
    if (waiting := tokens < 0).any():
        tokens[waiting] = before.tokens[-1 - tokens[waiting]].clip(0) if before else 0


@dataclass(frozen=True)
class Steps:
    """Batches that start from an empty cache. A *row* is a token's index among all of theirs."""

    batches: Sequence[Batch]
    suspect: int = 0
    """The position at which the logits first went wrong, if they did."""

    @classmethod
    def prefilling(cls, sequences: Sequence[Sequence[int]], block_size: int = 64) -> Steps:
        """Steps of `SLICE` tokens, whose rows are the tokens of `sequences` in order."""
        count, width = len(sequences), -(-max(map(len, sequences)) // block_size)
        whole = Batch(
            np.concatenate(sequences).astype(np.int32),
            np.cumsum([0, *map(len, sequences)], dtype=np.int32),
            np.zeros(count, np.int32),
            np.full((count, width), SPARE_BLOCK, np.int32),
            block_size,
            state_slots=np.arange(1, count + 1, dtype=np.int32).repeat(2).reshape(count, 2),
        )
        used = np.arange(width) * block_size < np.diff(whole.starts)[:, None]
        whole.block_table[used] = np.arange(1, used.sum() + 1)
        return cls([whole]).cut(SLICE)

    def cut(self, tokens: int) -> Steps:
        """The same work, in steps of at most so many tokens."""
        batches = []
        for batch in self.batches:
            cuts = [*range(0, len(batch.tokens), tokens), len(batch.tokens)]
            plan = greedy_plan(batch, np.zeros(0, np.int32))
            batches += [part.batch for part in microbatches.parts(plan, cuts)]
        return Steps(batches)

    @cached_property
    def starts(self) -> Ints:
        """The first row of each step, and then the number of rows."""
        return np.cumsum([0, *(len(batch.tokens) for batch in self.batches)], dtype=np.int32)

    @cached_property
    def positions(self) -> Ints:
        return np.concatenate([batch.positions() for batch in self.batches])

    @cached_property
    def decodes(self) -> Mask:
        """For each row, whether it is the only new token of a sequence that has earlier ones."""
        counts = np.concatenate([np.diff(batch.starts) for batch in self.batches])
        is_decode: Mask = (counts.repeat(counts) == 1) & (self.positions > 0)
        return is_decode

    @cached_property
    def batched(self) -> Mask:
        """For each row, whether its step has other sequences too."""
        return np.repeat([len(batch.cached) > 1 for batch in self.batches], np.diff(self.starts))

    @cached_property
    def last_block(self) -> int:
        return max(int(batch.block_table.max()) for batch in self.batches)

    def rows(self, per_step: int, most: int | None = None) -> Ints:
        """At most `most` rows: some decodes, a run from the suspect on, and others evenly."""
        rows = np.arange(self.starts[-1], dtype=np.int32)
        if most is not None:
            suspects = rows[self.positions >= self.suspect][: most // 4]
            chosen = np.union1d(_spread(rows[self.decodes], most // 4), suspects)
            rows = np.union1d(chosen, _spread(np.setdiff1d(rows, chosen), most - len(chosen)))
        by_step = np.split(rows, rows.searchsorted(self.starts[1:-1]))
        return np.concatenate([_spread(each, per_step) for each in by_step])

    @cached_property
    def merged(self) -> Steps:
        """The same rows in one step, for ops that have no cache."""
        counts = np.concatenate([np.diff(batch.starts) for batch in self.batches])
        width = max(batch.block_table.shape[1] for batch in self.batches)
        whole = Batch(
            np.concatenate([batch.tokens for batch in self.batches]),
            np.cumsum([0, *counts], dtype=np.int32),
            np.concatenate([batch.cached for batch in self.batches]),
            np.ones((len(counts), width), np.int32),
            self.batches[0].block_size,
        )
        return Steps([whole])

    @cached_property
    def compact(self) -> Steps:
        """The same steps with blocks and slots renumbered from 1, for a small cache."""
        tables = _renumbered([batch.block_table for batch in self.batches])
        batches = [replace(b, block_table=t) for b, t in zip(self.batches, tables, strict=True)]
        for window in batches[0].window_tables or ():
            tables = _renumbered([batch.for_window(window).block_table for batch in batches])
            for batch, table in zip(batches, tables, strict=True):
                batch.window_tables = {**(batch.window_tables or {}), window: table}
        if slots := [batch.state_slots for batch in batches if batch.state_slots is not None]:
            for batch, table in zip(batches, _renumbered(slots), strict=True):
                batch.state_slots = table
        return Steps(batches)


def _spread(rows: Ints, count: int) -> Ints:
    """Up to `count` of `rows`, with the last among them."""
    if len(rows) <= count:
        return rows
    return rows.take(np.linspace(len(rows) - 1, 0, count).round().astype(int)[::-1])


def _renumbered(tables: list[Ints]) -> list[Ints]:
    used = np.unique(np.concatenate([[SPARE_BLOCK], *(table.ravel() for table in tables)]))
    return [used.searchsorted(table).astype(np.int32) for table in tables]
