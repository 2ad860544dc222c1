"""Async scheduling: a step starts before the previous one is collected, and uses its tokens."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from core.graph import functions as f
from core.plugin import NO_TOKEN, Node, StepPlan, StepResult, Weight
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, as_failure, expect
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.draws import Draw, with_draws
from core.testing.harness import Chunk, table

group = CheckGroup("overlap")

VOCABULARY = 50
DEAD_END = 49
"""All logits after this token are NaN."""
MANY = 1030
HIGH_ID = 2**17 + 1


def _counting() -> Node:
    """A model whose likeliest token after t is t + 1, and whose second likeliest t + 2."""
    same = np.eye(VOCABULARY)
    logits = 4 * np.roll(same, 1, 1) + 3 * np.roll(same, 2, 1)
    logits[DEAD_END] = np.nan
    return table(logits)


def _bench(device: Device, model: Callable[[], Node] = _counting, **limits: Any) -> Bench:
    if not device.capabilities.overlaps:
        raise Skip("overlaps is not declared")
    return Bench(device, model(), "overlapping steps", context=16, draws=True, **limits)


def _redrawing(device: Device) -> Bench:
    bench = _bench(device)
    if not bench.redraws:
        bench.close()
        raise Skip("the worker has no redraw")
    return bench


def _plan(bench: Bench, tokens: list[list[int]], draws: list[Draw] | None) -> StepPlan:
    """A step with a sequence for each list of tokens, sampling after each last token."""
    chunks = [Chunk(some, [block]) for block, some in enumerate(tokens, 1)]
    plan = bench.plan(chunks, (np.cumsum([len(some) for some in tokens]) - 1).tolist())
    return with_draws(plan, draws or [Draw()] * len(tokens), bench.graph.output.width)


def _begin(
    bench: Bench, tokens: list[list[int]], draws: list[Draw] | None = None, logits: bool = False
) -> Callable[[], StepResult]:
    with as_failure("Starting a step before the previous one was collected"):
        return bench.begin(replace(_plan(bench, tokens, draws), return_logits=logits))


def _redraw(
    bench: Bench, tokens: list[list[int]], draws: list[Draw], logits: bool = False
) -> Callable[[], StepResult]:
    with as_failure("Drawing again for the step begun last"):
        return bench.redraw(replace(_plan(bench, tokens, draws), return_logits=logits))


def _expect(collect: Callable[[], StepResult], wanted: list[int], rule: str) -> StepResult:
    with as_failure("Collecting a step after the next one had started"):
        result = collect()
    found = result.tokens.tolist()
    expect(found == wanted, f"{rule}, but a step gave {found!s:.200} instead of {wanted!s:.200}")
    return result


@group.check()
def results_stay_apart(device: Device) -> None:
    rule = "A result must not be overwritten by the step that begins after it"
    with _bench(device) as bench:
        for draw in Draw(), Draw(logprobs=1):
            in_flight = []
            for token in range(0, 20, 5):
                in_flight.append((token, _begin(bench, [[token]], [draw], draw.logprobs > 0)))
                if len(in_flight) < 2:
                    continue
                earlier, collect = in_flight.pop(0)
                result = _expect(collect, [earlier + 1], rule)
                if draw.logprobs > 0:
                    best = -1 if result.logits is None else result.logits.argmax()
                    top = -1 if result.scores is None else result.scores.top_tokens[0, 0]
                    expect(best == top == earlier + 1, f"{rule}, but its logits or logprobs were")
            in_flight[0][1]()


@group.check()
def references(device: Device) -> None:
    """Sequences are reordered and finish, and steps switch between prefill and decode."""
    rule = "Token id -1 - i stands for the token that draw i of the previous step sampled"
    with _bench(device) as bench:
        count = min(bench.settings.max_num_seqs, 3)
        steps = [[[0, 5]], [[-1], [20], [30]][:count], *[[[-i] for i in range(count, 0, -1)]] * 2]
        if device.mixes_batches and count > 1:
            steps.append([[-count], [40, 41], [-1]][:count])
        drawn: list[int] = []
        earlier = None
        for step in [*steps, [[-1]]]:
            later = _begin(bench, step)
            if earlier:
                _expect(earlier, drawn, rule)
            earlier = later
            drawn = [(some[-1] if some[-1] >= 0 else drawn[-1 - some[-1]]) + 1 for some in step]
        _expect(later, drawn, rule)


@group.check()
def references_in_history(device: Device) -> None:
    with _bench(device) as bench:
        first = _begin(bench, [[7]])
        second = _begin(bench, [[7]], [Draw(presence_penalty=2, output=[30, -1])])
        rule = "In plan.history too, -1 - i stands for draw i of the previous step"
        _expect(first, [8], rule)
        _expect(second, [9], rule)


@group.check()
def reference_to_no_token(device: Device) -> None:
    with _bench(device) as bench:
        first, second = _begin(bench, [[DEAD_END]]), _begin(bench, [[-1]])
        rule = "A reference to a draw that gave NO_TOKEN stands for token 0"
        _expect(first, [NO_TOKEN], rule)
        _expect(second, [1], rule)


@group.check()
def many_references(device: Device) -> None:
    with _bench(device, sequences=MANY, tokens=MANY, room=MANY) as bench:
        tokens = [each % 47 for each in range(bench.settings.max_num_seqs)]
        first = _begin(bench, [[token] for token in tokens])
        second = _begin(bench, [[-len(tokens) + i] for i in range(len(tokens))])
        rule = f"A reference reaches each of {len(tokens)} draws"
        _expect(first, [token + 1 for token in tokens], rule)
        _expect(second, [token + 2 for token in tokens[::-1]], rule)


@group.check()
def reference_to_a_high_id(device: Device) -> None:
    def model() -> Node:
        """`HIGH_ID` follows any token but itself, after which comes token 7."""
        kinds, head = np.zeros((2, HIGH_ID + 1, 8))
        kinds[:HIGH_ID, 0] = kinds[HIGH_ID, 1] = head[HIGH_ID, 0] = head[7, 1] = 1
        return f.linear(f.pick(table(kinds)), Weight.from_array("head", head))

    with _bench(device, model, sequences=1) as bench:
        first, second = _begin(bench, [[3]]), _begin(bench, [[-1]])
        rule = "A token id keeps all its bits on the way to the next step"
        _expect(first, [HIGH_ID], rule)
        _expect(second, [7], rule)


@group.check()
def abandoned_steps(device: Device) -> None:
    """After an interrupt, core starts afresh and never collects the steps that were in flight."""
    with _bench(device) as bench:
        for token in range(5):
            _begin(bench, [[token]])
        _expect(_begin(bench, [[-1]]), [6], "Earlier steps need not be collected")


@group.check()
def redraw(device: Device) -> None:
    """Core's order: begin a step, collect the one before it, redraw, and begin the next."""
    rule = "The tokens of a redraw replace the step's, also for the next step's references"
    with _redrawing(device) as bench:
        count = min(bench.settings.max_num_seqs, 3)
        drawn = [1, 11, 21][:count]
        earlier = _begin(bench, [[token - 1] for token in drawn])
        step = [[-i] for i in range(count, 0, -1)]
        for turn in range(6):
            later = _begin(bench, step)
            _expect(earlier, drawn, rule)
            skips = [turn != 3 and (turn + row) % 3 != 2 for row in range(count)]
            drawn = [token + 1 + skip for token, skip in zip(drawn[::-1], skips, strict=True)]
            draws = [
                Draw(allowed=[0, token]) if skip else Draw()
                for token, skip in zip(drawn, skips, strict=True)
            ]
            earlier = _redraw(bench, step, draws) if any(skips) else later
        _expect(earlier, drawn, rule)


