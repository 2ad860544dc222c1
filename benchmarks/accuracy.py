"""KL divergence of each precision from float32 on a text. Exits 1 if a given limit is exceeded.

As llama.cpp's llama-perplexity does, it cuts the text into windows of 512 tokens, and scores the
second half of each.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from benchmarks.peers import MODEL
from benchmarks.workers import new_worker
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.testing import Chunk, Harness

WINDOW = 512
SCORED = range(WINDOW // 2, WINDOW - 1)


def load(model: str, device: str, **options: Any) -> Harness:
    graph = load_model_info(EngineConfig(model=model, skip_tokenizer_init=True)).graph
    limits: dict[str, Any] = {"max_num_batched_tokens": WINDOW, "blocks": WINDOW, "context": WINDOW}
    return Harness(new_worker(device), graph.output, **limits, **options)


def logprobs(model: Harness, tokens: list[int]) -> NDArray[np.float32]:
    logits = model.values([Chunk(tokens, range(1, WINDOW))], SCORED)
    logits = logits - logits.max(1, keepdims=True)
    result: NDArray[np.float32] = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu", help='a plugin, or "torch" on the host')
    parser.add_argument("--windows", type=int, default=10)
    parser.add_argument(
        "--precisions",
        nargs="*",
        default=["auto", "int8-cache", "int8", "int4"],
        metavar="NAME[=MAX_KL]",
    )
    parser.add_argument("--checkpoints", nargs="+", default=[], help="quantised ones, to score too")
    arguments = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(arguments.model).encode(
        arguments.text.read_text(), verbose=False
    )
    if not 0 < arguments.windows <= len(tokens) // WINDOW:
        parser.error(f"the text has {len(tokens) // WINDOW} windows of {WINDOW} tokens")

    limits = dict(precision.partition("=")[::2] for precision in arguments.precisions)
    models = {"float32": load(arguments.model, arguments.device, dtype="float32", dequantize=True)}
    for name in limits:
        options = {"quantization" if name.startswith("int") else "dtype": name}
        if name.endswith("-cache"):
            options = {"kv_cache_dtype": name.removesuffix("-cache")}
        models[name] = load(arguments.model, arguments.device, **options)
    models |= {Path(name).name: load(name, arguments.device) for name in arguments.checkpoints}
    scores: dict[str, list[tuple[float, float, float]]] = {name: [] for name in models}
    for start in range(0, arguments.windows * WINDOW, WINDOW):
        window = tokens[start : start + WINDOW]
        exact = logprobs(models["float32"], window)
        for name, model in models.items():
            ours = exact if name == "float32" else logprobs(model, window)
            divergence = (np.exp(exact) * (exact - ours)).sum(1).mean()
            agreement = (exact.argmax(1) == ours.argmax(1)).mean()
            loss = -ours[range(len(SCORED)), window[SCORED.start + 1 :]].mean()
            scores[name].append((divergence, agreement, loss))

    missed = False
    for name, rows in scores.items():
        divergence, agreement, loss = np.mean(rows, axis=0)
        missed |= not divergence <= float(limits.get(name) or "inf")
        print(
            f"{name:10} mean KL {divergence:.5f}  top-1 {agreement:6.1%}  "
            f"perplexity {np.exp(loss):.2f}  loaded {models[name].footprint.fixed / 1e6:.1f} MB"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
