"""Time core beside its peers on the four workloads at one precision. Exits 1 on a missed target.

Every setting of every peer is tried first. Those close to the fastest then alternate with core for
several rounds, and the figure is the lowest median, over them, of their time divided by core's.

The target in each workload is 1.4x the fastest peer on SmolLM2, and 1.3x on the 1B shape. Over all
workloads and precisions on SmolLM2, the geometric mean should be 2x, which one run cannot check.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import peers, race
from benchmarks.contenders import Contender, PythonEngine
from core.cli.workloads import WORKLOADS
from core.utils.json_files import read_object

TARGETS = {"smollm2": 1.4, "1b": 1.3}


def lineup(arguments: argparse.Namespace) -> tuple[Contender, list[Contender]]:
    root, threads = arguments.folder, arguments.threads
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
    others += race.llama_engines(arguments, gguf)
    quantization = {"quantization": f"int{bits}"} if bits < 16 and not arguments.gguf else {}
    model = gguf if arguments.gguf else original
    ours = PythonEngine("core", Path(sys.executable), model, threads, vocab, quantization)
    return ours, others


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--bits", type=int, choices=(16, 8, 4), default=16)
    parser.add_argument("--shape", choices=peers.SHAPES, default=peers.SHAPES[0])
    parser.add_argument(
        "--gguf", action="store_true", help="give core the same GGUF file as llama.cpp"
    )
    arguments = race.parse(parser)
    ours, others = lineup(arguments)
    try:
        ratios = {}
        for name in arguments.workloads:
            print(name, flush=True)
            ratios[name] = race.race(ours, others, WORKLOADS[name], arguments).ratio.median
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
