"""The recurrent ops, and the slots that hold their state between steps."""

from __future__ import annotations

from core.plugin import BackendError, DType
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import RECURRENT
from core.testing.conformance.check import CheckGroup, Failure
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import POISON
from core.testing.conformance.sequence import BenchSeq
from core.testing.harness import Chunk

group = CheckGroup("state")

SLOTS = 8
TOKENS = 72
"""The most in a step. Scans commonly take 64 at a time."""


def _sequence(bench: Bench, length: int, read: int, write: int) -> BenchSeq:
    sequence = bench.sequence(length)
    sequence.slots = read, write
    bench.release(sequence)  # These graphs keep nothing in blocks.
    return sequence


def _chunks(bench: Bench) -> None:
    """Also chunks that are shorter than a convolution, and decodes that change places."""
    slots = (SLOTS, 3), (5, 1), (2, 7)
    sequences = [_sequence(bench, n, *own) for n, own in zip((84, 9, 12), slots, strict=True)]
    for counts in (TOKENS - 1, 0, 1), (1, 2, 1), (9, 1, 9):
        bench.advance(dict(zip(sequences, counts, strict=True)))
    bench.advance(dict.fromkeys(sequences[::-1], 1))
    bench.advance({sequences[0]: 1})


def _poisoned(bench: Bench) -> None:
    for step in bench.steps([Chunk([POISON], [1], slots=(5, slot)) for slot in (1, 2, 3, 4)]):
        bench.run(bench.plan(list(step.values()), rows=[0]))
    bench.finish(_sequence(bench, 6, 1, 2), _sequence(bench, 2, 3, 4), decoded=1)


def _in_place(bench: Bench) -> None:
    sequence = _sequence(bench, 9, 6, 6)
    for count in 5, 2, 1, 1:
        bench.advance({sequence: count})


def _repeated(bench: Bench) -> None:
    sequence = _sequence(bench, 7, 1, 2)
    bench.advance({sequence: 4})
    for count in 2, 1:
        before = sequence.cached, sequence.slots
        bench.step({sequence: count})
        sequence.cached, sequence.slots = before
        bench.step({sequence: count})


def _shared(bench: Bench) -> None:
    parent = _sequence(bench, 6, 1, 2)
    bench.advance({parent: 4})
    assert parent.slots
    child = bench.sequence(6, prefix=parent.tokens[:4])
    child.cached, child.slots = 4, (parent.slots[0], 3)
    bench.advance({parent: 1, child: 1})
    child.slots = 3, 4
    bench.advance({child: 1, parent: 1})


SCENARIOS = {
    "over chunks and decodes that write one slot and read another": _chunks,
    "with nothing cached, on reused slots that hold NaN": _poisoned,
    "reading and writing the same slot": _in_place,
    "in a step that is run twice, and so must leave the slot that it reads untouched": _repeated,
    "on a slot that two sequences read": _shared,
}


@group.check_each(RECURRENT, dtype=DTYPES)
def recurrent_op(device: Device, name: str, dtype: DType) -> None:
    """State is float32 in any model, so one dtype is enough for all but the first scenario."""
    scenarios = list(SCENARIOS.items())[: None if dtype == device.dtype else 1]
    output = RECURRENT[name](device)
    with Bench(device, output, name, dtype, sequences=4, tokens=TOKENS, room=SLOTS) as bench:
        for about, scenario in scenarios:
            bench.about = f"{name} in {dtype}, {about},"
            try:
                scenario(bench)
            except Failure as failure:
                cause = failure.__cause__
                if isinstance(cause, BackendError) and "without state_slots" in str(cause):
                    raise Skip("the worker's own step drops Batch.state_slots") from None
                raise
