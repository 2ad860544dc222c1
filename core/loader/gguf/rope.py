"""A GGUF file's rope settings, as config.json spells them."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from core.loader.gguf.metadata import Config, Hyperparameters
from core.loader.gguf.views import blocks_of, floats
from core.weights.gguf import Contents
from core.weights.gguf_blocks import FLOATS

ROPE_FACTORS = ("rope_factors_long.weight", "rope_factors_short.weight", "rope_freqs.weight")
"""Tensors that are settings, and not weights."""


def read_vector(file: Contents, name: str) -> NDArray[np.float32]:
    if len(file.tensors[name].shape) != 1 or blocks_of(file.tensors[name]).kind not in FLOATS:
        raise ValueError(f"Tensor {name} of {file.path} is not a vector of floats; it is damaged")
    return floats(file.tensors[name])


def rotary_share(rotated: int, head_size: int) -> float:
    """The `partial_rotary_factor` that gives `rotated` back, though its product is truncated."""
    share = rotated / max(head_size, 1)
    return share if int(share * head_size) == rotated else math.nextafter(share, math.inf)


def rope_scaling(file: Contents, keys: Hyperparameters) -> Config | None:
    factor = 1.0 if keys.scaling == "none" else keys.factor or keys.older_factor or 1.0
    original = keys.original_length or keys.context_length
    long, short, always = (
        (read_vector(file, name) * factor).tolist() if name in file.tensors else None
        for name in ROPE_FACTORS
    )
    if always:  # Llama 3's scaling, precomputed: a divisor for each frequency, at any length.
        long, short, original = always, always, keys.context_length
    if keys.scaling == "yarn":
        if long or short:
            raise ValueError(f"{file.path} has rope factors on top of YaRN; use the original model")
        return _yarn(keys) | {"factor": factor, "original_max_position_embeddings": original}
    if long or short or keys.scaling == "longrope":
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": short,
            "original_max_position_embeddings": original,
            "attention_factor": keys.attn_factor or 1.0,
        }
    return {"rope_type": "linear", "factor": factor} if factor != 1 else None


def _yarn(keys: Hyperparameters) -> Config:
    yarn = {"beta_fast": keys.beta_fast, "beta_slow": keys.beta_slow}
    yarn["attn_factor"] = keys.attn_factor
    # One key holds either YaRN's attention factor, which is at least 1, or a correction to it.
    if either := keys.yarn_attn_factor:
        yarn["attention_factor" if either >= 1 else "attn_factor"] = either
    return {"rope_type": "yarn"} | {name: value for name, value in yarn.items() if value}
