"""`core.plugin.sample` for all rows at once, as pure functions that a device compiles one by one.

Each takes tensors of fixed sizes and returns new ones. None sorts, multiplies matrices, draws
random numbers or holds a NaN constant, and every integer stays exact in float32. `columns` is
[rows, fields] in float32, and holds the draws' parameters.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from core.plugin import DRAW_CHUNK, NO_TOKEN
from core.reference.sampling.selection import count_of, first_largest, largest, places, take

SHORTLIST = 64
"""A top-k up to this, and the top-p after it, are settled among so many tokens."""
PAGE = 20
"""How many of the likeliest tokens one call of `page` finds."""
LEAST_WEIGHT = 2.0**-60
"""Where the search for a threshold starts. No noise can lift such a weight above one of 1."""
HALVINGS, BISECTIONS = 6, 5
"""The halvings in a call of `bisect`, and its calls. Of the 30, 6 find the threshold's exponent and
24 its significand, which makes it exact.
"""
LOWEST = -(2.0**128 - 2.0**105)
"""Scores give -inf as this, the second lowest float32. XLA's `amax` makes -inf the lowest."""


def resolve(tokens: Tensor, drawn: Tensor) -> tuple[Tensor]:
    """Replace each placeholder by the token that the last step has `drawn`."""
    waited = drawn.clamp(min=0).index_select(0, (-tokens - 1).clamp(min=0))
    return (torch.where(tokens < 0, waited, tokens),)


def widen(logits: Tensor, rows: int) -> tuple[Tensor]:
    """The logits without NaN, in `rows` rows of whole chunks."""
    x = _ban(logits, logits != logits)
    x = functional.pad(x, (0, -x.shape[1] % DRAW_CHUNK), value=-math.inf)
    return (functional.pad(x, (0, 0, 0, rows - x.shape[0])),)


def mask(x: Tensor, allowed: Tensor, bits: Tensor) -> tuple[Tensor]:
    """`allowed` has a byte for every 8 tokens, and `bits` is the 8 powers of two."""
    return (_ban(x, ((allowed[:, :, None] & bits) == 0).reshape(x.shape)),)


def tally(
    table: Tensor, afresh: Tensor, rows: Tensor, tokens: Tensor, amounts: Tensor, drawn: Tensor
) -> tuple[Tensor]:
    """Add `amounts` to `table`, or to zeros of its shape if `afresh`."""
    index = rows, resolve(tokens, drawn)[0]
    return (table.masked_fill(afresh > 0, 0).index_put(index, amounts, accumulate=True),)


def edit(x: Tensor, table: Tensor, columns: Tensor) -> tuple[Tensor]:
    """Penalise the tokens that `table` has, add a multiple of it, and subtract a constant."""
    penalty, multiple, constant = _fields(columns)
    edited = torch.where(x > 0, x / penalty, x * penalty) + multiple * table - constant
    return (torch.where(table == 0, x, edited),)


