"""Time core beside llama.cpp and its forks on the same GGUF files, with published models' shapes.

The files have random weights, are made on first use, and take about 25 GB in all. The targets are
1.3x the fastest peer in every line and 1.6x in geometric mean; exits 1 if one is missed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from pathlib import Path

from benchmarks import race, random_gguf
from benchmarks.contenders import PythonEngine
from benchmarks.gguf_shapes import MODELS
from core.cli.workloads import Workload

WORKLOADS = {
    "decode": Workload(1, 32, 64),
    "prefill": Workload(1, 512, 1),
    "batch": Workload(8, 64, 32),
}
FORMATS = sorted({mix for _, mixes in MODELS.values() for mix in mixes})
LOWEST, MEAN = 1.3, 1.6


def compare(model: str, mix: str, arguments: argparse.Namespace) -> list[float]:
    path, layout = arguments.folder / "architectures" / f"{model}-{mix}.gguf", MODELS[model][0]()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        random_gguf.write(path, layout, mix)
    vocabulary, options = layout.keys["vocab_size"], {"max_model_len": 1024}
    ours = PythonEngine("core", Path(sys.executable), path, arguments.threads, vocabulary, options)
    others = list(race.llama_engines(arguments, path))
    able = {name: peer.reads_model() for name, peer in {p.name: p for p in others}.items()}
    others = [peer for peer in others if able[peer.name]]
    ratios = []
    try:
        ours.time(Workload(1, 1, 1))
        os.sync()  # Or new files would be written to the disk during the timings.
        for name in arguments.workloads:
            result = race.race(ours, others, WORKLOADS[name], arguments)
            print(f"{model:23} {mix:7} {name:8} {result}", flush=True)
            ratios.append(result.ratio.median)
    finally:
        ours.close()
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = race.parse(parser)
    files = [(m, mix) for m in arguments.models for mix in MODELS[m][1] if mix in arguments.formats]
    if not files:
        parser.error("nothing to time: those models do not come in those formats")
    ratios = [ratio for model, mix in files for ratio in compare(model, mix, arguments)]
    lowest, mean = min(ratios), statistics.geometric_mean(ratios)
    print(f"Lowest {lowest:.2f} (target {LOWEST}); geometric mean {mean:.2f} (target {MEAN})")
    return int(lowest < LOWEST or mean < MEAN)


if __name__ == "__main__":
    sys.exit(main())
