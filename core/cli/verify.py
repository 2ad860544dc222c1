"""`core verify MODEL`: check that a model is right on a device, and write a report."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import textwrap
from pathlib import Path
from typing import get_args

from core.cli import flags
from core.cli.terminal import show
from core.testing.verify.report import report
from core.testing.verify.verification import DEFAULT_CONTEXT, Against, Verification, verify
from core.utils.arg_parser import size


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    group = parser.add_argument_group("verification")
    group.add_argument(
        "--context",
        type=tokens,
        metavar="N",
        help=f"the length of the long cases (default: {DEFAULT_CONTEXT}, or as much as fits)",
    )
    group.add_argument(
        "--against",
        choices=get_args(Against),
        help="the judge (default: auto, which is transformers where it can be, and otherwise "
        "core's reference worker)",
    )
    group.add_argument(
        "-k", dest="text", action="append", help="run only the cases with TEXT in their name"
    )
    group.add_argument("--report", type=Path, metavar="FILE", help="default: verify-DEVICE.json")


def tokens(text: str) -> int:
    return int(size(text))


def run(arguments: argparse.Namespace) -> int:
    config = flags.engine_config(arguments)
    _check_writable(arguments.report or Path("verify.json"))
    with contextlib.redirect_stdout(sys.stderr):  # Vendors' libraries print as they load.
        against: Against = arguments.against or "auto"
        done = verify(config, arguments.context, against, arguments.text or (), _announce)
    path = arguments.report or Path(f"verify-{done.config.device}.json")
    show(_describe(done, arguments.verbose))
    path.write_text(json.dumps(report(done), indent=2, allow_nan=False) + "\n")
    verdict = "is right" if done.passed else "FAILS"
    show(f"{config.model} {verdict} on {done.config.device}; see {path}\n")
    return 0 if done.passed else 1


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(
            f"Cannot write the report to {path}; give --report a file in a folder that you can "
            "write to"
        )


def _announce(stage: str) -> None:
    """Each stage is named first, so that it is on the screen if native code crashes or hangs."""
    print(f"Running: {stage}", file=sys.stderr, flush=True)


def _describe(done: Verification, tracebacks: bool) -> str:
    lines = []
    if done.settings and done.capabilities:
        precision = " with ".join(filter(None, [done.settings.dtype, done.config.rounding]))
        lines.append(
            f"Device: {done.config.device} ({done.capabilities.description}), in {precision}"
        )
    if done.judge:
        lines.append(f"Judge: {done.judge.name} in float32, since {done.judge.reason}")
    lines.append("")
    for each in done.outcomes:
        outcome = "FAIL" if each.outcome == "fail" else each.outcome
        lines.append(f"{each.case:18}{outcome}  {each.message}")
        lines += [textwrap.indent(line, "    ") for line in each.traceback if tracebacks]
    lines += [""] + [f"Note: {note}." for note in done.notes]
    for finding in done.findings:
        lines.append(f"Finding: {finding.message}.")
        lines += [textwrap.indent(line, "    ") for line in finding.traceback if tracebacks]
    return "\n".join(lines) + "\n"
