"""What transformers gives for the same tokens on the GPU: in float32, and rounding as core does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.first_contact.session import Session
from core import LoRARequest
from core.plugin.step import Floats

WHOLE, CHUNK = 2048, 256
"""A longer prompt goes in chunks, since eager attention holds all of its scores."""


class Request(NamedTuple):
    prompt: list[int]
    forced: list[int]
    """The tokens that core is made to generate, so that the answers can be known beforehand."""
    adapter: LoRARequest | None


class Expected(NamedTuple):
    """A row of logprobs for each forced token; from an encoder, one row with the embedding."""

    exact: Floats
    rounded: Floats


def expected(session: Session, model: Any, requests: Sequence[Request]) -> list[Expected]:
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # Some devices have no .data.
    with session.scope():
        model.to(session.device)
        rounded = [_rows(session, model, request) for request in requests]
        torch.nn.Module.float(model)  # Its own method refuses a model that was quantised.
        exact = [_rows(session, model, request) for request in requests]
        model.to("meta")
        session.api.empty_cache()
    return list(map(Expected, exact, rounded))


def _rows(session: Session, model: Any, request: Request) -> Floats:
    ids = torch.tensor([request.prompt + request.forced[:-1]]).to(session.device)
    if not request.forced:
        mean = model(ids).last_hidden_state[0].float().mean(0, keepdim=True)
        embedding: Floats = (mean / mean.norm()).cpu().numpy()
        return embedding
    past, count, chunk = None, len(request.forced), session.size(CHUNK, 8)
    is_long = ids.shape[1] > session.size(WHOLE, 32)
    with _adapted(session, model, request.adapter):
        while is_long and ids.shape[1] > chunk + count:
            past = model(ids[:, :chunk], past_key_values=past, logits_to_keep=1).past_key_values
            ids = ids[:, chunk:]
        output = model(ids, past_key_values=past, use_cache=past is not None, logits_to_keep=count)
    rows: Floats = output.logits[0].float().log_softmax(1).cpu().numpy()
    return rows


@contextlib.contextmanager
def _adapted(session: Session, model: Any, adapter: LoRARequest | None) -> Iterator[None]:
    """Adds B A x to each adapted layer's output. The adapters' alpha is their rank."""

    def add(a: Tensor, b: Tensor, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + inputs[0] @ a.T @ b.T

    tensors = load_file(Path(adapter.lora_path, "adapter_model.safetensors")) if adapter else {}
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            keys = [f"base_model.model.{name}.lora_{letter}.weight" for letter in "AB"]
            if keys[0] in tensors:
                a, b = (tensors[key].to(session.device, model.dtype) for key in keys)
                hooks.enter_context(module.register_forward_hook(functools.partial(add, a, b)))
        yield
