"""Correctness, speed and memory of a GPU plugin, in 8 minutes on a host with no network.

FOLDER is what `make gpu-kit` filled. Exits 1 if anything fails or runs out of time. The targets,
which this does not enforce, are for one request on an H100: 85 percent of the measured memory
bandwidth at 8B, and 70 at 1B.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.first_contact import plan
from benchmarks.first_contact.install import install
from benchmarks.first_contact.processes import Runner
from benchmarks.first_contact.results import Result, Results
from benchmarks.first_contact.summary import summary

TO_STOP = 5
"""Seconds that are kept for ending the last processes and removing their files."""


class Stopped(Exception):
    """By a signal. Waiting for a process would swallow an `InterruptedError`."""


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.first_contact", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--device", choices=["cuda", "rocm", "xpu"], default="cuda")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="for the results and the log; default: FOLDER"
    )
    parser.add_argument("--minutes", type=float, default=8, help="when to stop; default: 8")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help=f"stages ({', '.join(plan.STAGES)}), or jobs such as models/gpt_oss or 'speed/8b*'",
    )
    parser.add_argument("--tiny", action="store_true", help="shrink all sizes, for a simulator")
    arguments = parser.parse_args(argv)
    if not 2 * TO_STOP <= 60 * arguments.minutes < 1 << 20:
        parser.error("--minutes must be from 0.2 to 10000")
    try:
        arguments.jobs = plan.select(arguments.only, arguments.tiny)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def run(arguments: argparse.Namespace, results: Results, scratch: Path, end: float) -> None:
    install(arguments.folder, scratch / "site", arguments.device)
    runner = Runner(plan.Setup(arguments.device, arguments.tiny, results, scratch))
    limit = (end - time.monotonic()) * plan.START
    if not runner.start(plan.FACTS, time.monotonic() + limit):
        return
    waves = plan.waves(arguments.jobs, results.figures("facts/device")["free_gib"], results)
    for index, wave in enumerate(waves):
        now, shares = time.monotonic(), [max(job.share for job in each) for each in waves[index:]]
        runner.run(wave, now + (end - now) * shares[0] / sum(shares))


def main(argv: list[str] | None = None) -> int:
    began, arguments = time.monotonic(), parse(argv)
    if not arguments.folder.is_dir():
        sys.exit(f"There is no folder {arguments.folder}; fill one with `make gpu-kit`")
    output = (arguments.output or arguments.folder).resolve()
    output.mkdir(parents=True, exist_ok=True)
    results = Results.continuing(output / "first-contact.jsonl")

    def stop(number: int, _: object) -> None:
        raise Stopped(f"stopped by {signal.Signals(number).name}")

    for number in signal.SIGALRM, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    seconds = 60 * arguments.minutes - TO_STOP
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        signal.alarm(int(seconds) + 2)  # For what no job's limit covers, such as a hung import.
        try:
            run(arguments, results, Path(scratch), began + seconds)
        except (OSError, Stopped, ValueError) as error:
            results.add(Result("kit", "kit", "fail", str(error)))
        signal.alarm(0)
    found = results.read()
    print(*summary(found, results.path, time.monotonic() - began), sep="\n")
    return int(any(result.outcome == "fail" for result in found))


if __name__ == "__main__":
    sys.exit(main())
