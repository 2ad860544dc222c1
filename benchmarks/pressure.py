"""What sampling, a busy neighbour and a long queue cost on the CPU. Exits 1 on a missed target.

The targets are: sampling with penalties takes at most 1.05x the time of greedy decoding; 0.4x of
the speed remains beside a busy process; and ten times the requests take at most ten times as long.
"""

from __future__ import annotations

import argparse
import functools
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.paired import Ratio, seconds, speed_ratio
from benchmarks.peers import MODEL
from core import LLM, SamplingParams
from core.cli.workloads import WORKLOADS, Workload
from core.config import NO_SPECULATION
from core.testing import tiny_model

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
RNG = random.Random(0)


def run(llm: LLM, workload: Workload, **settings: Any) -> float:
    prompts = workload.prompts(llm._model.vocab_size, RNG)
    settings = {"temperature": 0, "max_tokens": workload.output_tokens, **settings}
    params = SamplingParams(ignore_eos=True, **settings)
    return seconds(lambda: llm.generate(prompts, params, use_tqdm=False))


def ten_runs(llm: LLM, workload: Workload) -> float:
    return sum(run(llm, workload) for _ in range(10))


def beside_a_busy_process(llm: LLM, workload: Workload) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, {max(os.sched_getaffinity(0))})
            return run(llm, workload)
        finally:
            busy.kill()


def report(name: str, ratio: Ratio, target: float) -> bool:
    print(f"{name:48} {ratio}, target {target:.2f}", flush=True)
    return ratio.median >= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    llm, met = LLM(arguments.model, device="cpu", speculative_config=NO_SPECULATION), []
    for name in "decode", "batch":
        greedy = functools.partial(run, llm, WORKLOADS[name])
        ratio = speed_ratio(functools.partial(greedy, **SAMPLING), greedy, arguments.rounds)
        met.append(report(f"{name}: speed when sampling", ratio, 1 / 1.05))
        crowded = functools.partial(beside_a_busy_process, llm, WORKLOADS[name])
        ratio = speed_ratio(crowded, greedy, arguments.rounds)
        met.append(report(f"{name}: speed beside a busy process", ratio, 0.4))

    with tempfile.TemporaryDirectory() as folder:  # So small that the engine's own work shows.
        tiny_model("llama", Path(folder))
        tiny = LLM(folder, device="cpu", speculative_config=NO_SPECULATION)
    for count in 25, 250, 2500:
        few, many = Workload(count, 16, 8), Workload(10 * count, 16, 8)
        at_once = functools.partial(run, tiny, many)
        in_turn = functools.partial(ten_runs, tiny, few)
        ratio = speed_ratio(at_once, in_turn, arguments.rounds)
        met.append(report(f"{10 * count} requests against ten runs of {count}", ratio, 1))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
