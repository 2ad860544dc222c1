"""Builds a `StepPlan`, the arrays that a worker runs, from the scheduler's chunks."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.engine.request import Sequence
from core.engine.scheduler import Chunk
from core.plugin import BIAS, DRAW, NO_TOKEN, Batch, StepPlan
from core.plugin.step import Ints

INT = np.dtype(np.int32)
NO_HISTORY = np.zeros(0, INT)
NO_BIASES = np.zeros(0, BIAS)
NO_MASKS = np.zeros((0, 0), np.uint32)
# A step leaves the processor's caches cold, and each different way of making an array then costs
# microseconds. So everything is gathered as bytes, which numpy only has to wrap.
CODES = {"<u8": "Q", "<i4": "i", "<f4": "f"}
pack_draw = struct.Struct("<" + "".join(CODES[field[1]] for field in DRAW.descr)).pack
pack_int_into = struct.Struct("<i").pack_into
POSITION_FROM_END = DRAW["seed"].itemsize - DRAW.itemsize
UNPROCESSED = (0.0, 1.0, 0.0, 0, 1.0, 0.0, 0.0, 0, 0, 0, 0, 0, -1)
"""The fields of `DRAW` from `temperature` on, for a prompt token that only needs a logprob."""

DraftTokens = dict[Sequence, list[int]]
"""Speculative tokens by sequence. Each joins the step, which samples the token after it."""


class TokenSpan(NamedTuple):
    """A sequence's tokens in one batch, and the position of the first."""

    sequence: Sequence
    first: int
    tokens: array[int]


def plan_step(
    chunks: list[Chunk],
    block_size: int,
    drafts: DraftTokens | None = None,
    late: Container[Sequence] = (),
) -> tuple[StepPlan, list[Sequence]]:
    """The plan, and the sequence that each of its sampled rows belongs to.

    The `late` sequences get their masks and biases from `add_late_rules`.
    """
    if drafts is not None:  # Even if it is empty, a sequence holds blocks for drafts.
        return _mixed_step(chunks, block_size, drafts, late)
    # Hundreds of sequences may decode in a few milliseconds, so pure decode has a fast path.
    plain = [s for s, _ in chunks if s.draw and len(s.tokens) - s.cached == 1]
    if len(plain) == len(chunks):
        return _decode_step(plain, block_size), plain
    return _mixed_step(chunks, block_size, {}, late)


def fill_history(plan: StepPlan, sampled: Ints) -> StepPlan:
    """Replace the placeholders in its history, now that the step before it has `sampled`."""
    return replace(plan, history=_filled(plan.history, sampled))


def fill_placeholders(plan: StepPlan, sampled: Ints) -> StepPlan:
    """Like `fill_history`, and in its tokens too."""
    batch = replace(plan.batch, tokens=_filled(plan.batch.tokens, sampled))
    return fill_history(replace(plan, batch=batch), sampled)


def _filled(tokens: Ints, sampled: Ints) -> Ints:
    filled, waiting = tokens.copy(), np.flatnonzero(tokens < 0)
    filled[waiting] = sampled[-1 - tokens[waiting]].clip(0)
    return filled


def add_late_rules(
    plan: StepPlan,
    owners: Iterable[Sequence | None],
    late: Container[Sequence],
    drafts: DraftTokens,
) -> StepPlan:
    """The plan with the masks and biases of the `late` sequences, whose tokens are now known."""
    draws, masks = plan.draws.copy(), [*plan.masks]
    biases: list[tuple[int, float]] = plan.biases.tolist()
    positions, mask_rows = draws["position"].tolist(), draws["mask"]
    starts, stops = draws["bias_start"], draws["bias_stop"]
    for row, sequence in enumerate(owners):
        if sequence is None or sequence not in late:
            continue
        if sequence.mask is not None:
            if positions[row] == len(sequence.tokens):  # The rows of its drafts share this mask.
                masks.append(sequence.mask)
            mask_rows[row] = len(masks) - 1
        if (request := sequence.request).resolved.biased:
            tokens = (sequence.tokens + array("i", drafts.get(sequence, ())))[: positions[row]]
            own = request.resolved.biases(tokens, len(request.prompt_tokens), sequence.must_end)
            starts[row], stops[row] = len(biases), len(biases) + len(own)
            biases += own.items()
    stacked = np.stack(masks) if masks else NO_MASKS
    return replace(plan, draws=draws, biases=np.array(biases, BIAS), masks=stacked)


def _decode_step(sequences: list[Sequence], block_size: int) -> StepPlan:
    count = len(sequences)
    cached = array("i", [sequence.cached for sequence in sequences])
    tokens = array("i", [sequence.tokens[-1] for sequence in sequences])
    width = max(cached) // block_size + 1
    starts = np.arange(count + 1, dtype=INT)
    batch = Batch(
        np.ndarray(count, INT, tokens),
        starts,
        np.ndarray(count, INT, cached),
        _table([sequence.blocks.ids for sequence in sequences], width),
        block_size,
    )
    if sequences[0].blocks.windows or sequences[0].blocks.state:
        _add_groups(batch, sequences, [width] * count)
    draws = np.ndarray(count, DRAW, bytearray().join([sequence.draw for sequence in sequences]))
    draws["position"] = batch.cached + 1
    return StepPlan(batch, starts[:-1], draws, NO_HISTORY, NO_BIASES, NO_MASKS)


