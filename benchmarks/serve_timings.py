"""Load one engine, then time each job that arrives on standard input.

Runs in the engine's own environment, so it imports nothing of this project but for core itself.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Generate = Callable[[list[list[int]], int], list[Any]]
"""Generates greedily, ignoring EOS, and returns each prompt's output tokens."""


def load_core(model: str, threads: int, **options: Any) -> Generate:
    os.environ["CORE_CPU_THREADS"] = str(threads)
    from core import LLM, SamplingParams

    # Random weights repeat themselves, which prompt look-up would turn into speed.
    options.setdefault("speculative_config", {"num_speculative_tokens": 0})
    llm = LLM(model, device="cpu", **options)

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=count)
        return [out.outputs[0].token_ids for out in llm.generate(prompts, params, use_tqdm=False)]

    return generate


def load_transformers(model: str, threads: int, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    network.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        with torch.inference_mode():
            ids = torch.tensor(prompts)
            mask = torch.ones_like(ids)
            out = network.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
        return list(out[:, ids.shape[1] :].tolist())

    return generate


def load_ctranslate2(model: str, threads: int, compute_type: str) -> Generate:
    import ctranslate2

    with open(f"{model}/vocabulary.json", encoding="utf-8") as file:
        vocabulary = json.load(file)
    generator = ctranslate2.Generator(model, compute_type=compute_type, intra_threads=threads)

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        words = [[vocabulary[token] for token in prompt] for prompt in prompts]
        results = generator.generate_batch(
            words, max_length=count, end_token=[], include_prompt_in_result=False
        )
        return [result.sequences_ids[0] for result in results]

    return generate


def load_openvino(model: str, threads: int, chunk: int, **options: Any) -> Generate:
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = chunk
    pipeline = genai.LLMPipeline(
        model, "CPU", scheduler_config=scheduler, INFERENCE_NUM_THREADS=threads, **options
    )

    def generate(prompts: list[list[int]], count: int) -> list[Any]:
        ids = np.array(prompts, dtype=np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return list(pipeline.generate(inputs, config).tokens)

    return generate


def main() -> None:
    engine, model, threads, options = json.loads(sys.argv[1])
    generate: Generate = globals()[f"load_{engine}"](model, threads, **options)
    for line in sys.stdin:
        prompts, count = json.loads(line)
        began = time.perf_counter()
        outputs = generate(prompts, count)
        seconds = time.perf_counter() - began
        if [len(output) for output in outputs] != [count] * len(prompts):
            raise RuntimeError(f"{engine} did not give {count} tokens for each prompt")
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    main()
