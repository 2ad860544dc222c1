"""The host's time in warming up a 32-layer Llama's default shapes on Gaudi, in compile mode.

    python -m benchmarks.warm_up [--context 8192 131072] [--layers 32]

It runs the plugin on its stand-in, with torch's own dynamo and AOT autograd. The time is this
process's CPU time, from the start of loading to the end of warm-up. The model is narrow, and has
the ops of Llama-3-8B. A compiled graph returns zeros instead of running, since its arithmetic is
the card's. Intel's graph passes and its compiler are left out too, as the stand-in has neither.

The target is under 5 minutes for each context. Exits 1 if that is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from core import LLM, SamplingParams
from core_plugin_hpu import cards

TARGET = 300
STEPS = 200
STANDIN = Path(__file__).parents[1] / "plugins/hpu/tests/standin"
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 512,
}


def install_standin(root: Path) -> None:
    """A host with one card."""
    (card := root / "sys/class/accel/accel0/device").mkdir(parents=True)
    (card / "device_type").write_text("GAUDI2\n")
    (card / "module_id").write_text("0\n")
    (root / "dev/accel").mkdir(parents=True)
    (root / "dev/accel/accel0").touch()
    os.environ.update(STANDIN_ROOT=str(root), STANDIN_MEMORY=str(96 << 30), PT_HPU_LAZY_MODE="0")
    os.environ["CORE_CACHE_DIR"] = str(root / "cache")
    sys.path.insert(0, str(STANDIN))
    cards.ROOT = root


def hollow(check: Callable[..., Any]) -> Callable[..., Any]:
    """The stand-in's compiler, with graphs that compute nothing."""
    import torch

    def compiler(graph: Any, inputs: Any) -> Callable[..., Any]:
        [results] = list(check(graph, inputs).graph.nodes)[-1].args
        forms = [(x.shape, x.stride(), x.dtype) for x in (node.meta["val"] for node in results)]

        def run(_: Any) -> list[torch.Tensor]:
            return [
                torch.empty_strided(size, step, dtype=kind).zero_() for size, step, kind in forms
            ]

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compiler


def measure(folder: Path, context: int, layers: int) -> float:
    importlib.import_module("core_plugin_hpu.runtime")  # It must come before the bridge.
    bridge = importlib.import_module("habana_frameworks.torch")
    card, compiler = bridge.card, bridge.compiler
    config = MODEL | {"num_hidden_layers": layers, "max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    with mock.patch.object(compiler, "_check", hollow(compiler._check)):
        known, start = len(card.compiled), time.process_time()
        llm = LLM(folder, device="hpu", num_gpu_blocks_override=context // 128, **options)
        seconds = time.process_time() - start
    with contextlib.closing(llm):
        graphs, shapes = card.compiled[known:], llm._engine.runner.settings.shapes
        params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
        start = time.process_time()
        llm.generate([[1, 2, 3]], params, use_tqdm=False)
        step = (time.process_time() - start) / STEPS
        assert len(card.compiled) == known + len(graphs), "A step was compiled after warm-up"
    nodes = sum(len(graph.graph.nodes) for graph in graphs)
    print(
        f"{layers} layers, context {context}: {len(shapes)} shapes in {seconds:.0f} s, as "
        f"{len(graphs)} graphs of {nodes} nodes in all. A decode step takes {1000 * step:.1f} ms"
    )
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, nargs="+", default=[8192, 131072])
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        install_standin(folder := Path(name))
        times = [measure(folder, context, arguments.layers) for context in arguments.context]
    return int(max(times) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
