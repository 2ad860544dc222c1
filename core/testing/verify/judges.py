"""Who says what the logits should be: transformers if it can, or else the reference worker."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from core.config import EngineConfig
from core.loader import hf_config
from core.loader.model_info import ModelInfo
from core.models.transformers_config import fallback_op, make_config
from core.plugin import Settings
from core.plugin.step import Floats
from core.testing.verify.reference import has_torch
from core.testing.verify.steps import SLICE
from core.utils.locks import TRANSFORMERS
from core.weights.merged import is_merged
from core.weights.weight import quantized_bytes

NEEDS_EAGER = ("attn_logit_softcapping",)
"""Keys of a config that transformers' faster attention ignores."""


def why_not_transformers(
    model: ModelInfo, config: EngineConfig, settings: Settings | None = None
) -> str | None:
    """Why transformers would not compute the model that the device was given, if it would not."""
    assert model.path is not None
    weights = model.graph.weights
    if not has_torch():
        return "torch is not installed"
    if not model.path.is_dir():
        return "the model is a GGUF file"
    if config.load_format == "dummy":
        return "the weights are made up"
    if any(map(is_merged, weights)):
        return "an adapter is merged into the weights"
    if any(map(quantized_bytes, weights)):
        return "the checkpoint is quantised"
    if settings and config.rounding and not settings.quantization:
        return f"core rounds the weights to {config.rounding} at load"
    if fallback_op(model.graph):
        return None
    if config.hf_overrides:
        return "hf_overrides change the model"
    given, installed = hf_config.read_config(model.path), hf_config.transformers_version()
    if not hf_config.is_known(given["model_type"]):
        return f"transformers {installed} does not know this type of model"
    if _major(given.get("transformers_version")) > _major(installed):
        return f"transformers {installed} would misread a config that a later one saved"
    return None


def _major(version: object) -> int:
    number = str(version).partition(".")[0]
    return int(number) if number.isdecimal() else 0


def transformers_logits(model: ModelInfo, sequences: Sequence[Sequence[int]]) -> Iterator[Floats]:
    """The logits after every token of `sequences`, in float32, a few rows at a time."""
    import torch

    loaded = _load(model)
    pending: list[torch.Tensor] = []

    def next_slice(_: object, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        """The LM head gets a slice of the hidden states, and later passes give it the others."""
        if not pending:
            pending.extend(inputs[0].split(SLICE, dim=-2))
        return (pending.pop(0),)

    loaded.get_output_embeddings().register_forward_pre_hook(next_slice)
    for tokens in sequences:
        for start in range(0, len(tokens), SLICE):
            with torch.no_grad():
                given = torch.tensor([tokens[:1] if start else tokens])
                logits = loaded(input_ids=given, use_cache=False).logits[0]
            yield logits.float().numpy()


@TRANSFORMERS.held()
def _load(model: ModelInfo) -> Any:
    import torch
    import transformers

    assert model.path is not None
    op = fallback_op(model.graph)
    folder, remote_code = str(model.path), bool(op and op.remote_code)
    given = json.loads(op.config) if op else hf_config.read_config(model.path)
    config = make_config(folder, given, remote_code)
    text = getattr(config, "text_config", None) or config
    for each in config, text:
        if hasattr(each, "_experts_implementation"):  # The others take only some widths.
            each._experts_implementation = "eager"
    options: dict[str, Any] = {
        "dtype" if _major(transformers.__version__) >= 5 else "torch_dtype": torch.float32
    }
    if any(getattr(text, key, None) for key in NEEDS_EAGER):
        options["attn_implementation"] = "eager"
    maker: Any = transformers.AutoModelForCausalLM
    if text is not config and not op:
        maker = getattr(transformers, "AutoModelForImageTextToText", maker)
    loaded, report = maker.from_pretrained(
        folder, config=config, trust_remote_code=remote_code, output_loading_info=True, **options
    )
    if report["missing_keys"]:
        raise ValueError(f"it finds no {min(report['missing_keys'])} in the checkpoint")
    return loaded.eval()
