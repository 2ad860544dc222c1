"""`core conformance` in shards, and a cache larger than any that it tries."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.first_contact.session import Session
from core.cli import main
from core.models import attention
from core.plugin import Attention
from core.testing import Chunk, Harness, table

OF_MEMORY = "memory/"
"""These checks read the GPU's free memory, so they cannot run beside others."""
BLOCK_SIZE = 16


def shard(session: Session, index: int, count: int) -> None:
    selection = session.size("", "ops/rms_norm")
    _run(session, "--shard", f"{index}/{count}", "-k", selection, "--skip", OF_MEMORY)


def of_memory(session: Session) -> None:
    _run(session, "-k", OF_MEMORY + session.size("", "weights_are_counted[linear"))


def _run(session: Session, *options: str) -> None:
    report = session.folder / "report.json"
    files = "--report", str(report), "--log", str(session.results.path)
    main(["conformance", session.setup.device, *files, *options])
    if not report.exists():  # Any check that failed is among the results already.
        raise SystemExit(1)


def large_cache(session: Session) -> None:
    """Blocks beyond 2^31 elements must serve as the first do, and must not wrap around to them."""
    op, rng = Attention(8, 8, session.size(128, 16), 0.1), np.random.default_rng(0)
    width, length = op.kv_heads * op.head_size, 2 * BLOCK_SIZE
    blocks = session.size(2**31 // (BLOCK_SIZE * width), 8) + 4
    x = table(rng.standard_normal((2 * length, width)))
    limits: dict[str, Any] = {
        "max_num_seqs": 1,
        "max_num_batched_tokens": length,
        "block_size": BLOCK_SIZE,
    }
    with (
        session.result("attention"),
        Harness(
            session.plugin.worker(),
            attention(x, x, x, op),
            blocks=blocks,
            dtype=session.dtype_name,
            **limits,
        ) as harness,
    ):
        low, high = [1, 2, 3], [blocks - 2, blocks - 1, blocks]
        prompt, other = range(length), range(length, 2 * length)
        first, last = (harness.values([Chunk(prompt, each)]) for each in (low, high))
        np.testing.assert_array_equal(last, first)
        decoded = harness.values([Chunk([0], low, length)])
        harness.values([Chunk(other, low)])
        np.testing.assert_array_equal(harness.values([Chunk([0], high, length)]), decoded)
        assert np.isfinite(decoded).all() and decoded.any(), f"Attention gave {decoded}"
