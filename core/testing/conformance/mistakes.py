"""Common bugs, each as wrong equations, so that a failure can name the one that it matches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from core.graph import functions as f
from core.graph import ops
from core.graph.rewrites import with_ops
from core.plugin import Attention, Graph, LayerNorm, RmsNorm, Rope
from core.testing.conformance.maths import (
    TOLERANCES,
    Array,
    Equations,
    attend,
    errors,
    evaluate,
    rotate,
)
from core.testing.conformance.sequence import BenchSeq

LOW_PRECISION = "the op is approximated, or computed in lower precision than the requested dtype"
NOT_FINITE = "an overflow, as of exp, or a product of 0 and a NaN that should not be read"


class Run(NamedTuple):
    """The arguments of `evaluate`."""

    graph: Graph
    tokens: Any
    named: dict[str, Array]
    positions: Array
    instead: Equations | None = None


Mistakes = Iterator[tuple[str, Run]]


def diagnose(
    graph: Graph,
    sequence: BenchSeq,
    rows: Array,
    actual: Array,
    tolerance: float,
    suspect: str | None = None,
) -> str | None:
    """A mistake that would give `actual` at these rows of the sequence, or else the `suspect`."""
    stop = len(sequence.tokens) if graph.is_encoder else rows.max() + 1
    named = {label: values[:stop] for label, values in sequence.named.items()}
    run = Run(graph, np.array(sequence.tokens[:stop]), named, sequence.positions[:stop])
    # At either end, a wrong mask may reach slots whose contents are unknown.
    inner = slice(1, -1) if len(rows) > 2 else slice(None)
    off_by = errors(actual, sequence.expected[rows])
    if off_by[inner].max() <= tolerance:
        inner = slice(None)
    for kind in _masks_and_heads, _rotations, _overflows, _narrow_indices, _lost_fields:
        for mistake, wrong in kind(run):
            # A field that is changed alone may not fit the op's other fields or its inputs.
            with contextlib.suppress(ValueError, IndexError), np.errstate(all="ignore"):
                if errors(actual, evaluate(*wrong)[rows])[inner].max() <= tolerance:
                    return mistake
    if suspect:
        return suspect
    if not np.isfinite(actual).all():
        return NOT_FINITE
    return LOW_PRECISION if off_by.max() <= TOLERANCES["bfloat16"] else None


def _ops_of(run: Run, *kinds: type[ops.Op]) -> list[Any]:
    return list(dict.fromkeys(node.op for node in run.graph.nodes if isinstance(node.op, kinds)))


def _powers_of_two(most: int) -> list[int]:
    """The sizes at which a table or a loop may end too soon, largest first."""
    return [1 << bits for bits in range(int(most).bit_length() - 1, 7, -1)]


def _masks_and_heads(run: Run) -> Mistakes:
    def using(attention: Callable[..., Array] = attend, **wrong: Any) -> Run:
        return run._replace(instead={Attention: partial(attention, **wrong)})

    def seeing(nearest: int, stop: int) -> Run:
        return using(distances=range(nearest, stop))

    def scaled(scale: float) -> Run:
        return using(lambda op, *rest: attend(replace(op, scale=scale), *rest))

    length = run.positions[-1] + 1
    for op in _ops_of(run, Attention):
        reach = op.window or length
        yield "the causal mask is off by one, showing the next token", seeing(-1, reach)
        yield "the causal mask is off by one, hiding the token itself", seeing(1, reach)
        yield "there is no causal mask", seeing(-length, reach)
        if op.window:
            yield "the window is ignored", seeing(0, length)
            yield "the window is one too wide", seeing(0, reach + 1)
            yield "the window is one too narrow", seeing(0, reach - 1)
        interleaved = using(kv_head=np.arange(op.heads) % op.kv_heads)
        yield "head h reads KV head h % kv_heads, instead of h // (heads // kv_heads)", interleaved
        yield "op.scale is ignored in favour of head_size ** -0.5", scaled(op.head_size**-0.5)
        yield "the scores are not scaled", scaled(1)
        unwritten = using(lambda op, positions, q, k, v: attend(op, positions, q, k, 0 * v))
        yield "the KV cache is read before it is written", unwritten
        for size in _powers_of_two(min(reach, length) - 1):
            yield f"attention sees only the last {size:,} tokens or so", seeing(0, size)
            yield f"attention sees only the first {size:,} tokens or so", using(stop=size)


def _rotations(run: Run) -> Mistakes:
    def interleaved(op: Rope, positions: Array, x: Array) -> Array:
        order, turned = np.arange(x.shape[1]).reshape(-1, op.head_size), 2 * len(op.frequencies)
        order[:, :turned] = np.hstack([order[:, :turned:2], order[:, 1:turned:2]])
        return rotate(op, positions, x[:, order.ravel()])[:, order.ravel().argsort()]

    def coarse(rounding: Callable[[Array], Array], op: Rope, *rest: Array) -> Array:
        return rotate(replace(op, frequencies=tuple(rounding(np.array(op.frequencies)))), *rest)

    if not _ops_of(run, Rope):
        return
    wrong: dict[str, Callable[..., Array]] = {
        "rope is interleaved: it turns the pairs (2i, 2i + 1), instead of (i, i + n)": interleaved,
        "rope turns backwards": lambda op, positions, x: rotate(op, -positions, x),
        **{
            f"rope's frequencies are rounded to {dtype}": partial(coarse, rounding)
            for dtype, rounding in _ROUNDINGS.items()
        },
    }
    for mistake, rope in wrong.items():
        yield mistake, run._replace(instead={Rope: rope})


def _overflows(run: Run) -> Mistakes:
    def norm(op: RmsNorm | LayerNorm, positions: Array, x: Array) -> Array:
        runs = x.reshape(-1, op.weight.size)
        kept = np.where((runs * runs).max(1, keepdims=True) < np.finfo(np.float16).max, runs, 0)
        alone = Graph.ending_at(f.apply(op, f.named_input("x", x.shape[1])))
        return evaluate(alone, [0] * len(x), {"x": kept.reshape(x.shape)})

    if _ops_of(run, RmsNorm, LayerNorm):
        overflowing = run._replace(instead={RmsNorm: norm, LayerNorm: norm})
        yield "the norm's squares overflow float16; compute them in float32", overflowing


def _rounded(bits: int, x: Array) -> Array:
    fractions, exponents = np.frexp(x)
    rounded: Array = np.ldexp(np.round(np.ldexp(fractions, bits)), exponents - bits)
    return rounded


_ROUNDINGS = {"bfloat16": partial(_rounded, 8), "float16": partial(_rounded, 11)}


def _narrowed(indices: Array) -> Iterator[tuple[str, Array]]:
    """What becomes of large indices in too small a type, or too short a table."""
    for dtype, rounding in _ROUNDINGS.items():
        yield f"are rounded to {dtype}", rounding(indices).astype(int)
    yield "are held in 16 bits", indices.astype(np.uint16).astype(int)
    yield "are held in 16 bits", indices.astype(np.int16).astype(int)
    for size in _powers_of_two(indices.max()):
        yield f"wrap around at {size:,}", indices % size
        yield f"are capped at {size:,}", indices.clip(max=size - 1)


def _narrow_indices(run: Run) -> Mistakes:
    def turning_at(positions: Array) -> Run:
        return run._replace(instead={Rope: lambda op, _, x: rotate(op, positions, x)})

    for how, positions in _narrowed(run.positions):
        if (positions != run.positions).any():
            if _ops_of(run, Rope):
                yield f"rope's positions {how}", turning_at(positions)
            elif not run.graph.caches:
                yield f"positions {how}", run._replace(positions=positions)
    for how, tokens in _narrowed(run.tokens):
        if (tokens != run.tokens).any():
            yield f"token ids {how}", run._replace(tokens=tokens)


def _lost_fields(run: Run) -> Mistakes:
    """A field that is left at its default, or taken from another op of the same kind."""

    def setting(kind: type[ops.Op], field: str, value: Any) -> Run:
        def change(op: ops.Op) -> ops.Op:
            return ops.change_fields(op, {field: value}) if type(op) is kind else op

        return run._replace(graph=Graph.ending_at(with_ops(run.graph.output, change)))

    for kind in dict.fromkeys(type(node.op) for node in run.graph.nodes):
        alike = _ops_of(run, kind)
        for field in fields(alike[0]):
            values = list(dict.fromkeys(getattr(op, field.name) for op in alike))
            where = f"{kind.__name__}.{field.name}"
            if field.default is not MISSING and values != [field.default]:
                with contextlib.suppress(ValueError):  # The other fields may rule the default out.
                    yield f"{where} is ignored", setting(kind, field.name, field.default)
            if len(values) > 1 and field.name not in ops.weight_fields(alike[0]):
                shared = f"one {where}, or one table made from it, serves every such op of a graph"
                for value in values[0], values[-1]:
                    with contextlib.suppress(ValueError):
                        yield shared, setting(kind, field.name, value)
