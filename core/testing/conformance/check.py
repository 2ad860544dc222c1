"""Declaring conformance checks, and failing them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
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
            self._add(function.__name__, function, choices)
            return function

        return add

    def check_each(self, names: Iterable[str], **choices: Iterable[Any]) -> Callable[[F], F]:
        """Like `check`, under each of `names`, which the function gets as `name`."""

        def add(function: F) -> F:
            for name in names:
                self._add(name, functools.partial(function, name=name), choices)
            return function

        return add

    def _add(
        self, name: str, function: Callable[..., None], choices: Mapping[str, Iterable[Any]]
    ) -> None:
        for values in itertools.product(*choices.values()):
            case = f"[{'-'.join(map(str, values))}]" if values else ""
            bound = functools.partial(function, **dict(zip(choices, values, strict=True)))
            self.checks.append(Check(f"{self.name}/{name}{case}", bound))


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
