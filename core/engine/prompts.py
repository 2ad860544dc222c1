"""Reads the forms in which a caller may give a prompt."""

from __future__ import annotations

import hashlib
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any


def read_salt(prompt: Any) -> bytes:
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if salt is None:
        return b""
    if not isinstance(salt, str) or not salt:
        raise ValueError(f"cache_salt must be a string that is not empty, not {salt!r:.100}")
    # Blocks use another hash function, so that no salt can stand in for a prefix.
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def text_and_ids(prompt: Any) -> tuple[str | None, list[int] | None]:
    if isinstance(prompt, str):
        return prompt, None
    text, ids = None, prompt
    if isinstance(prompt, Mapping):
        given = {key: value for key, value in prompt.items() if value is not None}
        text, ids = given.pop("prompt", None), given.pop("prompt_token_ids", None)
        given.pop("cache_salt", None)
        if given:
            raise ValueError(
                f"A prompt's {next(iter(given))!r} is not supported; "
                'give only "prompt" or "prompt_token_ids", and perhaps "cache_salt"'
            )
        if isinstance(text, str) and ids is None:
            return text, None
    is_collection = isinstance(ids, Iterable) and not isinstance(ids, str | bytes)
    if is_collection and isinstance(text, str | None):
        try:
            return text, [operator.index(token) for token in ids]
        except TypeError as error:
            raise ValueError(f"A prompt's token ids must be integers: {error}") from None
    raise ValueError(
        'A prompt is a string, {"prompt": text} or {"prompt_token_ids": [ids]}, '
        f"not {prompt!r:.100}"
    )


def prompt_list(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    if hasattr(prompts, "tolist"):  # A tensor or an array.
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items
