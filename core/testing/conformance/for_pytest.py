"""The suite as part of a plugin's own pytest run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable


def conformance_tests(
    device: str, *, max_context: int | None = None, max_sequences: int | None = None
) -> Callable[..., None]:
    """A pytest test for each check: `test_conformance = conformance_tests("mydevice")`.

    The device is started by the first test that runs, not when the tests are collected.
    The limits are those of `core conformance`.
    """
    import pytest

    from core.testing.conformance.check import Check
    from core.testing.conformance.checks import CHECKS, ON_RANKS
    from core.testing.conformance.device import Device
    from core.testing.conformance.results import run_check

    started = functools.cache(lambda: Device(device, max_context, max_sequences))
    checks = sorted(CHECKS, key=lambda check: check not in ON_RANKS)

    @pytest.mark.parametrize("check", checks, ids=[check.name for check in checks])
    def test_conformance(check: Check) -> None:
        result = run_check(check, started())
        if result.outcome == "fail":
            pytest.fail(f"{result.message}\n{result.traceback or ''}".rstrip(), pytrace=False)
        if result.outcome == "skip":
            pytest.skip(result.message)
        if result.message:
            warnings.warn(result.message, stacklevel=1)

    return test_conformance
