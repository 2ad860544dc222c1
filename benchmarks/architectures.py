"""Time core beside llama.cpp on the same GGUF files, with the shapes of recent models.

The files have random weights, are made on first use, and take 6 GB. In each round core runs between
llama.cpp with flash attention and without. The ratio is the lower of the two settings' medians of
llama.cpp's time over core's. The target is 1 in every line; exits 1 if it is missed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from pathlib import Path

from benchmarks import peers, random_gguf
from benchmarks.compare import timed
from benchmarks.contenders import Contender, LlamaEngine, PythonEngine
from benchmarks.paired import Ratio
from benchmarks.random_gguf import MODELS
from core.cli.workloads import Workload

WORKLOADS = {"decode": Workload(1, 32, 128), "prefill": Workload(1, 512, 1)}
SETTINGS = "-fa on -ub 512", "-fa off -ub 512"
FORMATS = sorted({mix for _, mixes in MODELS.values() for mix in mixes})


def race(ours: Contender, others: list[LlamaEngine], name: str, rounds: int) -> tuple[Ratio, str]:
    """The ratio against llama.cpp's best setting, and a line that reports it."""
    workload, order = WORKLOADS[name], [others[0], ours, *others[1:]]
    times: dict[Contender, list[float]] = {contender: [] for contender in order}
    for number in range(rounds):
        for contender in order[:: -1 if number % 2 else 1]:
            times[contender].append(timed(contender, workload))

    def against(peer: LlamaEngine) -> Ratio:
        ratios = [theirs / own for own, theirs in zip(times[ours], times[peer], strict=True)]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))

    best, tokens = min(others, key=against), max(workload.prompt_tokens, workload.output_tokens)
    own, theirs = (tokens / statistics.median(times[each]) for each in (ours, best))
    return against(best), (
        f"{name:8} core {own:6.1f} tok/s  llama.cpp {theirs:6.1f} tok/s  "
        f"ratio {against(best)}  {best.setting}"
    )


def compare(model: str, mix: str, arguments: argparse.Namespace) -> list[Ratio]:
    path, layout = arguments.folder / "architectures" / f"{model}-{mix}.gguf", MODELS[model][0]()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        random_gguf.write(path, layout, mix)
        os.sync()  # Or the disk would be written to during the timings.
    threads, vocabulary = arguments.threads, layout.keys["vocab_size"]
    options = {"max_model_len": 1024}
    ours = PythonEngine("core", Path(sys.executable), path, threads, vocabulary, options)
    ratios = []
    try:
        for name in arguments.workloads:
            # The tool's own warm-up is enough for decoding, but leaves a prompt's buffers cold.
            others = [
                LlamaEngine("llama.cpp", arguments.tool, path, threads, each, name == "prefill")
                for each in SETTINGS
            ]
            ratio, line = race(ours, others, name, arguments.rounds)
            print(f"{model:21} {mix:7} {line}", flush=True)
            ratios.append(ratio)
    finally:
        ours.close()
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    arguments.folder = arguments.folder.resolve()
    arguments.tool = arguments.folder / "llama-build/bin/llama-batched-bench"
    files = [(m, mix) for m in arguments.models for mix in MODELS[m][1] if mix in arguments.formats]
    if not files or arguments.rounds < 1:
        parser.error("nothing to time: those models do not come in those formats, or no rounds")
    if not arguments.tool.is_file():
        parser.error(f"{arguments.tool} is missing; run python -m benchmarks.setup_peers first")
    os.environ.update(
        peers.NO_TELEMETRY, OMP_NUM_THREADS=str(arguments.threads), HF_HUB_OFFLINE="1"
    )
    lowest = min(ratio.median for model, mix in files for ratio in compare(model, mix, arguments))
    print(f"The lowest ratio is {lowest:.2f} (target: at least 1)")
    return int(lowest < 1)


if __name__ == "__main__":
    sys.exit(main())
