"""A random 8B checkpoint in bfloat16, written to disk, loads and generates within 20 GiB.

It needs 15 GiB of disk, and Linux. Exits 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.overheads import peak_bytes
from core import LLM, SamplingParams
from core.config import NO_SPECULATION, EngineConfig
from core.loader.model_info import load_model_info

GIB = 2**30
LIMIT = 20 * GIB
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 16

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def safetensors_header(tensors: Iterable[tuple[str, str, tuple[int, ...], int]]) -> bytes:
    """For tensors that lie end to end, each given as its name, dtype, shape and element size."""
    entries, end = {}, 0
    for name, dtype, shape, itemsize in tensors:
        start, end = end, end + math.prod(shape) * itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_checkpoint(folder: Path, changes: dict[str, Any]) -> int:
    """Returns the bytes of its weights. The safetensors library would hold them all at once."""
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B | changes))
    config = EngineConfig(model=str(folder), load_format="dummy", skip_tokenizer_init=True)
    weights = load_model_info(config).graph.weights
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header((w.name, "BF16", w.shape, 2) for w in weights))
        for weight in weights:
            file.writelines(strip.read().data for _, strip in weight.strips())
    return 2 * sum(weight.size for weight in weights)


def load_and_generate(folder: Path) -> int:
    """Returns the peak of this process's memory."""
    began = time.perf_counter()
    llm = LLM(folder, device="cpu", skip_tokenizer_init=True, speculative_config=NO_SPECULATION)
    loaded = time.perf_counter()
    prompt = random.Random(0).choices(range(llm._model.vocab_size), k=PROMPT_TOKENS)
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    output = llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]
    assert len(output.token_ids) == OUTPUT_TOKENS, f"Generation ended early: {output.finish_reason}"
    print(
        f"Loaded in {loaded - began:.1f} s; {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out in "
        f"{time.perf_counter() - loaded:.1f} s"
    )
    return peak_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder on disk, if the temporary one is in memory")
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes to config.json, for another size"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        stored = write_checkpoint(Path(folder), arguments.config)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak = fresh.submit(load_and_generate, Path(folder)).result()
    print(
        f"{stored / 2e9:.2f}B weights, {stored / GIB:.2f} GiB on disk: a peak of "
        f"{peak / GIB:.2f} GiB (target: at most {LIMIT // GIB})"
    )
    return int(peak > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
