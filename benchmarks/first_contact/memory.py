"""Whether the default cache leaves room for the largest steps, and `close` gives all of it back."""

from __future__ import annotations

import gc
import random
from typing import Any

from benchmarks.first_contact.session import Session
from benchmarks.gpu import SHAPES
from core import SamplingParams
from core.executor.memory import DEFAULT_UTILIZATION, size_text

SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_k": 40, "min_p": 0.05, "seed": 1},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5, "logit_bias": {5: 2.0}},
    {"allowed_token_ids": [5, 6, 7], "logprobs": 20},
    {"top_p": 0.9, "frequency_penalty": 0.5, "logprobs": 5, "prompt_logprobs": 1},
]
LEFT_BEHIND = 256 << 20
"""Torch keeps the workspaces of the vendor's libraries."""


def default_cache(session: Session) -> None:
    llama, api, rng = SHAPES[session.size("1b", "tiny")], session.api, random.Random(0)
    limits = session.size({}, {"max_model_len": 16, "max_num_seqs": 2, "max_num_batched_tokens": 8})
    with session.result("load") as result:
        capabilities = session.plugin.capabilities
        with session.scope():
            before, total = api.mem_get_info()
        llm = session.llm(llama.write(session.folder), load_format="dummy", **limits)
    if result.outcome == "fail":
        return
    sequences = limits.get("max_num_seqs", capabilities.default_max_num_seqs)
    tokens = limits.get("max_num_batched_tokens", capabilities.default_max_num_batched_tokens)

    api.reset_peak_memory_stats()
    with session.result("steps"):
        for sampler in SAMPLERS:
            params = SamplingParams(**sampler, max_tokens=session.size(4, 2), ignore_eos=True)
            for count in session.size((1, sequences), (sequences,)):
                prompts = [rng.choices(range(256), k=tokens // count) for _ in range(count)]
                llm.generate(prompts, params, use_tqdm=False)
    with session.result("peak") as result, session.scope():
        peak = before - api.mem_get_info()[0] + api.max_memory_reserved() - api.memory_reserved()
        allowed = int(DEFAULT_UTILIZATION * total)
        result.figures = {"peak": peak, "allowed": allowed, "total": total}
        result.brief = f"a peak of {peak / 2**30:.2f} GiB, of {allowed / 2**30:.2f} allowed"
        assert peak <= allowed, f"The estimate was too low: {result.brief}"
    with session.result("close") as result:
        llm.close()
        gc.collect()
        with session.scope():
            kept, missing = api.memory_allocated(), before - api.mem_get_info()[0]
            result.figures = {"tensors": kept, "reserved": api.memory_reserved(), "all": missing}
        result.brief = f"{size_text(missing)} still taken after close, {size_text(kept)} by tensors"
        assert kept <= LEFT_BEHIND, result.brief
