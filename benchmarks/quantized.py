"""The speed and memory of quantised checkpoints with random weights. Exits 1 if a target is missed.

"speed" times the 1B shape beside the same shape quantised at load. "memory" loads it on the CPU
plugin and on the torch worker, and "gpt-oss" loads that model's 20B shape. They need Linux, and
4 GB of disk; the last needs 14 GB.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import large_model, random_quantized
from benchmarks.overheads import peak_bytes, resident_bytes
from benchmarks.paired import seconds, speed_ratio
from benchmarks.peers import SHAPE_1B
from benchmarks.workers import new_worker
from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.testing import Chunk, Harness

GIB = 2**30
BASES = {"gptq": ("int4", 0.85), "awq": ("int4", 0.85), "fp8": ("int8", 0.75)}
"""For each method, the precision to compare with, and the lowest ratio of decode speeds."""
WORKLOADS = {"decode": (32, 64), "prefill": (512, 1)}
MOST_RESIDENT, MOST_FOR_GPT_OSS = 1.25, 16 * GIB


def generate(llm: LLM, prompt_tokens: int, output_tokens: int) -> float:
    prompt = random.choices(range(SHAPE_1B["vocab_size"]), k=prompt_tokens)
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    return seconds(lambda: llm.generate([prompt], params, use_tqdm=False))


def speed(scratch: Path, rounds: int) -> Iterator[bool]:
    load = functools.partial(LLM, device="cpu", skip_tokenizer_init=True, max_model_len=1024)
    (scratch / "floats").mkdir()
    large_model.write_checkpoint(scratch / "floats", SHAPE_1B)
    for method, (name, target) in BASES.items():
        folder = random_quantized.write(method, scratch / "quantized")
        pair = load(folder), load(scratch / "floats", quantization=name)
        os.sync()  # Or the disk would be written to during the timings.
        for workload, sizes in WORKLOADS.items():
            ours, base = (functools.partial(generate, llm, *sizes) for llm in pair)
            ratio = speed_ratio(ours, base, rounds)
            print(
                f"{method:5} {workload:8} {max(sizes) / ours():6.1f} tok/s, {ratio} of {name}'s"
                + f" (target: at least {target})" * (workload == "decode"),
                flush=True,
            )
            yield workload != "decode" or ratio.median >= target


def growth(folder: Path, device: str) -> tuple[int, int, int]:
    """What a loaded model adds to the process, the most that it ever did, and its 16-bit size."""
    graph = load_model_info(EngineConfig(model=str(folder), skip_tokenizer_init=True)).graph
    worker = new_worker(device)
    before = resident_bytes()
    with Harness(worker, graph.output, blocks=1, max_num_seqs=1, max_num_batched_tokens=8) as model:
        model.values([Chunk(range(8), [1])], [7])
        floats = 2 * sum(weight.size for weight in graph.weights)
        return resident_bytes() - before, peak_bytes() - before, floats


def memory(scratch: Path, rounds: int) -> Iterator[bool]:
    for method in BASES:
        folder = random_quantized.write(method, scratch)
        stored = (folder / "model.safetensors").stat().st_size
        for worker in "cpu", "torch":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                resident, peak, floats = fresh.submit(growth, folder, worker).result()
            print(
                f"{method:5} {worker:6} a file of {stored / GIB:.2f} GiB: resident "
                f"{resident / stored:.2f} times that (target: at most {MOST_RESIDENT}), peak "
                f"{peak / stored:.2f} (in 16 bits the model is {floats / stored:.2f})",
                flush=True,
            )
            yield resident <= MOST_RESIDENT * stored and peak < floats


def gpt_oss(scratch: Path, rounds: int) -> Iterator[bool]:
    stored = (random_quantized.write("mxfp4", scratch) / "model.safetensors").stat().st_size
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(large_model.load_and_generate, scratch).result()
    print(
        f"{stored / GIB:.2f} GiB on disk: a peak of {peak / GIB:.2f} GiB "
        f"(target: under {MOST_FOR_GPT_OSS // GIB})"
    )
    yield peak < MOST_FOR_GPT_OSS


PARTS: dict[str, Callable[[Path, int], Iterator[bool]]] = {
    "speed": speed,
    "memory": memory,
    "gpt-oss": gpt_oss,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--scratch", help="a folder on disk, if the temporary one is in memory")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        os.environ["CORE_CPU_CACHE_GIB"] = "0"  # These weights are never loaded again.
        return int(not all(list(PARTS[arguments.part](Path(scratch), arguments.rounds))))


if __name__ == "__main__":
    sys.exit(main())
