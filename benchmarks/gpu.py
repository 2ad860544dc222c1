"""Conformance, then speed beside transformers and vLLM, on Llama shapes with random weights.

It downloads nothing. Exits 1 if conformance or an engine fails, or if core rejects a kernel or
captures a graph after warm-up. The targets, which this does not enforce, are for one request on an
H100: 85 percent of the measured memory bandwidth at 8B, and 70 at 1B.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.floors import graph_of, step_work
from core.cli.workloads import WORKLOADS, Workload

TORCH_DEVICES = {"cuda": "cuda", "rocm": "cuda", "xpu": "xpu"}
ENGINES = ["core", "transformers", "vllm"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
TARGETS = {"8b": 0.85, "1b": 0.70}
"""The share of the measured bandwidth at which one request should decode."""


class Llama(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool

    def config(self) -> dict[str, Any]:
        return self._asdict() | {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "max_position_embeddings": 131072,
            "torch_dtype": "bfloat16",
        }

    def write(self, folder: Path) -> Path:
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder


SHAPES = {
    "1b": Llama(2048, 8192, 16, 32, 8, 128256, True),
    "8b": Llama(4096, 14336, 32, 32, 8, 128256, False),
    "tiny": Llama(64, 96, 1, 4, 2, 256, True),
}
TINY_WORKLOADS = {"decode": Workload(1, 4, 6), "batch": Workload(2, 4, 2)}


def run_engine(python: str, job: dict[str, Any]) -> dict[str, Any] | None:
    """In a process of its own, so that each has all of the device. None if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        script, results = Path(__file__).with_name("gpu_timings.py"), Path(folder, "results.json")
        job = job | {"results": str(results)}
        command = [python, str(script), json.dumps(job)]
        if subprocess.run(command, env=os.environ | OFFLINE, stdout=sys.stderr).returncode:
            return None
        found: dict[str, Any] = json.loads(results.read_text())
    return found


def compare(
    shape: str, folder: Path, engines: dict[str, str], arguments: argparse.Namespace
) -> bool:
    llama, workloads = SHAPES[shape], TINY_WORKLOADS if shape == "tiny" else WORKLOADS
    _, prompt, output = workloads["decode"]
    job = {
        "model": str(llama.write(folder)),
        "vocab_size": llama.vocab_size,
        "plugin": arguments.device,
        "dtype": arguments.dtype,
        "rounds": arguments.rounds,
        "workloads": workloads | {"first token": Workload(1, prompt, 1)},
    }
    work = step_work(graph_of(folder, dummy=True), [(prompt + output // 2, 1)])
    bandwidth, source, all_ran = 1e9 * (arguments.bandwidth or 0), "given", True
    for engine, python in engines.items():
        device = (engine != "core" and arguments.peers_on) or TORCH_DEVICES[arguments.device]
        needs_bandwidth = engine == "core" and not bandwidth
        own = {"engine": engine, "device": device, "needs_bandwidth": needs_bandwidth}
        if (found := run_engine(python, job | own)) is None:
            print(f"{shape:4} {engine:12} failed; its error is above", flush=True)
            all_ran = False
            continue
        seconds = found["seconds"]
        for name, (requests, given, made) in workloads.items():
            tokens, kind = (given, "prompt") if made == 1 else (made, "output")
            rate = requests * tokens / seconds[name]
            print(f"{shape:4} {engine:12} {name:8} {rate:10.1f} {kind} tokens/s on {device}")
        if needs_bandwidth:
            bandwidth, source = found["bandwidth"], "measured by a copy"
        if bandwidth:
            step = (seconds["decode"] - seconds["first token"]) / (output - 1)
            share = work.bytes / step / bandwidth
            has_target = engine == "core" and shape in TARGETS
            target = f"; the target is {TARGETS[shape]:.0%}" if has_target else ""
            print(
                f"{shape:4} {engine:12} {step * 1e3:.3f} ms per token for one request, {share:.0%} "
                f"of a memory bandwidth of {bandwidth / 1e9:.0f} GB/s ({source}){target}",
                flush=True,
            )
    return all_ran


def has_vllm() -> bool:
    """The package of that name that runs on core is no peer."""
    found = importlib.metadata.distributions(name="vllm")
    return any(not each.version.endswith("+core") for each in found)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=TORCH_DEVICES)
    parser.add_argument("-k", default="", help="run only the conformance checks with this in them")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=3, help="the median of these is reported")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="in place of a timed copy")
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    parser.add_argument("--peers-on", metavar="DEVICE", help="another device for transformers")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    conformance = [sys.executable, "-m", "core", "conformance", arguments.device]
    if subprocess.run([*conformance, "-k", arguments.k]).returncode:
        return 1
    engines = {name: sys.executable for name in ENGINES if name in arguments.engines}
    if "vllm" in engines and arguments.vllm:
        engines["vllm"] = arguments.vllm
    elif "vllm" in engines and not has_vllm():
        del engines["vllm"]
        print("Leaving out vLLM, which is not installed; see --vllm")
    with tempfile.TemporaryDirectory() as folder:
        ran = [compare(shape, Path(folder), engines, arguments) for shape in arguments.shapes]
    return int(not all(ran))


if __name__ == "__main__":
    sys.exit(main())
