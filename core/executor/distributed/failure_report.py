"""Naming the rank at fault. When one rank fails, the others hang or fail too, waiting for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from core.executor.distributed.rank_main import RankError
from core.executor.distributed.rank_process import RankStatus
from core.executor.rank_state import BUSY, WAITING


def describe_failure(
    names: Sequence[str],
    statuses: Sequence[RankStatus],
    errors: Mapping[int, RankError],
    symptom: str,
) -> str:
    """`errors` is by rank, in order of arrival. `symptom` follows the name of a rank that hangs."""
    ranks = range(len(names))

    def stacks(culprits: list[int]) -> str:
        return "".join(
            f"\n\n{names[rank]} stood here:\n{statuses[rank].stack}"
            for rank in culprits
            if statuses[rank].stack
        )

    # If a rank raised and then exited, its exception says more than its exit status.
    if lost := [rank for rank in ranks if statuses[rank].exit_reason and rank not in errors]:
        exit_reasons = ". ".join(f"{names[rank]} {statuses[rank].exit_reason}" for rank in lost)
        return exit_reasons + stacks(lost)
    if errors:
        rank = min(errors, key=lambda rank: errors[rank].while_waiting)
        return f"{names[rank]} failed with {errors[rank].report}"

    busy = [rank for rank in ranks if statuses[rank].state == BUSY]
    waiting = [rank for rank in ranks if statuses[rank].state == WAITING]
    suspects = busy or waiting or list(ranks)
    return f"{' or '.join(names[rank] for rank in suspects)} {symptom}{stacks(suspects)}"
