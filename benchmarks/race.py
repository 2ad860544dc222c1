"""Finding the fastest peer at its best setting, and timing core against it."""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers
from benchmarks.contenders import Contender, LlamaEngine
from benchmarks.paired import Ratio
from core.cli.workloads import Workload

CLOSE = 1.2
"""A setting within this factor of the fastest might be the fastest, on a noisy machine."""


class Result(NamedTuple):
    ratio: Ratio
    ours: float
    theirs: float
    """The median seconds of each."""
    peer: str

    def __str__(self) -> str:
        return f"{self.ratio}  core {self.ours:.3f} s, {self.theirs:.3f} s for {self.peer}"


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options of a race, parses them all, and sets the engines' environment."""
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--only", default="", metavar="REGEX", help="filter peers and settings")
    parser.add_argument("--finalists", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--llama-bin", action="append", default=[], metavar="NAME=DIR",
        help="another build of llama-batched-bench, such as ik_llama.cpp's",
    )  # fmt: skip
    arguments = parser.parse_args()
    arguments.folder = arguments.folder.resolve()
    if min(arguments.rounds, arguments.finalists) < 1:
        parser.error("--rounds and --finalists must be at least 1")
    os.environ.update(
        peers.NO_TELEMETRY, OMP_NUM_THREADS=str(arguments.threads), HF_HUB_OFFLINE="1"
    )
    return arguments


def llama_engines(arguments: argparse.Namespace, gguf: Path) -> Iterator[LlamaEngine]:
    """Every build of llama.cpp, at every setting."""
    builds = [
        ("llama.cpp", arguments.folder / "llama-build/bin"),
        *(build.split("=", 1) for build in arguments.llama_bin),
    ]
    for name, folder in builds:
        tool = Path(folder, "llama-batched-bench").resolve()
        usage = subprocess.run([tool, "--help"], capture_output=True, cwd=arguments.folder)
        repacks = b"--run-time-repack" in usage.stdout + usage.stderr
        for setting in peers.REPACKING_SETTINGS if repacks else peers.LLAMA_SETTINGS:
            yield LlamaEngine(name, tool, gguf, arguments.threads, setting)


def race(
    ours: Contender, others: Sequence[Contender], workload: Workload, arguments: argparse.Namespace
) -> Result:
    """Tries each peer once. Those close to the fastest then alternate with core.

    The result is that of the peer against which core's median ratio is lowest.
    """
    first = {}
    for peer in others:
        if re.search(arguments.only, _label(peer)):
            first[peer] = _timed(peer, workload)
            print(f"  tried    {first[peer]:7.3f} s  {_label(peer)}", flush=True)
    close = [
        p for p in sorted(first, key=first.__getitem__) if first[p] <= CLOSE * min(first.values())
    ]
    # Each engine's best setting comes before any engine's second best.
    best = {peer.name: peer for peer in reversed(close)}.values()
    finalists = sorted(close, key=lambda peer: peer not in best)[: arguments.finalists]

    pairs: dict[Contender, list[tuple[float, float]]] = {peer: [] for peer in finalists}
    for _ in range(arguments.rounds):
        own = _timed(ours, workload)
        for peer in finalists:
            pairs[peer].append((own, _timed(peer, workload)))
    results = []
    for peer, times in pairs.items():
        own, theirs = map(statistics.median, zip(*times, strict=True))
        results.append(Result(Ratio.of([b / a for a, b in times]), own, theirs, _label(peer)))
        print(f"  finalist {results[-1]}", flush=True)
    return min(results)


def _label(peer: Contender) -> str:
    return f"{peer.name} {peer.setting}"


def _timed(contender: Contender, workload: Workload) -> float:
    time.sleep(0.25)  # The last engine's threads may still be spinning.
    return contender.time(workload)
