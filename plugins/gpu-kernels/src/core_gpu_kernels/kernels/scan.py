"""`gated_delta` and `ssm_scan`: token by token, or in chunks for a step's long sequences.

Token by token, a state is read once, stays in registers and is written once. That form gives the
same bits however a sequence is chunked, so for batch-invariant results it takes every sequence.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import GatedDelta, SsmScan
from core_gpu_kernels.kernels.chunked_scan import scan_in_chunks
from core_gpu_kernels.kernels.recurrence import (
    Recurrence,
    Rows,
    gates,
    inverse_norm,
    read,
    read_shared,
)
from core_gpu_kernels.kernels.states import SHORT, Meta, span
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit(do_not_specialize=["tokens", "sequences", "longest"])
def _scan_tokens(
    out, op, store, spans, tokens, sequences, longest,
    STATES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of so many heads' STATES, in sequences of up to `longest` tokens."""
    WIDTH: tl.constexpr = op.HEADS * op.VALUES
    across: tl.constexpr = (op.VALUES + COLUMNS - 1) // COLUMNS
    index = (tl.program_id(0) // across * STATES + tl.arange(0, STATES))[:, None]
    sequence, head, key = index // op.HEADS, index % op.HEADS, tl.arange(0, KEYS)[None, :]
    value = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    column, inside = head * op.VALUES + value, (sequence < sequences) & (value < op.VALUES)
    start, count, source, target = span(spans, sequence, sequence < sequences)
    count = tl.where(count > longest, 0, count)

    last_start, last_count, _, _ = span(spans, sequences - 1, True)
    for first in range(last_start + last_count, tokens, sequences):  # They share out the padding.
        padding = (first + sequence).to(tl.int64)
        tl.store(out + padding * WIDTH + column, 0.0, inside & (padding < tokens))
    most = tl.max(count)
    if most == 0:
        return

    cells = ((head * op.KEYS + key) * op.VALUES)[:, :, None] + value[:, None, :]
    held = ((count > 0) & (key < op.KEYS))[:, :, None] & inside[:, None, :]
    source = source[:, :, None]
    state = tl.load(store + source * (op.KEYS * WIDTH) + cells, held & (source >= 0), 0.0)
    for place in range(most):
        row, live = start + place, place < count
        q = read_shared(op, op.q, row, head, key, live).to(tl.float32)
        k = read_shared(op, op.k, row, head, key, live).to(tl.float32)
        v = read(op.v, row, column, live & inside).to(tl.float32)
        decay, strength = gates(op, row, head, live)
        state *= tl.exp(decay)[:, :, None]
        if op.DELTA:
            q *= inverse_norm(q)[:, None] * op.KEYS**-0.5
            k *= inverse_norm(k)[:, None]
            v -= tl.sum(k[:, :, None] * state, 1)
        state = tl.fma(k[:, :, None], (strength * v)[:, None, :], state)
        result = tl.sum(q[:, :, None] * state, 1)
        if not op.DELTA:
            result += tl.load(op.skip + head) * v
        tl.store(out + row * WIDTH + column, result, live & inside)
    tl.debug_barrier()  # Threads that hold the same cells must all have read them.
    tl.store(store + target[:, :, None] * (op.KEYS * WIDTH) + cells, state, held)


def gated_delta(
    tuning: Tuning,
    batch_invariant: bool,
    op: GatedDelta,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    cache: tuple[Tensor, ...],
    meta: tuple[Tensor, ...],
) -> Tensor:
    recurrence = Recurrence(
        tl.constexpr(True), tl.constexpr(op.heads), tl.constexpr(op.heads // op.key_heads),
        tl.constexpr(op.key_size), tl.constexpr(op.value_size),
        _rows(q), _rows(k), _rows(v), _rows(a), a_log, dt_bias, beta=_rows(b),
    )  # fmt: skip
    return _scan(tuning, batch_invariant, recurrence, cache[0], Meta(*meta))


def ssm_scan(
    tuning: Tuning,
    batch_invariant: bool,
    op: SsmScan,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    cache: tuple[Tensor, ...],
    meta: tuple[Tensor, ...],
) -> Tensor:
    least, most = (tl.constexpr(float(min(limit, 1e30))) for limit in op.step_limit)
    recurrence = Recurrence(
        tl.constexpr(False), tl.constexpr(op.heads), tl.constexpr(op.heads // op.groups),
        tl.constexpr(op.state_size), tl.constexpr(op.head_size),
        _rows(c), _rows(b), _rows(x), _rows(dt), a_log, dt_bias,
        skip=skip, LEAST_STEP=least, MOST_STEP=most,
    )  # fmt: skip
    return _scan(tuning, batch_invariant, recurrence, cache[0], Meta(*meta))


def _rows(x: Tensor) -> Rows:
    return Rows(x, x.stride(0))


def _scan(
    tuning: Tuning, batch_invariant: bool, op: Recurrence, store: Tensor, meta: Meta
) -> Tensor:
    (heads, keys, values), tokens, sequences = store.shape[1:], len(meta.places), len(meta.spans)
    out: Tensor = op.v.start.new_empty((tokens, heads * values))
    in_chunks = not batch_invariant and tokens > max(sequences, SHORT)
    keys = padded(keys)
    columns = min(padded(values), max(2 * tuning.elements // keys, 1))
    states = tuning.rows(sequences * heads, keys * columns)
    _scan_tokens[(tiles(sequences * heads, states) * tiles(values, columns),)](
        out, op, store, meta.spans, tokens, sequences, SHORT if in_chunks else tokens,
        states, keys, columns, **tuning.options(states * keys * columns // 4),
    )  # fmt: skip
    if in_chunks:
        scan_in_chunks(tuning, out, op, store, meta)
    return out