@group.check()
def redraw_from_raw_logits(device: Device) -> None:
    """Whatever the step's own draws were, a redraw gives what a step with its draws would."""
    penalised = Draw(presence_penalty=2, output=[8])
    pairs = [
        (Draw(), Draw(allowed=[9, 30], logprobs=2)),
        (Draw(), Draw(biases={8: -np.inf})),
        (Draw(), penalised),
        (Draw(), Draw(temperature=4, top_k=20, seed=5, position=9, logprobs=0)),
        (Draw(allowed=[30], logprobs=1), Draw()),
        (Draw(biases={30: 9}), Draw(logprobs=2)),
        (penalised, Draw(logprobs=2)),
    ]
    with _redrawing(device) as bench:
        for tokens in [[7]], [[3, 4, 7]]:
            for (first, second), logits in itertools.product(pairs, (False, True)):
                rule = f"After {first}, a redraw with {second} starts from the raw logits"
                wanted = copy.deepcopy(_begin(bench, tokens, [second], logits)())
                _begin(bench, tokens, [first], logits)
                collect = _redraw(bench, tokens, [second], logits)
                following = _begin(bench, [[20]], [Draw(logprobs=2)], logits)
                found = _expect(collect, wanted.tokens.tolist(), rule)
                ours, theirs = (_numbers(each, second.logprobs) for each in (found, wanted))
                agree = len(ours) == len(theirs) and np.allclose(ours, theirs, atol=1e-3)
                expect(agree, f"{rule}, but its logprobs or logits were not those of such a step")
                following()


def _numbers(result: StepResult, logprobs: int) -> list[float]:
    """What a result holds for its only draw, beside the token."""
    numbers = [] if result.logits is None else [*result.logits[0]]
    if logprobs >= 0 and (scores := result.scores):
        top = *scores.top_tokens[0, :logprobs], *scores.top_logprobs[0, :logprobs]
        numbers += [scores.logprobs[0], scores.ranks[0], *top]
    return numbers
