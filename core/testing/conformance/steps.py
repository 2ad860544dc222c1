"""Splits work into steps that fit a worker's limits, as the scheduler does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from core.plugin import Settings
from core.testing.harness import Chunk


def split(chunks: Sequence[Chunk], settings: Settings, mixed: bool) -> Iterator[dict[int, Chunk]]:
    """Yield steps small enough to return every token's logits, keyed by index into `chunks`."""
    waiting = dict(enumerate(chunks))
    while waiting:
        step = _next_step(waiting, settings, mixed)
        for index, done in step.items():
            chunk, count = waiting[index], len(done.tokens)
            waiting[index] = chunk._replace(
                tokens=chunk.tokens[count:], cached=chunk.cached + count
            )
            if count == len(chunk.tokens):
                del waiting[index]
        yield step


def _next_step(waiting: dict[int, Chunk], settings: Settings, mixed: bool) -> dict[int, Chunk]:
    ready = list(waiting)
    if not mixed:
        ready = [index for index in ready if len(waiting[index].tokens) > 1][:1] or ready
    tokens, scored = settings.max_num_batched_tokens, settings.max_scored_rows
    step = {}
    for index in ready[: settings.max_num_seqs]:
        chunk = waiting[index]
        count = min(len(chunk.tokens), tokens)
        if len(chunk.tokens) > 1:  # A decoded token's row does not count as a scored one.
            count = min(count, scored)
            scored -= count
        if count:
            step[index] = chunk._replace(tokens=chunk.tokens[:count])
            tokens -= count
    return step
