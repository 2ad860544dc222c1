"""What cache groups save on the CPU. Needs Linux, and exits 1 if a target is missed.

`window`: at 32,000 tokens, a model with five windowed layers to one full layer, as Gemma 3 has,
commits at most a quarter of the memory that it would if every layer kept every block.
`chat`: the second turn of a 4,000-token chat with a recurrent model computes under a tenth of its
history again. The models are narrow, with dummy weights, since neither figure depends on width.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from core import LLM, RequestOutput, SamplingParams
from core.config import NO_SPECULATION

MIB = 2**20
CONTEXT, HISTORY, REPLY, QUESTION = 32_000, 4000, 200, 50
NARROW = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
GEMMA = NARROW | {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
TOKEN_BYTES = 6 * 2 * 256 * 2
"""Of cache, in all of its layers: a key and a value, in 16 bits."""
STEP = 1024
"""The tokens of one step on the CPU, which is no more than a window."""
QWEN = NARROW | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def load(config: dict[str, Any]) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder,
            device="cpu",
            load_format="dummy",
            skip_tokenizer_init=True,
            speculative_config=NO_SPECULATION,
        )


def random_tokens(count: int) -> list[int]:
    return random.Random(count).choices(range(1000), k=count)


def generate(llm: LLM, prompt: list[int], count: int) -> RequestOutput:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return llm.generate([prompt], params, use_tqdm=False)[0]


def committed_bytes() -> int:
    match = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def growth(layer_types: list[str]) -> int:
    """The memory that the process commits for one long request, but for a step's activations.

    One step of a short request commits those first. The long one takes over its cache, which
    therefore counts too.
    """
    llm, prompt = load(GEMMA | {"layer_types": layer_types}), random_tokens(CONTEXT - 1)
    generate(llm, random_tokens(STEP), 1)
    llm.reset_prefix_cache()
    before = committed_bytes() - STEP * TOKEN_BYTES
    generate(llm, prompt, 2)
    return committed_bytes() - before


def window() -> bool:
    sizes = []
    for first_five in "sliding_attention", "full_attention":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            sizes.append(fresh.submit(growth, [first_five] * 5 + ["full_attention"]).result())
    windowed, full = sizes
    print(
        f"window: {windowed / MIB:.1f} MiB at {CONTEXT:,} tokens, against {full / MIB:.1f} MiB "
        f"with every block kept: {windowed / full:.3f} (target: at most 0.25)"
    )
    return 4 * windowed <= full


def chat() -> bool:
    """A template may print a reply as it was generated, or rewrite it to drop its thinking."""
    prompt, met = random_tokens(HISTORY - REPLY), True
    for case in "as generated", "rewritten":
        llm = load(QWEN)
        reply = list(generate(llm, prompt, REPLY).outputs[0].token_ids)
        history = prompt + (reply if case == "as generated" else random_tokens(REPLY))
        cached = generate(llm, history + random_tokens(QUESTION), 1).num_cached_tokens or 0
        print(
            f"chat, with the reply {case}: {HISTORY - cached:,} of {HISTORY:,} tokens computed "
            f"again: {1 - cached / HISTORY:.3f} (target: under 0.1)"
        )
        met &= 10 * (HISTORY - cached) < HISTORY
    return met


def main() -> int:
    checks = {check.__name__: check for check in (window, chat)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=checks, help="run just this one")
    only = parser.parse_args().only
    results = [check() for name, check in checks.items() if only in (None, name)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
