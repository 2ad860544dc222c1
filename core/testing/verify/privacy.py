"""Keeping the user's paths and secrets out of a report."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.config import EngineConfig

HIDDEN = "<hidden>"
PRIVATE_OPTIONS = (
    "tokenizer", "download_dir", "hf_token", "chat_template", "generation_config",
    "allowed_local_media_path", "allowed_media_domains", "hf_overrides", "speculative_config",
)  # fmt: skip
"""The options that may hold a path or any other text of the user's."""
QUOTED_PATH = r"""(?<!\w)'[^'\n]*[/\\][^'\n]*'|"[^"\n]*[/\\][^"\n]*\""""
PATH = re.compile(rf"""{QUOTED_PATH}|[^\s'"(\[=]*[/\\]\S*?(?=[)\],.;:]*(?:\s|$))|\bhf_\w{{20,}}""")
REMOTE_CODE = re.compile(r"(?<=\btransformers_modules\.)[\w.-]*\w")
"""transformers names the modules of a model's own code after the model's folder."""
RATIO = re.compile(r"\w{1,4}/\w{1,2}")
"""As in "I/O" and "GB/s", which are no paths."""


def is_local(name: str) -> bool:
    """Also true of a folder that is followed by a GGUF file's quantisation."""
    return any(os.path.exists(os.path.expanduser(each)) for each in (name, name.rpartition(":")[0]))


class Redactor:
    """Hides all that looks like a path, and the user's own texts, which need not look like one."""

    def __init__(self, config: EngineConfig) -> None:
        options = config.model_dump(include=set(PRIVATE_OPTIONS), exclude_defaults=True)
        options.get("speculative_config", {}).pop("method", None)
        options.get("speculative_config", {}).pop("quantization", None)
        texts = [*_texts(options), *[config.model] * is_local(config.model)]
        for path in [Path(text).expanduser() for text in texts if is_local(text)]:
            texts += [str(path.absolute()), str(path.resolve()), path.name]
        with contextlib.suppress(OSError, RuntimeError):  # Either may be gone.
            texts += [str(Path.cwd()), str(Path.home())]
        texts = sorted({text for text in texts if len(text) > 2}, key=len, reverse=True)
        # What follows a folder's name is a path within it.
        self._own = [re.compile(rf"(?<!\w){re.escape(t)}(?:[/\\]\S*)?(?!\.?\w)") for t in texts]

    def __call__(self, value: Any) -> Any:
        """`value`, which is plain data, with every text in it redacted."""
        if isinstance(value, dict):
            return {key: self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        if not isinstance(value, str):
            return value
        for pattern in *self._own, REMOTE_CODE:
            value = pattern.sub(HIDDEN, value)
        return PATH.sub(lambda found: found[0] if RATIO.fullmatch(found[0]) else HIDDEN, value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
