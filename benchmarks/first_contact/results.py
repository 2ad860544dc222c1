"""The file of results: a line of JSON for each, appended as soon as it is known."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass
class Result:
    """A superset of a line that `core conformance --log` writes."""

    stage: str
    name: str
    outcome: Literal["pass", "fail", "skip"] = "pass"
    message: str = ""
    """Why it failed or was skipped."""
    seconds: float = 0
    traceback: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    brief: str = ""
    """Its words in the summary."""


@dataclass(frozen=True)
class Results:
    path: Path
    start: int
    """Where this run's lines begin."""

    @classmethod
    def continuing(cls, path: Path) -> Results:
        path.touch()
        return cls(path, path.stat().st_size)

    def add(self, result: Result) -> None:
        with self.path.open("ab", buffering=0) as file:  # One write, since processes share it.
            file.write(json.dumps(asdict(result)).encode() + b"\n")

    def read(self) -> list[Result]:
        """A skip gives way to a later result of the same name."""
        found = []
        for line in self.path.read_bytes()[self.start :].splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # It may be half written.
                found.append(Result(**{"stage": "conformance"} | json.loads(line)))
        last = {result.name: result for result in found}
        return [each for each in found if each.outcome != "skip" or last[each.name] is each]

    def figures(self, name: str) -> dict[str, Any]:
        """Empty unless a result of that name has passed."""
        passed = (each for each in self.read() if (each.name, each.outcome) == (name, "pass"))
        return next((each.figures for each in passed), {})
