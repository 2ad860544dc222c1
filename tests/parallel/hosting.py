"""One run through all that a runner hosts on its ranks, whichever executor starts them."""

import psutil

from core.executor.hosted_model import Draft
from tests.executor.hosting import (
    PIXELS,
    PROMPT,
    WIDTH,
    assert_as_equations,
    assert_encodes,
    changed,
    decoder,
    logits,
    moved,
    plan_of,
    start,
    tower,
)

GRAPH = decoder()


def check_hosting(**options):
    vision, children = tower(), set(psutil.Process().children())
    runner = start(GRAPH, draft=Draft(GRAPH), tower=vision, **options)
    extra = PIXELS.reshape(-1, WIDTH)[: len(PROMPT)]
    assert_as_equations(logits(runner, extra=extra), GRAPH, extra=extra)

    last = moved(GRAPH.weights[-3:] + vision.graph.weights[:1])
    logits(runner, PROMPT[:-1])
    assert runner.replace_weights(last)
    collect = runner.begin(plan_of(PROMPT[-1:], len(PROMPT) - 1))
    assert_encodes(runner, changed(vision.graph, last))
    assert_as_equations(collect().logits, changed(GRAPH, last))

    runner.sleep()
    assert set(psutil.Process().children()) <= children
    runner.replace_weights(asleep := moved(GRAPH.weights[::2], 1))
    runner.wake_up()
    assert_as_equations(logits(runner), changed(GRAPH, last | asleep))
    every = moved(GRAPH.weights, 2)
    assert runner.replace_weights(every)
    assert_as_equations(logits(runner), changed(GRAPH, every))
    assert_as_equations(runner.begin_draft(plan_of())().logits, changed(GRAPH, every))
    assert_encodes(runner, changed(vision.graph, last))
    runner.close()