def greedy(x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, unless `given`, and their logits. `given` may be longer than `x`."""
    peak = x.amax(-1, keepdim=True)
    shifted, first = x - peak, first_largest(x)[:, 0]
    hopeless = (shifted != shifted).any(-1) | (first == x.shape[1])  # No largest logit is finite.
    best = torch.where(given[: len(x)] < 0, first, given[: len(x)])
    return functional.pad(best.masked_fill(hopeless, NO_TOKEN), (0, len(given) - len(x))), peak


def weigh(x: Tensor, peak: Tensor, temperature: Tensor) -> tuple[Tensor]:
    """Weights up to exactly 1. Made once, so that every threshold meets the same roundings."""
    weights = torch.exp((x - peak) / temperature.masked_fill(temperature == 0, 1))
    return (weights.masked_fill(~(x < peak), 1),)  # Nor is one NaN, in a row that has no token.


def shortlist(weights: Tensor, floor: Tensor, columns: Tensor) -> tuple[Tensor]:
    """Raise `floor` to the least weight that top-k, and then top-p, keep. A top-k of 0 is off."""
    top_k, top_p = _fields(columns)
    top = largest(weights, SHORTLIST)[0]
    others = top[:, None, :].expand(-1, SHORTLIST, -1)
    above = others > top[:, :, None]
    by_count = _least(top, count_of(above) >= top_k).masked_fill(top_k == 0, 0)
    floor = torch.maximum(floor, by_count)
    mass = _mass(weights, floor) * top_p  # More tokens than the list has may tie at its end.
    by_mass = _least(top, others.masked_fill(~above, 0).sum(-1) >= mass)
    return (torch.maximum(floor, by_mass.masked_fill((top_k == 0) | (top_p >= 1), 0)),)


def goal(weights: Tensor, floor: Tensor, top_p: Tensor) -> tuple[Tensor]:
    """The mass that top-p keeps. It is 0 where `top_p` is, which `bisect` takes for off."""
    return (_mass(weights, floor) * top_p,)


def bisect(
    weights: Tensor, low: Tensor, high: Tensor, wanted: Tensor, least: Tensor
) -> tuple[Tensor, Tensor]:
    """Narrow down the highest threshold that keeps the `wanted` amount; `high` keeps too little.

    A token amounts to its weight, or to `least` if that is more: 1 counts tokens, 0 their mass.
    """
    amounts = torch.maximum(weights, least)
    for _ in range(HALVINGS):
        middle = torch.where(high > 2 * low, low.sqrt() * high.sqrt(), (low + high) * 0.5)
        kept = amounts.masked_fill(weights < middle, 0).sum(-1, keepdim=True)
        enough = (kept >= wanted) & (wanted > 0)
        low, high = torch.where(enough, middle, low), torch.where(enough, high, middle)
    return low, high


def pick(
    weights: Tensor, floor: Tensor, temperature: Tensor, noise: Tensor, tokens: Tensor
) -> tuple[Tensor]:
    """Gumbel-max over chunks, then within the chunk that won. Other rows keep their `tokens`."""
    rows = len(weights)
    chunks = weights.reshape(rows, -1, DRAW_CHUNK)
    count = chunks.shape[1]
    sums = chunks.masked_fill(chunks < floor[:, :, None], 0).sum(-1)
    chunk = first_largest(_scores(sums, sums == 0, noise[:, :count])).clamp(max=count - 1)
    within = take(chunks, chunk)
    drawn = chunk * DRAW_CHUNK + first_largest(_scores(within, within < floor, noise[:, count:]))
    settled = (temperature[:, 0] == 0) | (tokens[:rows] < 0)
    own = torch.where(settled, tokens[:rows], drawn[:, 0])
    return (functional.pad(own, (0, len(tokens) - rows)),)


def score(x: Tensor, tokens: Tensor) -> tuple[Tensor]:
    """Columns: the token's logit and rank, the largest logit, and the log of the weights' sum."""
    x, index, token = x.clamp(min=LOWEST), places(x.shape[1], x), tokens[: len(x), None]
    own = _ban(x, index != token).amax(-1, keepdim=True)
    rank = 1 + count_of(torch.where(index < token, x >= own, x > own))
    peak = x.amax(-1, keepdim=True)
    total = torch.exp(x - peak).sum(-1, keepdim=True)
    return (torch.cat([own, rank[:, None], peak, total.log()], 1),)


def page(x: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, then the ids, of the likeliest tokens after `last`; and the last of those.

    `last` is a logit and an id.
    """
    x, (logit, token) = x.clamp(min=LOWEST), _fields(last)
    passed = torch.where(places(x.shape[1], x).float() <= token, x >= logit, x > logit)
    values, indices = largest(_ban(x, passed), PAGE)
    tokens, logit = indices.float(), values.amin(-1, keepdim=True)
    token = tokens.masked_fill(values != logit, 0).amax(-1, keepdim=True)
    return torch.cat([values, tokens], 1), torch.cat([logit, token], 1)


def _ban(x: Tensor, banned: Tensor) -> Tensor:
    """`masked_fill` would give XLA the infinity in float64."""
    return torch.where(banned, x.new_full((1,), -math.inf), x)


def _fields(columns: Tensor) -> list[Tensor]:
    return [columns[:, i : i + 1] for i in range(columns.shape[1])]


def _mass(weights: Tensor, floor: Tensor) -> Tensor:
    return weights.masked_fill(weights < floor, 0).sum(-1, keepdim=True)


def _least(weights: Tensor, dropped: Tensor) -> Tensor:
    return weights.masked_fill(dropped, 1).amin(-1, keepdim=True)


def _scores(weights: Tensor, dropped: Tensor, noise: Tensor) -> Tensor:
    return _ban(weights.log() + noise, dropped)
