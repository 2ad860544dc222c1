"""What adapters cost: requests spread over LoRA adapters, against the same on the base model.

    python -m benchmarks.lora [--model NAME] [--adapters 8] [--slots 8] [--rank 16]

The adapters are random and change every linear layer but the LM head, as peft's "all-linear" does.
The base model runs in an engine without `enable_lora`.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.paired import seconds, speed_ratio
from core import LLM, LoRARequest, SamplingParams
from core.config import NO_SPECULATION, EngineConfig
from core.graph.lora import HEAD, linear_modules
from core.loader.model_info import load_model_info
from core.plugin import Graph


def random_adapters(graph: Graph, count: int, rank: int, folder: Path) -> list[LoRARequest]:
    modules = linear_modules(graph)
    rng, requests = np.random.default_rng(0), []
    for number in range(1, count + 1):
        tensors = {}
        for name in sorted(modules.keys() - {HEAD}):
            outputs, inputs = modules[name].shape
            for letter, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                values = rng.normal(0, 0.02, shape).astype(np.float32)
                tensors[f"base_model.model.{name}.lora_{letter}.weight"] = values
        (own := folder / str(number)).mkdir()
        save_file(tensors, own / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (own / "adapter_config.json").write_text(json.dumps(settings))
        requests.append(LoRARequest(str(number), number, str(own)))
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    sizes = {"requests": 32, "adapters": 8, "slots": 8, "rank": 16, "prompt": 128, "output": 64}
    for name, default in (sizes | {"rounds": 5}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()

    options = {name: getattr(given, name) for name in ("device", "dtype", "quantization")}
    options |= {"enable_prefix_caching": False, "speculative_config": NO_SPECULATION}
    options["max_model_len"] = given.prompt + given.output
    base = LLM(given.model, **options)
    slotted = LLM(
        given.model, enable_lora=True, max_loras=given.slots, max_lora_rank=given.rank, **options
    )
    tokens = np.random.default_rng(0).integers(10, 300, (given.requests, given.prompt))
    prompts: list[list[int]] = tokens.tolist()
    params = SamplingParams(temperature=0, max_tokens=given.output, ignore_eos=True)

    def timed(llm: LLM, adapters: list[LoRARequest] | None) -> float:
        return seconds(lambda: llm.generate(prompts, params, lora_request=adapters, use_tqdm=False))

    with tempfile.TemporaryDirectory() as folder:
        graph = load_model_info(EngineConfig(model=given.model)).graph
        adapters = random_adapters(graph, given.adapters, given.rank, Path(folder))
        spread = [adapters[i % len(adapters)] for i in range(given.requests)]
        for label, each in (f"{len(adapters)} adapters", spread), ("no adapter", None):
            ratio = speed_ratio(
                lambda each=each: timed(slotted, each),  # type: ignore[misc]
                lambda: timed(base, None),
                given.rounds,
            )
            print(f"With {label}: {ratio} of the base model's throughput", flush=True)


if __name__ == "__main__":
    main()
