"""Running a check, and the report of a whole run."""

from __future__ import annotations

import platform
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import importlib_metadata

from core.executor.discovery import find_plugin
from core.plugin import API_VERSION, Capabilities
from core.testing.conformance.check import Check, Failure, as_failure
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.kernels import quiet_loads, rejected_kernels
from core.version import __version__

Outcome = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    message: str
    """Why the check failed or was skipped."""
    seconds: float
    traceback: str | None  # Set if an exception caused the failure.


def run_check(check: Check, device: Device) -> Result:
    outcome: Outcome = "pass"
    message, trace, start = "", None, time.perf_counter()
    with rejected_kernels() as rejections, quiet_loads():
        try:
            with as_failure("The check"):
                check.function(device)
        except Skip as skip:
            outcome, message = "skip", str(skip)
        except Failure as failure:
            outcome, message = "fail", str(failure)
            if failure.__cause__:
                trace = "".join(traceback.format_exception(failure.__cause__))
    if outcome != "fail" and (wrong := [each for each in rejections if not each.refused]):
        outcome = "fail"
        message = f"{wrong[0]}. Fix it, or raise NotImplementedError for what it does not serve"
    elif outcome == "pass" and rejections:
        outcome, by_op = "skip", {each.op: each for each in rejections}
        message = "; ".join(f"{each}, so the reference ran instead" for each in by_op.values())
    return Result(check.name, outcome, message, round(time.perf_counter() - start, 3), trace)


def totals(results: Sequence[Result]) -> dict[str, int]:
    outcomes = [result.outcome for result in results]
    return {outcome: outcomes.count(outcome) for outcome in get_args(Outcome)}


def environment(name: str, capabilities: Capabilities | None) -> dict[str, Any]:
    """The device, its software and its capabilities, as plain data. An absent library is None."""
    libraries = {
        key: next((each.version for each in importlib_metadata.distributions(name=key)), None)
        for key in ("torch", "transformers", "numpy")
    }
    declared = asdict(capabilities) if capabilities else {}
    return {
        "device": name,
        "versions": {
            "core": __version__,
            "plugin": find_plugin(name).distribution,
            "plugin_api": API_VERSION,
            "python": platform.python_version(),
            "platform": platform.platform(),
            **libraries,
        },
        "capabilities": {
            key: sorted(value) if isinstance(value, set | frozenset) else value
            for key, value in declared.items()
        },
    }


def report(device: Device, results: Sequence[Result], selection: str, shard: str) -> dict[str, Any]:
    """Plain data, for JSON. `selection` and `shard` show which part of the suite ran."""
    return environment(device.name, device.capabilities) | {
        "selection": selection,
        "shard": shard,
        "max_context": device.max_context,
        "max_sequences": device.max_sequences,
        "totals": totals(results),
        "checks": [asdict(result) for result in results],
    }