def batch_of(spans: list[TokenSpan], block_size: int) -> Batch:
    tokens, starts = array("i"), array("i", [0])
    cached = array("i", [span.first for span in spans])
    for span in spans:
        tokens += span.tokens
        starts.append(len(tokens))
    sequences = [span.sequence for span in spans]
    used = [-(-(first + len(own)) // block_size) for _, first, own in spans]
    batch = Batch(
        np.ndarray(len(tokens), INT, tokens),
        np.ndarray(len(starts), INT, starts),
        np.ndarray(len(cached), INT, cached),
        _table([s.blocks.ids[:n] for s, n in zip(sequences, used, strict=True)], max(used)),
        block_size,
    )
    _add_groups(batch, sequences, used)
    return batch


def _table(rows: list[array[int]], width: int) -> Ints:
    size = width * INT.itemsize  # Each row is filled up with zeros, the id of the spare block.
    table = bytearray().join([row.tobytes().ljust(size, b"\0") for row in rows])
    return np.ndarray((len(rows), width), INT, table)


def _add_groups(batch: Batch, sequences: list[Sequence], used: list[int]) -> None:
    """Add the other cache groups, if there are any. Each sequence reaches `used` blocks."""
    tables, width = [sequence.blocks for sequence in sequences], batch.block_table.shape[1]
    if windows := tables[0].windows:
        pairs = list(zip(tables, used, strict=True))
        batch.window_tables = {
            window: _table([table.windows[window].ids[:n] for table, n in pairs], width)
            for window in windows
        }
    if tables[0].state:
        slots = [(state.read, state.write) for table in tables if (state := table.state)]
        batch.state_slots = np.array(slots, INT)


def _mixed_step(
    chunks: list[Chunk], block_size: int, drafts: DraftTokens, late: Container[Sequence]
) -> tuple[StepPlan, list[Sequence]]:
    spans: list[TokenSpan] = []
    rows, history, draws = array("i"), array("i"), bytearray()
    owners: list[Sequence] = []
    biases: list[tuple[int, float]] = []
    masks: list[NDArray[np.uint32]] = []
    return_logits, start = False, 0

    for sequence, count in chunks:
        tokens, first, stop = sequence.tokens, sequence.cached, sequence.cached + count
        if drafted := drafts.get(sequence, ()):
            tokens = tokens + array("i", drafted)
        spans.append(TokenSpan(sequence, first, tokens[first : stop + len(drafted)]))
        # Position p is scored or chosen by the logits of the token before it, at row p + shift.
        shift, start = start - first - 1, start + count + len(drafted)
        if sequence.draw and stop == len(tokens):
            rows.append(stop + shift)
            owners.append(sequence)
            draws += sequence.draw
            pack_int_into(draws, POSITION_FROM_END, stop)
            continue

        resolved, prompt = sequence.request.resolved, len(sequence.request.prompt_tokens)
        if sequence.unscored:
            for position in range(max(sequence.unscored, first + 1), min(stop + 1, prompt)):
                rows.append(position + shift)
                owners.append(sequence)
                target = tokens[position]
                draws += pack_draw(0, position, target, resolved.prompt_logprobs, *UNPROCESSED)
            return_logits |= bool(resolved.prompt_logprobs_mode)
        if stop < len(sequence.tokens):
            continue

        base, mask, ready = len(history), -1, sequence not in late
        if resolved.penalised:
            history += tokens
        if ready and sequence.mask is not None:
            mask = len(masks)
            masks.append(sequence.mask)
        if resolved.logprobs_mode:
            return_logits = True
        for position in range(stop, len(tokens) + 1):
            seen = (base, base + prompt, base + position) if resolved.penalised else (0, 0, 0)
            biased = (0, 0)
            if ready and resolved.biased:
                own = resolved.biases(tokens[:position], prompt, sequence.must_end)
                biased = (len(biases), len(biases) + len(own))
                biases += own.items()
            rows.append(position + shift)
            owners.append(sequence)
            columns = (resolved.logprobs, *resolved.draw_params, *seen, *biased, mask)
            draws += pack_draw(sequence.seed, position, NO_TOKEN, *columns)
        varies = resolved.penalised or resolved.biased or resolved.logprobs_mode
        if not varies and sequence.mask is None:
            sequence.draw = bytes(draws[-DRAW.itemsize :])

    batch = batch_of(spans, block_size)
    plan = StepPlan(
        batch,
        np.ndarray(len(rows), INT, rows),
        np.ndarray(len(rows), DRAW, draws),
        np.ndarray(len(history), INT, history) if history else NO_HISTORY,
        np.array(biases, BIAS) if biases else NO_BIASES,
        np.stack(masks) if masks else NO_MASKS,
        return_logits,
    )
    return plan, owners
