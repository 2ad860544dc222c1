"""Peak memory, Python's share of a decode step, and the time to import core. Linux only.

Each is measured in a fresh process. Exits 1 if a target is missed. The targets are a peak of at
most 1.25x the weights, besides imports and the KV cache in use; Python under 5 percent of a decode
step; and `import core` in under 0.3 s.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.peers import MODEL
from core import LLM, SamplingParams
from core.cli.workloads import WORKLOADS, Workload
from core.config import NO_SPECULATION

MIB = 2**20
WEIGHTS_FACTOR = 1.25
PYTHON_SHARE = 0.05
IMPORT_SECONDS = 0.3


def generate(llm: LLM, workload: Workload, seed: int, temperature: float = 0) -> None:
    params = SamplingParams(
        temperature=temperature, top_p=0.95, ignore_eos=True, max_tokens=workload.output_tokens
    )
    prompts = workload.prompts(llm._model.vocab_size, random.Random(seed))
    llm.generate(prompts, params, use_tqdm=False)


def _status_bytes(name: str) -> int:
    match = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_bytes() -> int:
    return _status_bytes("VmHWM")


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def memory(model: str, name: str) -> bool:
    """The allowance is the weights as stored, times the factor, plus the cache in use."""
    import transformers

    # transformers imports a model's classes only when they are first asked for.
    _ = transformers.AutoConfig.from_pretrained(model), transformers.AutoTokenizer
    imports, workload = peak_bytes(), WORKLOADS[name]
    llm = LLM(model, device="cpu", speculative_config=NO_SPECULATION)
    for seed in range(3):
        generate(llm, workload, seed)
    used, runner = peak_bytes() - imports, llm._engine.runner
    size = {"float32": 4}.get(runner.settings.dtype, 2)
    weights = size * sum(weight.size for weight in llm._model.graph.weights)
    tokens = workload.requests * (workload.prompt_tokens + workload.output_tokens - 1)
    cache = tokens * runner.footprint.per_block / runner.settings.block_size
    factor = (used - cache) / weights
    print(
        f"memory  {name:8} {factor:.2f}x the weights: peak {peak_bytes() / MIB:.0f} MiB, with "
        f"imports {imports / MIB:.0f}, KV cache {cache / MIB:.0f}, weights {weights / MIB:.0f}"
    )
    return factor <= WEIGHTS_FACTOR


def python_share(model: str, name: str, temperature: float) -> bool:
    """Check the share of a decode step that is spent outside the native call."""
    from core_plugin_cpu import native

    llm, workload = LLM(model, device="cpu", speculative_config=NO_SPECULATION), WORKLOADS[name]
    library: Any = native.library()
    step, spans = library.cpu_step, []

    def timed_step(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = step(*arguments)
        spans.append((began, time.perf_counter()))
        return result

    library.cpu_step = timed_step
    shares, gaps = [], []
    for seed in range(5):
        generate(llm, workload, seed, temperature)
        decoding = spans[-workload.output_tokens // 2 :]
        whole = decoding[-1][0] - decoding[0][0]
        outside = whole - sum(end - began for began, end in decoding[:-1])
        shares.append(outside / whole)
        gaps.append(outside / (len(decoding) - 1))
    share = statistics.median(shares)
    micros = statistics.median(gaps) * 1e6
    print(f"python  {name:8} {share:.1%} of a step, {micros:.0f} us, at temperature {temperature}")
    return share < PYTHON_SHARE


def import_time() -> bool:
    script = "import time; t = time.perf_counter(); import core; print(time.perf_counter() - t)"
    command = [sys.executable, "-c", script]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
    print(f"import  core     {seconds:.3f} s")
    return seconds < IMPORT_SECONDS


def in_fresh_process(measure: Callable[..., bool], *arguments: Any) -> bool:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        met = pool.apply(measure, arguments)
        pool.close()
        pool.join()
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments = parser.parse_args()
    met = [in_fresh_process(memory, arguments.model, name) for name in arguments.workloads]
    decoding = [name for name in arguments.workloads if WORKLOADS[name].output_tokens > 1]
    met += [
        in_fresh_process(python_share, arguments.model, name, t)
        for name in decoding
        for t in (0, 0.8)
    ]
    return int(not all([*met, import_time()]))


if __name__ == "__main__":
    sys.exit(main())
