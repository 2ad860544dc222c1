"""Whole tiny models through `LLM`, against transformers in float32."""

from __future__ import annotations

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from core.config import EngineConfig
from core.entrypoints.llm import LLM
from core.loader.model_info import load_model_info
from core.outputs import RequestOutput
from core.plugin import DType
from core.sampling_params import SamplingParams
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device
from core.testing.models import TINY, tiny_config, tiny_model

group = CheckGroup("models")

TOLERANCES = {"float32": 2e-4, "float16": 3e-2, "bfloat16": 0.25}
"""The absolute error allowed in a logprob."""
NEW_TOKENS = 8


def _save(device: Device, family: str, dtype: DType, folder: Path) -> Any:
    """Save a checkpoint in `dtype`, and return a float32 model of the same numbers."""
    import torch

    names = ("n_embd", "n_head") if family == "gpt2" else ("hidden_size", "num_attention_heads")
    config = tiny_config(family)
    config[names[0]] = config[names[1]] * device.head_size()
    if "head_dim" in config:
        config["head_dim"] = device.head_size()
    if family == "mixtral" and dtype != "float32":  # Rounding would decide between close experts.
        config["num_experts_per_tok"] = config["num_local_experts"]
    with contextlib.redirect_stderr(io.StringIO()):  # Progress bars.
        model = tiny_model(family, folder, **config)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    model.float()
    for name, buffer in model.named_buffers():  # Undo the rounding of the rotary frequencies.
        buffer.copy_(buffers[name])
    return model


def _compare(output: RequestOutput, model: Any, about: str, tolerance: float) -> None:
    """Compare logprobs on the backend's own tokens, so that a near tie cannot cause divergence."""
    import torch

    prompt, completion = output.prompt_token_ids, output.outputs[0]
    tokens = [*prompt, *completion.token_ids]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    reported = [*(output.prompt_logprobs or [None] * len(prompt)), *(completion.logprobs or [])]
    for position, (token, entry) in enumerate(zip(tokens, reported, strict=True)):
        if entry is None:
            continue
        wanted = expected[position - 1]
        where = f"at position {position}, with a prompt of {len(prompt)} tokens"
        for candidate, found in entry.items():
            expect(
                abs(found.logprob - wanted[candidate]) <= tolerance,
                f"{about} gives token {candidate} a logprob of {found.logprob:.5f} "
                f"{where}; transformers gives {wanted[candidate]:.5f}",
            )
        expect(
            position < len(prompt) or wanted[token] >= wanted.max() - 2 * tolerance,
            f"{about} chose token {token} {where}; transformers chooses {wanted.argmax()}",
        )


@group.check(family=TINY, dtype=DTYPES)
def against_transformers(device: Device, family: str, dtype: DType) -> None:
    device.require_dtype(dtype)
    limits = device.limits(context=128, sequences=4, tokens=32)
    longest = min(limits["max_model_len"] - NEW_TOKENS, 75)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 300, min(n, longest)).tolist() for n in (longest, 1, 17, 33, 6)]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=3)
    scored = greedy.model_copy(update={"prompt_logprobs": 1})

    with tempfile.TemporaryDirectory() as folder:
        model = _save(device, family, dtype, Path(folder))
        options: dict[str, Any] = {"skip_tokenizer_init": True, "device": device.name, **limits}
        device.require_ops(load_model_info(EngineConfig(model=folder, **options)).graph)
        with contextlib.closing(LLM(folder, dtype=dtype, **options)) as llm:
            # The second time, the prompts' blocks come from the prefix cache.
            for params in scored, greedy:
                for output in llm.generate(prompts, params, use_tqdm=False):
                    _compare(output, model, f"A tiny {family} in {dtype}", TOLERANCES[dtype])


@group.check(family=("gemma2", "mixtral"))
def with_further_ops(device: Device, family: str) -> None:
    """Soft caps, sliding windows and MoE in a model. Their op checks cover the other dtypes."""
    against_transformers(device, family, device.dtype)
