"""Whole tiny models through `LLM`, against transformers, and against their graphs' equations."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from core.config import EngineConfig
from core.entrypoints.llm import LLM
from core.loader import hf_config
from core.loader.model_info import load_model_info
from core.outputs import RequestOutput
from core.plugin import DType, Graph
from core.sampling_params import SamplingParams
from core.testing.conformance import maths
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.maths import Array
from core.testing.models import TINY, tiny_config, tiny_model

group = CheckGroup("models")

TOLERANCES = {"float32": 2e-4, "float16": 3e-2, "bfloat16": 0.25}
"""The absolute error allowed in a logprob."""
NEW_TOKENS = 8


Logits = Callable[[list[int]], Array]
"""Gives the logits that are expected after each token of a sequence."""


def _config(device: Device, family: str, dtype: DType) -> dict[str, Any]:
    if not hf_config.is_known(family):
        raise Skip(f"the installed transformers is older than {family}")
    names = ("n_embd", "n_head") if family == "gpt2" else ("hidden_size", "num_attention_heads")
    config = tiny_config(family)
    config[names[0]] = config[names[1]] * device.head_size()
    if "head_dim" in config:
        config["head_dim"] = device.head_size()
    if family == "mixtral" and dtype != "float32":  # Rounding would decide between close experts.
        config["num_experts_per_tok"] = config["num_local_experts"]
    return config


def _save(family: str, config: dict[str, Any], dtype: DType, folder: Path) -> Logits:
    """Save a checkpoint in `dtype`, and have transformers run the same numbers in float32."""
    import torch

    with contextlib.redirect_stderr(io.StringIO()):  # Progress bars.
        model = tiny_model(family, folder, **config)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    model.float()
    for name, buffer in model.named_buffers():  # Undo the rounding of the rotary frequencies.
        buffer.copy_(buffers[name])
    return lambda tokens: model(torch.tensor([tokens])).logits[0].detach().numpy()


def _compare(
    output: RequestOutput, logits: Logits, about: str, judge: str, tolerance: float
) -> None:
    """Compare logprobs on the backend's own tokens, so that a near tie cannot cause divergence."""
    prompt, completion = output.prompt_token_ids, output.outputs[0]
    tokens = [*prompt, *completion.token_ids]
    expected = logits(tokens).astype(np.float64)
    expected -= np.logaddexp.reduce(expected, 1, keepdims=True)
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
                f"{where}; {judge} gives {wanted[candidate]:.5f}",
            )
        expect(
            position < len(prompt) or wanted[token] >= wanted.max() - 2 * tolerance,
            f"{about} chose token {token} {where}; {judge} chooses {wanted.argmax()}",
        )


def _generate(device: Device, dtype: DType, folder: str, **options: Any) -> list[RequestOutput]:
    limits = device.limits(context=128, sequences=4, tokens=32)
    longest = min(limits["max_model_len"] - NEW_TOKENS, 75)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 300, min(n, longest)).tolist() for n in (longest, 1, 17, 33, 6)]
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=3)
    scored = greedy.model_copy(update={"prompt_logprobs": 1})
    options |= {"skip_tokenizer_init": True, "device": device.name, "dtype": dtype, **limits}
    with contextlib.closing(LLM(folder, **options)) as llm:
        # The second time, the prompts' blocks come from the prefix cache.
        return [o for each in (scored, greedy) for o in llm.generate(prompts, each, use_tqdm=False)]


def _graph(device: Device, folder: str, **options: Any) -> Graph:
    graph = load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True, **options)).graph
    device.require_ops(graph)
    return graph


@group.check(family=TINY, dtype=DTYPES)
def against_transformers(device: Device, family: str, dtype: DType) -> None:
    device.require_dtype(dtype)
    if not importlib.util.find_spec("torch"):
        raise Skip("transformers runs no model without torch")
    with tempfile.TemporaryDirectory() as folder:
        logits = _save(family, _config(device, family, dtype), dtype, Path(folder))
        _graph(device, folder)
        for output in _generate(device, dtype, folder):
            about = f"A tiny {family} in {dtype}"
            _compare(output, logits, about, "transformers", TOLERANCES[dtype])


@group.check(family=("gemma2", "gemma3_text", "mixtral"))
def with_further_ops(device: Device, family: str) -> None:
    """Soft caps, windows, two ropes and MoE in a model. Their op checks cover the other dtypes."""
    against_transformers(device, family, device.dtype)


@group.check(family=("llama", "qwen3_5_text"))
def against_equations(device: Device, family: str) -> None:
    """This needs no torch. The second family is recurrent, and has the engine hand out slots."""
    config = _config(device, family, device.dtype) | {"model_type": family}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        graph = _graph(device, folder, load_format="dummy")
        if graph.state_bytes and not device.has_groups:
            raise Skip("the worker has no size_groups")
        logits, about = functools.partial(maths.evaluate, graph), f"A tiny {family}"
        for output in _generate(device, device.dtype, folder, load_format="dummy"):
            _compare(output, logits, about, "float64", TOLERANCES[device.dtype])
