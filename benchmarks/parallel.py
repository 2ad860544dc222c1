"""Two ranks of one thread beside one rank of two, on a random model of Llama-3.2-1B's shape.

Linux only. The targets for tensor parallelism are at least 0.85x the decode speed of one rank, and
at most 0.6x its memory in each rank. Exits 1 if one is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.peers import SHAPE_1B
from core import LLM, SamplingParams
from core.cli.workloads import WORKLOADS, Workload
from core.config import NO_SPECULATION

MIN_SPEED = 0.85
MAX_MEMORY_SHARE = 0.6
MIB = 2**20


def start(folder: str, threads: int, tensor_size: int = 1, stages: int = 1) -> LLM:
    os.environ["CORE_CPU_THREADS"] = str(threads)
    return LLM(
        folder,
        device="cpu",
        load_format="dummy",
        skip_tokenizer_init=True,
        tensor_parallel_size=tensor_size,
        pipeline_parallel_size=stages,
        speculative_config=NO_SPECULATION,
    )


def timed(llm: LLM, workload: Workload, seed: int) -> float:
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=workload.output_tokens)
    prompts = workload.prompts(SHAPE_1B["vocab_size"], random.Random(seed))
    time.sleep(0.25)  # The other's threads may still be spinning.
    began = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - began


def race(single: LLM, ranks: LLM, name: str, rounds: int) -> float:
    workload = WORKLOADS[name]
    times = [(timed(single, workload, n), timed(ranks, workload, n)) for n in range(rounds)]
    ratios = [one / two for one, two in times]
    one, two = map(statistics.median, zip(*times, strict=True))
    print(
        f"{name:8} one rank {one:.2f} s, two ranks {two:.2f} s: {statistics.median(ratios):.2f}x "
        f"as fast ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return statistics.median(ratios)


def peak_bytes(process: psutil.Process) -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert match
    return int(match[1]) * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--also", nargs="+", choices=WORKLOADS, default=[], help="with no target")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pipeline", action="store_true", help="two stages, with no speed target")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(SHAPE_1B))
        split = (1, 2) if arguments.pipeline else (2, 1)
        ranks = stack.enter_context(contextlib.closing(start(folder, 1, *split)))
        before = psutil.Process().memory_info().rss
        single = stack.enter_context(contextlib.closing(start(folder, 2)))
        for llm in single, ranks:
            timed(llm, Workload(1, 32, 8), seed=-1)

        # Compare with one rank's memory, not the checkpoint's size: the backend compresses weights.
        whole = psutil.Process().memory_info().rss - before
        largest = max(map(peak_bytes, psutil.Process().children(recursive=True)))
        print(
            f"memory   one rank adds {whole / MIB:.0f} MiB to its process; the larger of two peaks "
            f"at {largest / MIB:.0f} MiB, interpreter included: {largest / whole:.2f}x",
            flush=True,
        )
        speed = race(single, ranks, "decode", arguments.rounds)
        for name in arguments.also:
            race(single, ranks, name, arguments.rounds)
    return 0 if arguments.pipeline else int(speed < MIN_SPEED or largest > MAX_MEMORY_SHARE * whole)


if __name__ == "__main__":
    sys.exit(main())
