"""A worker's life cycle, from construction to close, in every order that core may use."""

from __future__ import annotations

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from typing import Any

import numpy as np

from core.executor.buckets import pad_to_bucket
from core.plugin import StepPlan
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, as_failure, expect
from core.testing.conformance.device import Device
from core.testing.conformance.draws import Draw, with_draws
from core.testing.conformance.graphs import Graphs
from core.weights.dtypes import itemsize

group = CheckGroup("lifecycle")


def _bench(device: Device, about: str, seed: int = 0) -> Bench:
    return Bench(device, Graphs(seed).layers(device.head_size()), about)


def _arrays(plan: StepPlan) -> dict[str, Any]:
    values = {f"plan.{each.name}": getattr(plan, each.name) for each in fields(plan)}
    for each in fields(plan.batch):
        values[f"plan.batch.{each.name}"] = getattr(plan.batch, each.name)
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


@group.check()
def memory(device: Device) -> None:
    with contextlib.closing(device.worker()) as worker:
        found = worker.memory()
    expect(
        0 < found.free <= found.total and found.total >= 1 << 24,
        f"memory() gave {found}; both are in bytes, with 0 < free <= total",
    )


@group.check()
def footprint(device: Device) -> None:
    with _bench(device, "a model") as bench:
        found, graph, settings = bench.footprint, bench.graph, bench.settings
    size = itemsize(settings.dtype)
    weights = size * sum(weight.size for weight in graph.weights)
    widths = sum(op.kv_heads * op.head_size for op in graph.attentions.values())
    block = 2 * size * widths * settings.block_size
    # The bounds leave room for compressed weights, and for a cache padded to a device's tiles.
    expect(
        found.fixed >= weights // 2,
        f"Footprint.fixed is {found.fixed:,} bytes, but the weights alone take {weights:,}",
    )
    expect(
        block <= found.per_block <= 64 * block,
        f"Footprint.per_block is {found.per_block:,} bytes, but one block's keys and values, "
        f"over all layers, take {block:,}",
    )


@group.check(stage=("new", "loaded", "started", "stepping"))
def close(device: Device, stage: str) -> None:
    with _bench(device, "a model") as bench:
        plan = pad_to_bucket(bench.plan([bench.sequence(1).chunk(1)]), bench.settings.shapes)
    worker = device.worker()
    try:
        if stage != "new":
            worker.load(bench.graph, bench.settings)
        if stage in ("started", "stepping"):
            worker.start(int(plan.batch.block_table.max()) + 1)
        if stage == "stepping":
            worker.step(plan)
    finally:
        for time in "first", "second":
            with as_failure(f"The {time} close() of a worker that is {stage}"):
                worker.close()
    with _bench(device, "a model, after another worker was closed,") as bench:
        bench.finish(bench.sequence(5))


@group.check()
def highest_block(device: Device) -> None:
    about = "a model, on the highest block id of the cache that start() made,"
    with _bench(device, about) as bench:
        bench.free.sort(reverse=True)
        bench.finish(bench.sequence(bench.settings.block_size))


@group.check()
def two_workers(device: Device) -> None:
    about = "one of two workers, which must share no state,"
    with _bench(device, about) as first, _bench(device, about, seed=1) as second:
        ours, theirs = first.sequence(30), second.sequence(30)
        for count in 20, 1, 1:
            first.advance({ours: count})
            second.advance({theirs: count})
        first.close()
        second.finish(theirs)


@group.check()
def uncollected_step(device: Device) -> None:
    """An interrupt can come between starting a step and waiting for it."""
    with _bench(device, "a model, after a step whose result was never collected,") as bench:
        abandoned, kept = bench.sequence(9), bench.sequence(9)
        for sequence in abandoned, kept:
            bench.worker.step(pad_to_bucket(bench.plan([sequence.chunk(1)]), bench.settings.shapes))
        bench.finish(kept)


@group.check()
def step_without_rows(device: Device) -> None:
    """No logits are wanted from the early chunks of a long prompt."""
    with _bench(device, "a model, around steps that request no logits,") as bench:
        sequence, count = bench.sequence(20), min(7, bench.settings.max_num_batched_tokens)
        bench.step({sequence: count}, rows=[])
        bench.step({sequence: count}, rows=[count - 1])
        bench.finish(sequence)


@group.check()
def plan_is_unchanged(device: Device) -> None:
    draw = Draw(temperature=0.7, top_k=5, logprobs=2, repetition_penalty=1.5, output=[9, 3, 9])
    draw.biases, draw.allowed = {8: 1.0, 2: -1.0}, range(30)
    with Bench(device, Graphs().layers(device.head_size()), "a model", draws=True) as bench:
        chunk = bench.sequence(5).chunk(bench.settings.max_num_batched_tokens)
        plan = bench.plan([chunk], rows=[len(chunk.tokens) - 1])
        plan = with_draws(plan, [draw], bench.graph.output.width)
        plan = pad_to_bucket(plan, bench.settings.shapes)
        before = copy.deepcopy(_arrays(plan))
        bench.worker.step(plan)()
    for name, after in _arrays(plan).items():
        expect(
            after.tobytes() == before[name].tobytes(),
            f"step() changed {name}, which belongs to core; work on a copy",
        )


@group.check()
def steps_from_other_threads(device: Device) -> None:
    about = "a model, run from a thread other than the one that loaded it,"
    with _bench(device, about) as bench, ThreadPoolExecutor(1) as other:
        sequence = bench.sequence(12)
        other.submit(bench.advance, {sequence: 7}).result()
        bench.advance({sequence: 1})
        other.submit(bench.finish, sequence).result()
