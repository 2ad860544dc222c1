"""The host's time in warming up a 32-layer Llama's default shapes on Neuron's XLA path.

    .venv-xla/bin/python -m benchmarks.warm_up_xla [--layers 32]

It runs the plugin on XLA's CPU device. The time is this process's CPU time, from the start of
loading to the end of warm-up. It includes XLA's own compiler, unoptimised, and one run of each
shape; neuronx-cc is left out. The model is narrow, and has the ops of Llama-3-8B.

The target is under 5 minutes. Exits 1 if that is missed.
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
from pathlib import Path
from typing import Any

from core import LLM, SamplingParams

TARGET = 300
STEPS = 30
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "float32",
    "hidden_size": 16,
    "intermediate_size": 56,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
}
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    layers = parser.parse_args().layers
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", XLA_FLAGS=QUICK)
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": layers}))
        start = time.process_time()
        llm = LLM(folder, device="neuron", num_gpu_blocks_override=256, **options)
        seconds = time.process_time() - start
    with contextlib.closing(llm):
        runner, start = llm._engine.runner, time.thread_time()
        params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
        llm.generate([[1, 2, 3]], params, use_tqdm=False)
        step = (time.thread_time() - start) / STEPS
        assert not runner.compilations, "A step was compiled after warm-up"
    graphs = importlib.import_module("torch_xla.debug.metrics").metric_data("CompileTime")[0]
    print(
        f"{layers} layers, {runner.capabilities.description}: {len(runner.settings.shapes)} shapes "
        f"in {seconds:.0f} s, as {graphs} graphs. Python takes {1000 * step:.0f} ms a step"
    )
    return int(seconds >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
