"""Times one engine for benchmarks/gpu.py. It may run in vLLM's environment, which lacks core."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging.handlers
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

Generate = Callable[[list[list[int]], int], int]
"""Takes prompts and the output length of each, and returns the total number of tokens generated."""

WARM_UPS = 2
"""A compiled transformers model records its graphs only on the second call."""
COPIES, COPIED_BYTES = 8, 1 << 30
FALLBACKS = "Using the reference for", "had to be compiled after warm-up"


def engine(job: dict[str, Any]) -> Generate:
    """Core and vLLM take the same calls."""
    module = importlib.import_module(job["engine"])
    if module.__version__.endswith("+core"):
        raise SystemExit("This vllm is the package that runs on core; give --vllm the real one")
    workloads = job["workloads"].values()
    own = {"device": job["plugin"], "speculative_config": {"num_speculative_tokens": 0}}
    llm = module.LLM(
        job["model"],
        dtype=job["dtype"],
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=max(prompt + output for _, prompt, output in workloads),
        max_num_seqs=max(requests for requests, _, _ in workloads),
        **own if job["engine"] == "core" else {},
    )

    def generate(prompts: list[list[int]], count: int) -> int:
        params = module.SamplingParams(
            temperature=0, ignore_eos=True, max_tokens=count, detokenize=False
        )
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(given, params, use_tqdm=False)
        return sum(len(result.outputs[0].token_ids) for result in results)

    return generate


def transformers(job: dict[str, Any]) -> Generate:
    """With a static cache, for which `generate` compiles the decode step on a GPU."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_default_dtype(getattr(torch, job["dtype"]))
    with torch.device(job["device"]):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"])).eval()
    torch.set_default_dtype(torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], count: int) -> int:
        ids = torch.tensor(prompts, device=job["device"])
        made = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=count,
            cache_implementation="static",
        )
        return int(made.cpu().numel() - ids.numel())

    return generate


@contextlib.contextmanager
def without_fallbacks() -> Iterator[None]:
    """Raises afterwards if core has put the reference in a kernel's place, or captured too late."""
    log, seen = logging.getLogger("core"), logging.handlers.BufferingHandler(sys.maxsize)
    log.addHandler(seen)
    try:
        yield
    finally:
        log.removeHandler(seen)
        messages = [record.getMessage() for record in seen.buffer]
        print(*messages, sep="\n", end="\n" * bool(messages), file=sys.stderr)
    if faults := [each for each in messages if any(text in each for text in FALLBACKS)]:
        raise RuntimeError("; ".join(faults))


def seconds_on(device: str, work: Callable[[], object], repeats: int) -> float:
    """For one call of `work`, at best. Call this with the GPU current."""
    api, times = getattr(torch, device), []
    for _ in range(3):
        api.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        api.synchronize()
        times.append(time.perf_counter() - began)
    return min(times) / repeats


def bandwidth(device: str, size: int = COPIED_BYTES) -> float:
    """The bytes that a copy reads and writes in a second."""
    with getattr(torch, device).device(0):
        source, target = torch.zeros((2, size), dtype=torch.uint8, device=device)
        return 2 * size / seconds_on(device, lambda: target.copy_(source), COPIES)


def main(job: dict[str, Any]) -> None:
    with without_fallbacks():
        generate = transformers(job) if job["engine"] == "transformers" else engine(job)
    rng, ids, seconds = random.Random(0), range(job["vocab_size"]), {}
    for name, (requests, prompt, output) in job["workloads"].items():
        times = []
        for _ in range(WARM_UPS + job["rounds"]):
            prompts = [rng.choices(ids, k=prompt) for _ in range(requests)]
            with without_fallbacks():
                began = time.perf_counter()
                made = generate(prompts, output)
                times.append(time.perf_counter() - began)
            if made != requests * output:
                raise RuntimeError(f"{name} gave {made} tokens instead of {requests * output}")
        seconds[name] = statistics.median(times[WARM_UPS:])
    results: dict[str, Any] = {"seconds": seconds}
    if job["needs_bandwidth"]:
        del generate  # That frees the KV cache.
        results["bandwidth"] = bandwidth(job["device"])
    Path(job["results"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
