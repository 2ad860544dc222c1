"""The kernels that multiply, on other tiles than their own: compiled at once, timed in turn."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.first_contact.facts import tuning_of
from benchmarks.first_contact.session import Session
from benchmarks.floors import BYTES_PER_VALUE, Work, step_work
from core.models import attention
from core.plugin import Attention, Batch, Experts, Graph, Linear, Settings, Weight
from core.reference import pack
from core.testing import ENCODINGS, random_quantized, table
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning

COMPILING = 0.55
"""The share of its time after which a job tries no further tile."""
TOLERANCE, BLOCK_SIZE = 0.03, 16
SIDES = {
    "decode": ((SMALLEST_DOT,), (64, 128, 32), (5, 3, 7)),
    "prefill": ((128, 64), (128, 64), (5, 3)),
    "product": ((64,), (64, 32, 128), (4, 3, 6)),
    "bulk": ((128, 64), (128, 256), (3, 4)),
}
"""For each tile of a `Tuning`, the rows, columns and stages to try, the likeliest first."""

Launch = Callable[[], Tensor]


class Problem(NamedTuple):
    launcher: Callable[[Tuning], Launch]
    work: Work
    by_torch: Launch | None = None


def _attention(
    session: Session, sequences: int, cached: int, new: int, invariant: bool = False
) -> Problem:
    """Llama 3 8B's heads."""
    from core_gpu_kernels.attention import PagedAttention

    op = Attention(*session.size((32, 8, 128), (2, 1, 16)), 128**-0.5)
    q, kv = (table(np.zeros((1, heads * op.head_size))) for heads in (op.heads, op.kv_heads))
    graph, tokens = Graph.ending_at(attention(q, kv, kv, op)), sequences * new
    settings = Settings(
        dtype=session.dtype_name,
        block_size=BLOCK_SIZE,
        max_model_len=cached + new,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        max_scored_rows=0,
        batch_invariant=invariant,
    )
    blocks = sequences * -(-(cached + new) // BLOCK_SIZE)
    shuffled = np.random.default_rng(0).permutation(blocks).astype(np.int32) + 1
    starts = new * np.arange(sequences + 1, dtype=np.int32)
    before = np.full(sequences, cached, np.int32)
    batch = Batch(
        np.zeros(tokens, np.int32), starts, before, shuffled.reshape(sequences, -1), BLOCK_SIZE
    )
    layout = PagedAttention(tuning_of(session)).cache(op, blocks + 1, settings)
    cache = tuple(session.random(*each.shape) for each in layout)
    x, k, v = (session.random(tokens, node.width) for node in (q, kv, kv))

    def launcher(tuning: Tuning) -> Launch:
        backend = PagedAttention(tuning)
        backend.select(graph, settings, session.device)
        meta = [
            torch.from_numpy(np.array(x)).to(session.device) for x in backend.preparer(op)(batch)
        ]
        return functools.partial(backend.attend, op, x, k, v, cache, tuple(meta))

    # Decodes of a group's heads go as rows of one head, so torch too reads each key once.
    group = 1 if new > 1 else op.heads // op.kv_heads
    queries = session.random(sequences, op.heads // group, new * group, op.head_size)
    keys, values = session.random(2, sequences, op.heads // group, cached + new, op.head_size)
    by_torch = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, queries, keys, values, is_causal=new > 1
    )
    return Problem(launcher, step_work(graph, [(cached, new)] * sequences), by_torch)


def _kernel(name: str, *arguments: Any, invariant: bool = False) -> Callable[[Tuning], Launch]:
    from core_gpu_kernels.kernels import offered

    return lambda tuning: functools.partial(offered(tuning, invariant)[name], *arguments)


def _experts(session: Session, rows: int) -> Problem:
    """Those of Qwen3 30B."""
    count, chosen, width, inner = session.size((128, 8, 2048, 768), (4, 2, 32, 16))
    up, down = (Weight.zeros("any", shape) for shape in [(inner, width), (width, inner)])
    op = Experts((up,) * count, (up,) * count, (down,) * count, chosen, True, "silu")
    stacks = [session.random(count, *each.shape).mul_(0.02) for each in (up, up, down)]
    x, scores, size = session.random(rows, width), session.random(rows, count), 3 * up.size
    used = len(scores.cpu().float().topk(chosen).indices.unique())
    work = Work(BYTES_PER_VALUE * size * used, 2 * size * rows * chosen)
    return Problem(_kernel("experts", op, x, scores, *stacks), work)


def _int4(session: Session, rows: int) -> Problem:
    """The gate and up of Llama 3 70B, which outgrow a GPU's cache even in 4 bits."""
    outputs, inputs = session.size((57344, 8192), (64, 128))
    some = pack([random_quantized("any", ENCODINGS["int4"], 64, inputs, 0.02)]).to(session.device)
    weight = some.map(lambda field: field.repeat(outputs // 64, 1))
    op, x = Linear(Weight.zeros("any", weight.shape), None), session.random(rows, inputs)
    size = sum(field.numel() * field.element_size() for field in weight.tensors.values())
    work = Work(size, 2 * rows * outputs * inputs)
    return Problem(_kernel("quantized_linear", op, x, weight, None), work)


PROBLEMS: dict[str, tuple[str, Callable[[Session], Problem]]] = {
    "decode": ("decode", lambda s: _attention(s, *s.size((32, 4095, 1), (2, 20, 1)))),
    "prefill": ("prefill", lambda s: _attention(s, 1, 0, s.size(8192, 150))),
    "few_experts": ("product", lambda s: _experts(s, s.size(32, 2))),
    "many_experts": ("bulk", lambda s: _experts(s, s.size(8192, 512))),
    "few_int4": ("product", lambda s: _int4(s, 1)),
    "many_int4": ("bulk", lambda s: _int4(s, s.size(2048, 256))),
}
"""Each with the tile that it runs on."""


def _label(tile: Tile) -> str:
    return f"{tile.rows}x{tile.columns}/{tile.warps}/{tile.stages}"


def _candidates(session: Session, field: str, warps: int) -> Iterator[tuple[str, Tuning]]:
    tuning, every = tuning_of(session), itertools.product(*SIDES[field])
    for rows, columns, stages in itertools.islice(every, session.size(None, 1)):
        changes: dict[str, Any] = {field: Tile(rows, columns, warps, stages)}
        yield _label(changes[field]), replace(tuning, **changes)
        for resident in (1, 4) if field == "decode" else ():
            yield (
                f"{_label(changes[field])} x{resident}",
                replace(tuning, **changes, resident=resident),
            )


def sweep(session: Session, name: str, warps: int) -> None:
    field, make = PROBLEMS[name]
    with session.result("present") as result, session.scope():
        problem = make(session)
        launches = {"present": problem.launcher(tuning_of(session))}
        expected = launches["present"]().float()
    if result.outcome == "fail":
        return
    from triton.runtime.errors import OutOfResources

    for label, tuning in _candidates(session, field, warps):
        with session.result(label) as result, session.scope():
            if session.time_spent > COMPILING:
                result.outcome, result.message = "skip", "no time was left to compile it"
                continue
            try:
                found = (launch := problem.launcher(tuning))().float()
            except OutOfResources as error:
                result.outcome, result.message = "skip", str(error)
                continue
            share = float((found - expected).abs().max() / expected.abs().max())
            assert share <= TOLERANCE, f"It is off by {share:.3g} of the present tile's values"
            launches[label] = launch

    session.wait_for_turn()
    with session.result("times") as result, session.scope():
        times = {label: session.replayed(launch, 3) for label, launch in launches.items()}
        best, floor = min(times, key=times.__getitem__), session.floor(problem.work)
        result.figures = {"floor": floor, "seconds": times}
        result.brief = f"{best} {times['present'] / times[best]:.2f}x {floor / times[best]:.0%}"
    if problem.by_torch and warps == 4:
        with session.result("torch") as result, session.scope():
            result.figures = {"seconds": session.replayed(problem.by_torch, 3)}
            result.brief = f"torch {session.floor(problem.work) / result.figures['seconds']:.0%}"


def equal_bits(session: Session) -> None:
    """Whether a tile of 16 rows and one of 128 round alike. Hopper runs mma and wgmma for those.

    Either answer passes. Only if they do may batch-invariant results take a tile for each size.
    """

    def product() -> Callable[[Tuning], Launch]:
        weight = session.random(*session.size((4096, 4096), (32, 32)))
        op, x = Linear(Weight.zeros("any", tuple(weight.shape)), None), weight[:256].clone()
        return _kernel("linear", op, x, weight, None, invariant=True)

    def attend() -> Callable[[Tuning], Launch]:
        return _attention(session, 1, *session.size((1500, 500), (20, 20)), invariant=True).launcher

    for name, make, fields in (
        ("attention", attend, ("decode", "prefill")),
        ("products", product, ("product", "bulk")),
    ):
        with session.result(name) as result, session.scope():
            launcher, tuning = make(), tuning_of(session)
            large = getattr(tuning, fields[1])._replace(columns=getattr(tuning, fields[0]).columns)
            small = getattr(tuning, fields[0])._replace(rows=SMALLEST_DOT)
            first, second = (
                launcher(replace(tuning, **dict.fromkeys(fields, tile)))().cpu()
                for tile in (small, large)
            )
            assert first.isfinite().all(), "Some values are not finite"
            share = float((first != second).float().mean())
            result.figures = {"tiles": [_label(small), _label(large)], "share_that_differs": share}
            result.brief = f"{name} " + (f"differ in {share:.2%} of values" if share else "equal")
