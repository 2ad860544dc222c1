"""RoPE frequencies and scaling (linear, Llama 3, YaRN, LongRoPE), from a model's config."""

from __future__ import annotations

import logging
import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from core.graph.ops import Rope

log = logging.getLogger(__name__)

Floats = NDArray[np.floating[Any]]

WITHOUT_EFFECT = ("type", "finetuned", "mrope_section", "mrope_interleaved")
"""RoPE keys that have no effect on text. Any other key that `Rotary` does not know is refused."""
REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


def rope_parameters(config: dict[str, Any]) -> Any:
    """The fields of `Rotary`.

    transformers 5 has them in `rope_parameters`; 4 has them in `rope_scaling` and beside it.
    """
    length = config.get("max_position_embeddings")
    found = {"rope_type": "default", "original_max_position_embeddings": length}
    found |= _given(config, "rope_theta", "partial_rotary_factor")
    for part in config.get("rope_parameters") or {}, config.get("rope_scaling") or {}:
        if not isinstance(part, dict):
            return part
        found |= {"rope_type": part.get("type", found["rope_type"])} | _given(part, *part)
    found = {key: value for key, value in found.items() if key not in WITHOUT_EFFECT}
    lengths = "original_max_position_embeddings", "max_position_embeddings", "max_model_len"
    return found | _given(config, *lengths)


def _given(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if config.get(key) is not None}


class Rotary(BaseModel):
    """The type of a model's field `rope_parameters`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_theta: float = Field(gt=1)
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: int = Field(gt=1)
    max_model_len: PositiveInt | None = None
    """The engine option, which chooses between LongRoPE's short and long factors."""
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None

    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 1.0

    beta_fast: NonNegativeFloat = 0
    beta_slow: NonNegativeFloat = 0
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    truncate: bool = True
    attn_factor: PositiveFloat = 1.0
    """Multiplies the attention factor that YaRN derives. transformers does not read it."""

    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _check_required(self) -> Rotary:
        required = REQUIRED.get(self.rope_type, ())
        if missing := [key for key in required if key not in self.model_fields_set]:
            raise ValueError(f"{self.rope_type} scaling needs {' and '.join(missing)}")
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor cannot be larger than high_freq_factor")
        return self

    @model_validator(mode="after")
    def _warn_about_longrope(self) -> Rotary:
        original = self.original_max_position_embeddings
        if self._has_two_ranges and self.max_model_len is None:
            log.warning(
                "The context is %d tokens, the range of this model's short rope factors. For more, "
                "set max_model_len, up to %d: its long factors then serve every request",
                *(original, self.max_position_embeddings),
            )
        elif self._has_two_ranges and self._is_long:
            log.warning(
                "With max_model_len above %d, this model's long rope factors serve every request; "
                "transformers gives shorter requests its short factors",
                original,
            )
        return self

    @property
    def _has_two_ranges(self) -> bool:
        is_stretched = self.max_position_embeddings > self.original_max_position_embeddings
        differ = self.short_factor != self.long_factor
        return self.rope_type == "longrope" and is_stretched and differ

    @property
    def _is_long(self) -> bool:
        return (self.max_model_len or 0) > self.original_max_position_embeddings

    @property
    def context_length(self) -> int:
        length, original = self.max_position_embeddings, self.original_max_position_embeddings
        if self.rope_type == "linear":  # The config keeps the length from before the scaling.
            return int(length * self._scaling_factor)
        if self.rope_type == "yarn":  # The config may have the length from before or after.
            return max(length, int(original * self._scaling_factor))
        if self._has_two_ranges and self.max_model_len is None:
            return original  # A longer context is opt-in, since it changes every output.
        return length  # Dynamic scaling would begin only beyond this.

    def op(self, head_size: int) -> Rope:
        rotated = int(head_size * self.partial_rotary_factor)
        rotary_dim = head_size if self.rope_type == "proportional" else rotated
        # Rounded to float32 at each stage, as in training: the error grows with the position.
        exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
        if not 0 < 2 * len(exponents) <= head_size:
            raise ValueError(
                f"config.json rotates {rotary_dim} dimensions of a head size of {head_size}, "
                "which cannot be paired"
            )
        periods = (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "longrope":
            periods *= self._longrope_factors(len(periods))
        frequencies = 1 / periods
        if self.rope_type == "linear":
            frequencies /= self._scaling_factor
        elif self.rope_type == "proportional":  # Pairs span the head, and only the first ones turn.
            frequencies[rotated // 2 :] = 0
            frequencies /= self.factor or 1
        elif self.rope_type in ("llama3", "yarn"):
            # Low frequencies are divided by the factor, high ones kept, and the rest blended.
            is_yarn = self.rope_type == "yarn"
            kept = self._yarn_kept(rotary_dim) if is_yarn else self._llama3_kept(frequencies)
            frequencies = (1 - kept) * frequencies / self._scaling_factor + kept * frequencies
        if not np.isfinite([*frequencies, self._attention_scale]).all():
            raise ValueError(
                "config.json's rope settings give frequencies that are not finite; check "
                "rope_theta and the factors of its scaling"
            )
        return Rope(head_size, tuple(frequencies.tolist()), self._attention_scale)

    @property
    def _scaling_factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def _attention_scale(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        growth = math.log(max(self._scaling_factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
        is_ratio = self.mscale and self.mscale_all_dim
        above, below = (self.mscale, self.mscale_all_dim) if is_ratio else (1, 0)
        return self.attn_factor * (1 + above * growth / 10) / (1 + below * growth / 10)

    def _llama3_kept(self, frequencies: Floats) -> Floats:
        low, high = self.low_freq_factor, self.high_freq_factor
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)

    def _yarn_kept(self, rotary_dim: int) -> Floats:
        def pair(turns: float) -> float:
            """The index of the pair that makes `turns` rotations within the original length."""
            period = self.original_max_position_embeddings / (2 * math.pi * turns)
            return rotary_dim / 2 * math.log(period, self.rope_theta)

        first, last = pair(self.beta_fast or 32), pair(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        pairs = np.arange(-(-rotary_dim // 2), dtype=np.float32)
        stretched: Floats = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        return 1 - stretched

    def _longrope_factors(self, pairs: int) -> Floats:
        """One set serves every request: a cached key cannot depend on how long a sequence grows."""
        if {len(self.short_factor), len(self.long_factor)} != {pairs}:
            raise ValueError(f"config.json must give {pairs} of short_factor and of long_factor")
        return np.array(self.long_factor if self._is_long else self.short_factor, np.float32)
