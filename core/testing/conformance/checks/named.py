"""Named inputs and outputs: values that enter a step beside its tokens, or leave beside logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from core.graph import functions as f
from core.plugin import DType, StepPlan, Worker
from core.testing.conformance import maths
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.maths import Array
from core.testing.harness import table

group = CheckGroup("named")

WIDTH = 37
LARGE = 8200


def _plans(bench: Bench) -> list[StepPlan]:
    """A prefill that wants only some rows, and two decodes. Any static shape pads the first two."""
    settings = bench.settings
    count = min(11, settings.max_num_batched_tokens, settings.max_scored_rows)
    plans = [bench.plan([bench.sequence(count).chunk(count)], range(1, count, 3))]
    for sequences in min(3, settings.max_num_seqs), 1:
        plans.append(bench.plan([bench.sequence(1).chunk(1) for _ in range(sequences)]))
    return [replace(plan, return_logits=True) for plan in plans]


def _matches(bench: Bench, actual: Array | None, expected: Array) -> bool:
    if actual is None or actual.shape != expected.shape or actual.dtype != np.float32:
        return False
    return bool(maths.errors(actual, expected).max() <= maths.TOLERANCES[bench.settings.dtype])


def _inherits_the_ops(device: Device, worker: Worker) -> bool:
    """Whether `TorchWorker` declares these ops for a `step` that may be older than they are."""
    if not device.capabilities.runs_references:
        return False
    from core.reference import TorchWorker  # Imports torch.

    return (
        getattr(type(getattr(worker, "__wrapped__", worker)), "step", None) is not TorchWorker.step
    )


@group.check(dtype=DTYPES)
def inputs(device: Device, dtype: DType) -> None:
    """A later step leaves out an input, which must then be zeros and not what it was."""
    graphs = Graphs()
    rows = graphs.values(TOKENS, WIDTH)
    b = f.named_input("b", WIDTH)
    output = table(rows) + f.named_input("a", WIDTH) + (b + b)
    with Bench(device, output, "named inputs", dtype, sequences=4) as bench:
        prefill, decodes, decode = _plans(bench)
        for plan, labels in (prefill, "ba"), (decodes, "ab"), (decodes, "b"), (decode, ""):
            plain = rows[plan.batch.tokens]
            given = {label: graphs.values(*plain.shape) for label in labels}
            expected = plain + given.get("a", 0) + 2 * given.get("b", 0)
            logits = bench.run(replace(plan, inputs=given or None)).logits
            dropped = plan is prefill and _matches(bench, logits, plain[plan.rows])
            if dropped and _inherits_the_ops(device, bench.worker):
                raise Skip("the worker's own step drops StepPlan.inputs")
            expect(
                _matches(bench, logits, expected[plan.rows]),
                f"In {dtype}, a graph with the named inputs a and b is wrong in a step of "
                f"{len(plain)} tokens that gives {' and '.join(labels) or 'neither'}. An input has "
                "a row for each token, and is zeros if the plan lacks it",
            )


@group.check(dtype=DTYPES)
def outputs(device: Device, dtype: DType) -> None:
    _check_outputs(device, dtype, WIDTH, _plans, sequences=4)


@group.check(axis=("width", "tokens"))
def large_outputs(device: Device, axis: str) -> None:
    def full_step(bench: Bench) -> list[StepPlan]:
        count = min(bench.settings.max_num_batched_tokens, bench.settings.max_model_len)
        plan = bench.plan([bench.sequence(count).chunk(count)], [count - 1])
        return [replace(plan, return_logits=True)]

    width, tokens = (LARGE, 16) if axis == "width" else (WIDTH, LARGE)
    limits = {"context": tokens, "tokens": tokens, "sequences": 1, "room": 1}
    _check_outputs(device, device.dtype, width, full_step, **limits)


def _check_outputs(
    device: Device,
    dtype: DType,
    width: int,
    make_plans: Callable[[Bench], list[StepPlan]],
    **limits: Any,
) -> None:
    """Later nodes read each output, and so may be tempted to reuse its memory."""
    rows = Graphs().values(TOKENS, width)
    x = table(rows)
    every = f.named_output(x + x, "every")
    picked = f.named_output(f.pick(every + x), "picked")
    output = picked + picked
    with Bench(device, output, "named outputs", dtype, **limits) as bench:
        plans = make_plans(bench)
        results = [bench.run(plan) for plan in plans]  # A later step must not overwrite a result.
        if not any(each.outputs for each in results) and _inherits_the_ops(device, bench.worker):
            raise Skip("the worker's own step returns no StepResult.outputs")
        for plan, result in zip(plans, results, strict=True):
            plain, found = rows[plan.batch.tokens], result.outputs or {}
            for name, actual, expected, unit in (
                ("outputs['every']", found.get("every"), 2 * plain, "token"),
                ("outputs['picked']", found.get("picked"), 3 * plain[plan.rows], "draw"),
                ("logits", result.logits, 6 * plain[plan.rows], "draw"),
            ):
                given = "missing" if actual is None else f"{actual.dtype} {actual.shape}"
                expect(
                    _matches(bench, actual, expected),
                    f"In {dtype}, StepResult.{name} ({given}) is wrong. It must be float32 "
                    f"{expected.shape}, with the node's value for each {unit} and no padding",
                )
