"""Declaring conformance checks, and failing them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from core.testing.conformance.device import Device, Skip

F = TypeVar("F", bound=Callable[..., None])


class Failure(Exception):
    """The backend breaks the contract, in the way that the message says."""


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable[[Device], None]


class CheckGroup:
    """The checks of one module. They are listed without starting any device."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.checks: list[Check] = []

    def check(self, **choices: Iterable[Any]) -> Callable[[F], F]:
        """Register a function of a `Device`, once for each combination of its other arguments."""

        def add(function: F) -> F:
            for values in itertools.product(*choices.values()):
                case = f"[{'-'.join(map(str, values))}]" if values else ""
                bound = functools.partial(function, **dict(zip(choices, values, strict=True)))
                self.checks.append(Check(f"{self.name}/{function.__name__}{case}", bound))
            return function

        return add


def expect(condition: object, message: str) -> None:
    """Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise Failure(message)


@contextlib.contextmanager
def as_failure(action: str) -> Iterator[None]:
    """Turn any exception from the plugin into a `Failure` that names the `action`."""
    try:
        yield
    except (Failure, Skip):
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise Failure(f"{action} raised {type(error).__name__} at {place}: {error}") from error
