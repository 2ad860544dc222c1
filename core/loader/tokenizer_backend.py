"""A tokenizer's Rust backend as a cache entry, from which it is quick to build.

The tokenizers library takes a third longer to read a BPE model from its JSON than to build it from
a vocabulary and merges, so those are stored apart.
"""

from __future__ import annotations

import base64
import json
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import tokenizers

log = logging.getLogger(__name__)


def dump_backend(backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """The model is stored apart only if that gives back the very same backend."""
    text = backend.to_str()
    if isinstance(backend.model, tokenizers.models.BPE):
        entry = _with_model_apart(json.loads(text))
        if entry and load_backend(entry).to_str() == text:
            return entry
        log.debug("Caching a BPE tokenizer whole, since it cannot be built from its parts")
    return {"json": text}


def load_backend(entry: dict[str, Any]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(entry["json"])
    if bpe := entry.get("bpe"):
        tokens = bpe["tokens"]
        vocab = dict(zip(tokens, _numbers(bpe["ids"]), strict=True))
        halves = map(tokens.__getitem__, _numbers(bpe["merges"]))
        merges = list(zip(halves, halves, strict=True))
        backend.model = tokenizers.models.BPE(vocab, merges, **bpe["options"])
    return backend


def _with_model_apart(whole: dict[str, Any]) -> dict[str, Any] | None:
    options = {key: value for key, value in whole["model"].items() if value is not None}
    vocab, merges, kind = map(options.pop, ("vocab", "merges", "type"))
    places = {token: place for place, token in enumerate(vocab)}
    # Before version 0.20, the library writes a merge as one string.
    pairs = [each.split(" ") if isinstance(each, str) else each for each in merges]
    if not all(len(pair) == 2 and places.keys() >= set(pair) for pair in pairs):
        return None
    # The library renumbers added tokens that it does not find in the model.
    added = {token["content"]: token["id"] for token in whole["added_tokens"]}
    return {
        "json": json.dumps(whole | {"model": {"type": kind, "vocab": added, "merges": []}}),
        "bpe": {
            "tokens": list(vocab),
            "ids": _text(vocab.values()),
            "merges": _text(places[token] for pair in pairs for token in pair),
            "options": options,
        },
    }


def _text(numbers: Iterable[int]) -> str:
    return base64.b64encode(np.fromiter(numbers, "<u4").tobytes()).decode()


def _numbers(text: str) -> list[int]:
    numbers: list[int] = np.frombuffer(base64.b64decode(text), "<u4").tolist()
    return numbers
