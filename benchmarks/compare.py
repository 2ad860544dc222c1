"""Time core beside its peers on the four workloads at one precision. Exits 1 on a missed target.

Every setting of every peer is tried first. Those close to the fastest then alternate with core for
several rounds, and the figure is the lowest median, over them, of their time divided by core's.

The target in each workload is 1.3x the fastest peer on SmolLM2, and 1.15x on the 1B shape. Over all
workloads and precisions on SmolLM2, the geometric mean should be 1.6x, which one run cannot check.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import peers
from benchmarks.contenders import Contender, LlamaEngine, PythonEngine
from core.cli.workloads import WORKLOADS, Workload
from core.utils.json_files import read_object

TARGETS = {"smollm2": 1.3, "1b": 1.15}
CLOSE = 1.2
"""A setting within this factor of the fastest might be the fastest, on a noisy machine."""


def lineup(arguments: argparse.Namespace) -> tuple[Contender, list[Contender]]:
    root, threads = arguments.folder.resolve(), arguments.threads
    bits, shape = arguments.bits, arguments.shape
    original, gguf = peers.model_of(root, "core", bits, shape), peers.gguf_of(root, bits, shape)
    vocab = read_object(original / "config.json")["vocab_size"]
    others: list[Contender] = [
        PythonEngine(
            name,
            peers.python_of(root, name),
            peers.model_of(root, name, bits, shape),
            threads,
            vocab,
            options,
        )
        for name, settings in peers.python_settings(bits).items()
        for options in settings
    ]
    builds = [
        ("llama.cpp", root / "llama-build/bin"),
        *(b.split("=", 1) for b in arguments.llama_bin),
    ]
    for name, folder in builds:
        tool = Path(folder, "llama-batched-bench").resolve()
        usage = subprocess.run([tool, "--help"], capture_output=True, cwd=root)
        repacks = b"--run-time-repack" in usage.stdout + usage.stderr
        flags = peers.REPACKING_SETTINGS if repacks else peers.LLAMA_SETTINGS
        others += [LlamaEngine(name, tool, gguf, threads, setting) for setting in flags]
    quantization = {"quantization": f"int{bits}"} if bits < 16 and not arguments.gguf else {}
    model = gguf if arguments.gguf else original
    ours = PythonEngine("core", Path(sys.executable), model, threads, vocab, quantization)
    return ours, [
        peer for peer in others if re.search(arguments.only, f"{peer.name} {peer.setting}")
    ]


def timed(contender: Contender, workload: Workload) -> float:
    time.sleep(0.25)  # The last engine's threads may still be spinning.
    return contender.time(workload)


def race(ours: Contender, others: list[Contender], name: str, rounds: int, most: int) -> float:
    workload, first = WORKLOADS[name], {}
    for peer in others:
        first[peer] = timed(peer, workload)
        print(f"{name:8} tried    {peer.name:13} {first[peer]:7.3f} s  {peer.setting}", flush=True)
    close = [
        p for p in sorted(first, key=first.__getitem__) if first[p] <= CLOSE * min(first.values())
    ]
    # Each engine's best setting comes before any engine's second best.
    best = {peer.name: peer for peer in reversed(close)}.values()
    finalists = sorted(close, key=lambda peer: peer not in best)[:most]

    pairs: dict[Contender, list[tuple[float, float]]] = {peer: [] for peer in finalists}
    for _ in range(rounds):
        own = timed(ours, workload)
        for peer in finalists:
            pairs[peer].append((own, timed(peer, workload)))
    medians = []
    for peer, times in pairs.items():
        ratios = [theirs / own for own, theirs in times]
        own, theirs = map(statistics.median, zip(*times, strict=True))
        medians.append(statistics.median(ratios))
        print(
            f"{name:8} finalist {peer.name:13} {theirs:7.3f} s  core {own:.3f} s  "
            f"ratio {medians[-1]:.2f} ({min(ratios):.2f} to {max(ratios):.2f})  {peer.setting}",
            flush=True,
        )
    return min(medians)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--bits", type=int, choices=(16, 8, 4), default=16)
    parser.add_argument("--shape", choices=peers.SHAPES, default=peers.SHAPES[0])
    parser.add_argument(
        "--gguf", action="store_true", help="give core the same GGUF file as llama.cpp"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="filter peers and settings")
    parser.add_argument("--finalists", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--llama-bin", action="append", default=[], metavar="NAME=DIR",
        help="another build of llama-batched-bench, such as ik_llama.cpp's",
    )  # fmt: skip
    arguments = parser.parse_args()
    os.environ.update(
        peers.NO_TELEMETRY, OMP_NUM_THREADS=str(arguments.threads), HF_HUB_OFFLINE="1"
    )
    ours, others = lineup(arguments)
    try:
        ratios = {
            name: race(ours, others, name, arguments.rounds, arguments.finalists)
            for name in arguments.workloads
        }
    finally:
        for contender in ours, *others:
            contender.close()
    target = TARGETS[arguments.shape]
    for name, ratio in ratios.items():
        verdict = "" if ratio >= target else f", below the target of {target}"
        print(f"{name:8} {ratio:.2f}x the fastest peer{verdict}")
    return int(min(ratios.values()) < target)


if __name__ == "__main__":
    sys.exit(main())
