"""One step's work and its result: plain numpy data, so workers keep no state about requests."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

SPARE_BLOCK = 0
"""No sequence owns this block. Padding and freed entries point at it. Treat it as unwritten."""

SPARE_SLOT = 0
"""No sequence owns this slot of recurrent state. Padding may write finite values to it."""

NO_TOKEN = -1
"""In `DRAW["token"]`: sample a token. In `StepResult.tokens`: no token had a finite logit."""

DRAW = np.dtype(
    [
        ("seed", "<u8"),
        ("position", "<i4"),  # The position of the token that is sampled or scored.
        ("token", "<i4"),  # The token whose logprob is wanted, or NO_TOKEN to sample.
        ("logprobs", "<i4"),  # How many top logprobs to report; -1 for no logprobs at all.
        ("temperature", "<f4"),  # 0 is greedy.
        ("top_p", "<f4"),
        ("min_p", "<f4"),
        ("top_k", "<i4"),  # 0 is off; otherwise below the size of the vocabulary.
        ("repetition_penalty", "<f4"),
        ("frequency_penalty", "<f4"),
        ("presence_penalty", "<f4"),
        ("history_start", "<i4"),  # history[history_start:output_start] is the prompt,
        ("output_start", "<i4"),  # and history[output_start:history_stop] the output so far.
        ("history_stop", "<i4"),
        ("bias_start", "<i4"),  # biases[bias_start:bias_stop] names a token at most once.
        ("bias_stop", "<i4"),
        ("mask", "<i4"),  # A row of `StepPlan.masks`, or -1 for no mask.
    ]
)
"""A draw: the sampling parameters for one row of logits. New fields are only ever appended."""

BIAS = np.dtype([("token", "<i4"), ("value", "<f4")])


class Shape(NamedTuple):
    """The sizes to which a step is padded for a worker with static shapes."""

    sequences: int
    tokens: int
    blocks: int
    """The width of the block table."""
    rows: int
    total_blocks: int = 0
    """With `Buckets.summed_context`, the most blocks that a decode step reads in total."""


@dataclass(slots=True)
class Batch:
    """The tokens of a step, sequence after sequence.

    When padded to `shape`, the extra sequences are empty, and the extra tokens, those from
    `starts[-1]` on, belong to none.
    """

    tokens: Ints
    """For a worker that `overlaps`, `-1 - i` stands for the token that draw i of the previous
    step samples, here and in `StepPlan.history`. If that is NO_TOKEN, use token 0.
    """
    starts: Ints
    """[sequences + 1]: sequence s has `tokens[starts[s]:starts[s + 1]]`."""
    cached: Ints
    """[sequences]: how many tokens of each sequence are already in the KV cache."""
    block_table: Ints
    """[sequences, blocks], padded with SPARE_BLOCK. Slots not yet written may hold NaN."""
    block_size: int
    shape: Shape | None = None
    window_tables: Mapping[int, Ints] | None = None
    """By window, a table like `block_table` into that group's own pool. Entries that lie wholly
    behind the window of a sequence's first new token may be SPARE_BLOCK.
    """
    state_slots: Ints | None = None
    """[sequences, 2]: the slot of recurrent state to read, and the one to write, which may be the
    same. A sequence with nothing cached starts from zeros, whatever its slot holds.
    """

    def for_window(self, window: int | None) -> Batch:
        """The batch as layers with this window see it: with their table as `block_table`."""
        if window is None or not self.window_tables or window not in self.window_tables:
            return self
        return replace(self, block_table=self.window_tables[window], window_tables=None)

    def positions(self) -> Ints:
        """Each token's position in its sequence; 0 for padding."""
        positions = np.zeros(len(self.tokens), np.int32)
        shifts = np.repeat(self.cached - self.starts[:-1], np.diff(self.starts))
        positions[: len(shifts)] = np.arange(len(shifts)) + shifts
        return positions

    def slots(self) -> Ints:
        """Where each token's key and value go, as `block * block_size + offset`."""
        slots = np.full(len(self.tokens), SPARE_BLOCK * self.block_size, np.int32)
        owners = np.repeat(np.arange(len(self.cached)), np.diff(self.starts))
        block, offset = np.divmod(self.positions()[: len(owners)], self.block_size)
        slots[: len(owners)] = self.block_table[owners, block] * self.block_size + offset
        return slots


@dataclass(slots=True)
class StepPlan:
    batch: Batch
    rows: Ints
    """The indices in `batch.tokens` that need logits: one for each draw, then any padding."""
    draws: NDArray[Any]
    """An array of dtype DRAW."""
    history: Ints
    biases: NDArray[Any]
    """Logit biases, of dtype BIAS. A value of -inf bans the token."""
    masks: NDArray[np.uint32]
    """[masks, ceil(vocabulary / 32)]: token t is allowed if bit `t % 32` of word `t // 32` is."""
    return_logits: bool = False
    inputs: Mapping[str, Floats] | None = None
    """Values for `Graph.inputs`, each [tokens, width], unpadded. Any that is absent is zeros."""


@dataclass(slots=True)
class Scores:
    """Logprobs from the raw logits. Core reads only the entries that a draw asks for."""

    logprobs: Floats
    """[draws]: the logprob of the sampled or scored token."""
    ranks: Ints
    """[draws]: that token's rank, from 1. In a tie, the lower token id ranks first."""
    top_tokens: Ints
    """[draws, the most that any draw asks for], likeliest first."""
    top_logprobs: Floats


@dataclass(slots=True)
class StepResult:
    tokens: Ints
    """[draws]: the sampled or scored token of each draw."""
    scores: Scores | None = None
    logits: Floats | None = None
    """[draws, width of the graph's output], the raw logits, if `StepPlan.return_logits` is set."""
    compilations: int = 0
    """How many graphs had to be compiled for this step. After warm-up, core reports any."""
    outputs: Mapping[str, Floats] | None = None
    """The values of `Graph.outputs`, with a row for each token, or for each draw if picked."""


def blank_scores(draws: NDArray[Any]) -> Scores | None:
    """Zeroed `Scores` to fill in, or None if no draw asks for logprobs."""
    most = max(draws["logprobs"].tolist(), default=-1)
    if most < 0:
        return None
    rows, top = len(draws), (len(draws), most)
    return Scores(
        np.zeros(rows, np.float32),
        np.zeros(rows, np.int32),
        np.zeros(top, np.int32),
        np.zeros(top, np.float32),
    )


def greedy_plan(batch: Batch, rows: Ints) -> StepPlan:
    """A plan that takes the likeliest token of each row."""
    draws = np.zeros(len(rows), DRAW)
    draws["token"], draws["logprobs"], draws["mask"] = NO_TOKEN, -1, -1
    draws["top_p"] = draws["repetition_penalty"] = 1
    nothing = np.zeros(0, np.int32), np.zeros(0, BIAS), np.zeros((0, 0), np.uint32)
    return StepPlan(batch, rows, draws, *nothing)
