"""Common attention bugs, so that a failure can name its likely cause."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from core.plugin import Attention, Graph
from core.testing.conformance.maths import TOLERANCES, Array, Attend, attend, errors, evaluate


def diagnose(
    graph: Graph, tokens: list[int], positions: Array, actual: Array, tolerance: float
) -> str | None:
    """A mistake that would give `actual` at these positions of the sequence, if one is known."""
    tokens = tokens[: positions.max() + 1]
    # At either end, a wrong mask may reach slots whose contents are unknown.
    inner = slice(1, -1) if len(positions) > 2 else slice(None)
    off_by = errors(actual, evaluate(graph, tokens)[positions])
    if off_by[inner].max() > tolerance:
        for op in graph.attentions.values():
            for mistake, attention in _attention_bugs(op, len(tokens)):
                mistaken = evaluate(graph, tokens, attention)[positions]
                if errors(actual, mistaken)[inner].max() <= tolerance:
                    return mistake
    if off_by.max() <= TOLERANCES["bfloat16"]:
        return "the op is approximated, or computed in lower precision than the requested dtype"
    return None


def _attention_bugs(op: Attention, length: int) -> Iterator[tuple[str, Attend]]:
    """Each bug's description, and an attention that has it on a sequence of `length` tokens."""

    def seeing(nearest: int, stop: int) -> Attend:
        return partial(attend, distances=range(nearest, stop))

    def scaled(scale: float) -> Attend:
        return lambda op, q, k, v: attend(replace(op, scale=scale), q, k, v)

    reach = op.window or length
    yield "the causal mask is off by one, showing the next token", seeing(-1, reach)
    yield "the causal mask is off by one, hiding the token itself", seeing(1, reach)
    yield "there is no causal mask", seeing(-length, reach)
    if op.window:
        yield "the window is ignored", seeing(0, length)
        yield "the window is one too wide", seeing(0, reach + 1)
        yield "the window is one too narrow", seeing(0, reach - 1)
    interleaved = partial(attend, kv_head=np.arange(op.heads) % op.kv_heads)
    yield "head h reads KV head h % kv_heads, instead of h // (heads // kv_heads)", interleaved
    yield "op.scale is ignored in favour of head_size ** -0.5", scaled(op.head_size**-0.5)
    yield "the scores are not scaled", scaled(1)
    yield "the KV cache is read before it is written", lambda op, q, k, v: attend(op, q, k, 0 * v)
