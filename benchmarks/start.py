"""A warm start, from launching the process to its first token. Exits 1 on a missed target.

Each engine reads SmolLM2 at 16 bits, and tokenises a prompt of 32 tokens. The targets are at most
1.5x the time of llama.cpp, and at most 0.2x that of transformers.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import peers

PROMPT = " the" * 32
CORE = """
import sys
from core import LLM, SamplingParams
params = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True)
print(LLM(sys.argv[1], device="cpu").generate(sys.argv[2], params)[0].outputs[0].text, flush=True)
"""
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(tokens[0, -1:]), flush=True)
"""
TARGETS = {"llama.cpp": 1.5, "transformers": 0.2}
"""The most that core's time may be, relative to each peer's."""


def to_first_byte(*command: object) -> float:
    began = time.perf_counter()
    pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen([*map(str, command)], stdin=nothing, stdout=pipe, stderr=nothing) as run:
        assert run.stdout is not None
        said, seconds = run.stdout.read(1), time.perf_counter() - began
        run.stdout.read()
    if run.returncode or not said:
        raise RuntimeError(f"This failed; run it to see why: {command}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to setup_peers")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--peers", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument(
        "--gguf", type=Path, help="a file with a vocabulary, for core and llama.cpp alone to read"
    )
    arguments = parser.parse_args()
    root = arguments.folder.resolve()
    os.environ.update(peers.NO_TELEMETRY)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    model = arguments.gguf or peers.model_of(root, "core")
    gguf = arguments.gguf or peers.gguf_of(root, 16)
    commands: dict[str, list[object]] = {
        "core": [sys.executable, "-c", CORE, model, PROMPT],
        "llama.cpp": [
            *(root / "llama-build/bin/llama-completion", "-m", gguf, "-c", 256),
            *("-p", PROMPT, "-n", 1, "--temp", 0, "--ignore-eos", "-no-cnv", "--no-warmup"),
            "--no-display-prompt",
        ],
        "transformers": [peers.python_of(root, "transformers"), "-c", TRANSFORMERS, model, PROMPT],
    }
    chosen = ["llama.cpp"] if arguments.gguf else arguments.peers
    commands = {name: commands[name] for name in ["core", *chosen]}
    start = {name: functools.partial(to_first_byte, *words) for name, words in commands.items()}
    _, *rounds = ({name: start[name]() for name in start} for _ in range(arguments.rounds + 1))
    met = True
    for name in commands:
        line = f"{name:13} {statistics.median(each[name] for each in rounds):.3f} s"
        if name in TARGETS:
            share = statistics.median(each["core"] / each[name] for each in rounds)
            line += f"; core takes {share:.2f} times that, and should take at most {TARGETS[name]}"
            met &= share <= TARGETS[name]
        print(line)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
