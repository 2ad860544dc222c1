"""`core conformance`: test a backend against the contract, and write a report."""

from __future__ import annotations

import argparse
import json
import re
import textwrap
from dataclasses import asdict
from pathlib import Path

from core.testing.conformance.check import Check
from core.testing.conformance.checks import CHECKS, ON_RANKS
from core.testing.conformance.device import Device
from core.testing.conformance.results import Result, report, run_check, totals


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="DEVICE", help="a plugin's name")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="default: conformance-DEVICE.json"
    )
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="append each result at once, as a line of JSON"
    )
    parser.add_argument(
        "--shard", default="1/1", metavar="I/N", help="run every Nth check, from the Ith on"
    )
    parser.add_argument(
        "-k", dest="text", default="", help="run only the checks with TEXT in their name"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="TEXT",
        help="report the checks with TEXT in their name as skipped; may be repeated",
    )
    parser.add_argument("-x", dest="stop", action="store_true", help="stop at the first failure")
    parser.add_argument(
        "--max-context",
        type=int,
        metavar="TOKENS",
        help="for a simulator that is too slow: the longest context to attend to (131072)",
    )
    parser.add_argument(
        "--max-sequences", type=int, metavar="N", help="likewise, the most in a step (1030)"
    )


def run(arguments: argparse.Namespace) -> int:
    checks = [check for check in CHECKS if arguments.text in check.name]
    if not checks:
        groups = dict.fromkeys(check.name.partition("/")[0] for check in CHECKS)
        raise ValueError(
            f"No check has {arguments.text!r} in its name; try one of {', '.join(groups)}"
        )
    index, shards = _shard(arguments.shard, len(checks))
    checks, suffix = checks[index - 1 :: shards], f"-{index}-of-{shards}" * (shards > 1)
    path = arguments.report or Path(f"conformance-{arguments.device}{suffix}.json")
    for file in filter(None, (path, arguments.log)):
        if file.is_dir() or not file.parent.is_dir():
            raise ValueError(f"Cannot write to {file}; name a file in a folder that exists")
    device = Device(arguments.device, arguments.max_context, arguments.max_sequences)

    def result_of(check: Check) -> Result:
        if any(text in check.name for text in arguments.skip):
            result = Result(check.name, "skip", "left out by --skip", 0, None)
        else:
            result = run_check(check, device)
        if arguments.log:
            with arguments.log.open("ab", buffering=0) as log:  # One write: shards may share it.
                log.write(json.dumps(asdict(result)).encode() + b"\n")
        return result

    print(f"{device.plugin}: {device.capabilities.description}")
    if first := [check for check in checks if check in ON_RANKS]:
        print("The checks on several ranks run first, and are listed in their place", flush=True)
    early = {check: result_of(check) for check in first}
    results, width = [], max(len(check.name) for check in checks)
    for check in checks:
        # The name comes first, so that it is on the screen if native code crashes or hangs.
        print(f"{check.name:{width}}  ", end="", flush=True)
        results.append(result := early.get(check) or result_of(check))
        print("FAIL" if result.outcome == "fail" else result.outcome)
        for detail in result.message, arguments.verbose and result.traceback:
            if detail:
                print(textwrap.indent(detail, "    "))
        if arguments.stop and result.outcome == "fail":
            break

    whole = report(device, results, arguments.text, f"{index}/{shards}")
    path.write_text(json.dumps(whole, indent=2) + "\n")
    count = totals(results)
    print(f"{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped; see {path}")
    return 1 if count["fail"] else 0


def _shard(text: str, checks: int) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= checks:
        raise ValueError(
            f"--shard is {text!r}; give I/N, with I from 1 to N, and N at most the {checks} checks"
        )
    return int(found[1]), int(found[2])
