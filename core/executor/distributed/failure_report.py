"""Which rank is at fault. When one fails, the others hang or fail too, waiting for it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from core.executor.distributed.rank_process import RankStatus

IDLE = "await_order"
WAITING = frozenset({"all_reduce", "all_gather", "send", "receive", "create_parts"})
"""The functions in which a rank waits for others. Communicators connect in the last."""


def blame(
    names: Sequence[str],
    statuses: Sequence[RankStatus],
    errors: Mapping[int, tuple[str, str]],
    silence: str,
) -> str:
    """The message of the error.

    Args:
        errors: The summary and the traceback of each rank that raised, in the order that they did.
        silence: What to say of a rank that hangs, as the rest of a sentence.
    """
    ranks = range(len(names))

    def stacks(culprits: list[int]) -> str:
        return "".join(
            f"\n\n{names[rank]} stood here:\n{statuses[rank].stack}"
            for rank in culprits
            if statuses[rank].stack
        )

    # One that raised and then ended has said more than its exit status can.
    if lost := [rank for rank in ranks if statuses[rank].exit_reason and rank not in errors]:
        exit_reasons = ". ".join(f"{names[rank]} {statuses[rank].exit_reason}" for rank in lost)
        return exit_reasons + stacks(lost)
    if errors:
        rank = min(errors, key=lambda rank: bool(WAITING & _functions(errors[rank][1])))
        summary, traceback = errors[rank]
        return f"{names[rank]} failed with {summary}\n\n{traceback.rstrip()}"

    functions = [_functions(status.stack) for status in statuses]
    busy = [rank for rank in ranks if IDLE not in functions[rank]]
    stuck = [rank for rank in busy if not (statuses[rank].waiting or WAITING & functions[rank])]
    suspects = stuck or busy or list(ranks)
    return f"{' or '.join(names[rank] for rank in suspects)} {silence}{stacks(suspects)}"


def _functions(stack: str) -> set[str]:
    """In a traceback, or in what faulthandler wrote."""
    return set(re.findall(r'^ +File ".*", line \d+,? in (\w+)$', stack, re.MULTILINE))
