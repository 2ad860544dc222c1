"""What a verification finds. All of it is plain data, which goes into the report."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Finding:
    message: str
    op: str | None = None
    """The name of an op, or "sampler"."""
    layer: int | None = None
    weight: str | None = None
    """The op's first weight, or else that of the nearest op before it."""
    position: int | None = None
    phase: Phase | None = None
    fused_with: tuple[str, ...] = ()
    """The ops before it without which it is right."""
    confirmed: bool = False
    """Whether it is wrong on the reference's inputs too, so that no earlier op can be the cause."""
    traceback: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    case: str
    outcome: Literal["pass", "fail", "skip"]
    message: str
    figures: dict[str, float | None] = field(default_factory=dict)
    traceback: tuple[str, ...] = ()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def frames_of(error: BaseException) -> tuple[str, ...]:
    """A traceback by modules, since the names of files and their lines may hold paths."""
    lines = tuple(
        f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return (*(frames_of(error.__cause__) if error.__cause__ else ()), *lines, describe(error))
