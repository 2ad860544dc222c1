"""A model's tokenizer without the model, for tools that tokenise prompts themselves."""

from __future__ import annotations

import os
from typing import Any, Literal

from core.config import EngineConfig
from core.loader.model_info import load_tokenizer


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    add_bos_token: bool | None = None,
    truncation_side: Literal["left", "right"] = "left",
    **options: Any,
) -> Any:
    """The Hugging Face tokenizer that `LLM` would use.

    `options` are `revision`, `tokenizer_mode`, `trust_remote_code`, `download_dir` and `hf_token`.
    """
    config = EngineConfig(model=os.fspath(tokenizer_name), **options)
    if not (found := load_tokenizer(config)):
        raise ValueError(f"{config.model} has no tokenizer; name a model or a folder that has one")
    tokenizer = found.hf_tokenizer
    tokenizer.truncation_side = truncation_side
    if add_bos_token is not None:
        tokenizer.add_bos_token = add_bos_token
    return tokenizer
