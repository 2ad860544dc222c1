"""A model's tokenizer without the model, for tools that tokenise prompts themselves."""

from __future__ import annotations

import os
from typing import Any, Literal

from core.config import EngineConfig
from core.loader.hub import ModelSource
from core.loader.tokenizer import Tokenizer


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
    trusted, revision = config.trust_remote_code, config.tokenizer_revision or config.revision
    source = ModelSource(config.model, revision, config.download_dir, config.hf_token, trusted)
    slow = config.tokenizer_mode == "slow"
    tokenizer = Tokenizer.load(source.folder(), slow=slow, trust_remote_code=trusted).hf_tokenizer
    tokenizer.truncation_side = truncation_side
    if add_bos_token is not None:
        tokenizer.add_bos_token = add_bos_token
    return tokenizer
