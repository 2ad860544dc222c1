"""The checkpoint that a base model would have with an adapter merged into it."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from core.loader.adapters.names import has_vocabulary
from core.loader.adapters.saved import Factors, SavedAdapter, finite
from core.loader.adapters.settings import MERGE_WITH_PEFT
from core.loader.updates.names import EMBEDDING, HEAD, common_form
from core.weights.checkpoint import Checkpoint
from core.weights.dtypes import DType
from core.weights.merged import Merged
from core.weights.stored import Stored
from core.weights.weight import Weight, quantized_bytes

log = logging.getLogger(__name__)

Floats = NDArray[np.float32]

NEW_HEAD = re.compile(r"(?:score|classifier|pre_classifier|pooler|head)\.")
"""What a classifier has, and its base model may lack."""
CONV1D_MODELS = {"gpt2", "imagegpt", "openai-gpt"}
"""Their layers hold [inputs, outputs]. `fan_in_fan_out` tells that only of the last one adapted."""
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj")}


class Merger:
    """Changes a copy of a checkpoint's table of contents. It reads none of the base's matrices."""

    def __init__(
        self,
        base: Checkpoint,
        saved: SavedAdapter,
        model_type: str,
        tied: bool,
        dtype: DType | None,
    ) -> None:
        """Merged matrices come in `dtype`, or else in that of their base."""
        self._base = replace(base, tensors=dict(base.tensors))
        self._saved, self._dtype = saved, dtype
        self._tensors, self._names = self._base.tensors, {common_form(n): n for n in base.tensors}
        self._is_conv1d = model_type in CONV1D_MODELS
        self._table = next(filter(EMBEDDING.fullmatch, self._names), None) if tied else None
        self._head_is_table = tied and not self._table
        self._expanded, self.has_untied = 0, False

    def merged(self) -> Checkpoint:
        saved = self._saved
        for name, weight in saved.whole.items():
            self._replace(name, weight)
        for name, rows in saved.token_rows.items():
            self._replace_rows(name, rows)
        for name, factors in saved.factors.items():
            self._add(name, factors)
        if self._expanded:
            log.warning(
                "%d quantised matrices become floats as the adapter is merged into them. To keep "
                "them small, load the base model with enable_lora",
                self._expanded,
            )
        return self._base

    def _weight(self, key: str) -> Weight:
        if key not in self._names:
            raise ValueError(
                f"it is for another base model: this one has no {key:.200}; "
                "check base_model_name_or_path"
            )
        name = self._names[key]
        weight = replace(self._base, used=set(), taken={}).tensor(name, *self._tensors[name].shape)
        self._expanded += bool(quantized_bytes(weight))
        return weight

    def _merge_of(self, weight: Weight) -> Merged:
        return Merged(weight, self._dtype or weight.dtype)

    def _set(self, key: str, stored: Stored, shared: bool = False) -> None:
        """With `shared`, a tied LM head and its embedding change together."""
        keys = [key]
        if self._table and key in (self._table, HEAD) and shared:
            keys = [each for each in (self._table, HEAD) if each in self._names]
        for each in keys:
            self._tensors[self._names.setdefault(each, each)] = stored

    def _untie(self, key: str) -> None:
        """peft gives an adapted layer a matrix of its own, so the other stays as it is."""
        if self._head_is_table and key == HEAD:
            raise ValueError(
                f"it changes {HEAD}, under which name its base model stores the embedding too; "
                + MERGE_WITH_PEFT
            )
        if self._table and key in (self._table, HEAD):
            if HEAD not in self._names:
                self._set(HEAD, self._tensors[self._names[self._table]])
            self._table, self.has_untied = None, True

    def _replace(self, name: str, weight: Weight) -> None:
        key, values = common_form(name), finite(weight)
        if self._saved.settings.saves_whole(name):
            self._untie(key)
        known = self._table if self._table and key == HEAD else key
        dtype = weight.dtype
        if known in self._names and not NEW_HEAD.match(key):
            old = self._tensors[self._names[known]]
            axis = int(has_vocabulary(key))
            if old.shape[axis:] != weight.shape[axis:]:  # A vocabulary may have been resized.
                raise _misfit(name, weight.shape, old.shape)
            dtype = cast(DType, old.dtype)
        elif not NEW_HEAD.match(key):
            self._weight(key)
        stored = Stored.holding(values, "float32")
        if len(weight.shape) == 2:
            stored = Merged(Weight.holding(name, values), self._dtype or dtype).stored()
        self._set(self._place(key), stored, shared=True)

    def _place(self, key: str) -> str:
        """A new pooler lies under the encoder's prefix, unlike a new head."""
        if key.startswith("pooler.") and key not in self._names:
            inner = next((each for each in self._names if each.startswith("embeddings.")), None)
            self._names[key] = (
                self._names[inner].partition("embeddings.")[0] + key if inner else key
            )
        return key

    def _replace_rows(self, name: str, rows: Weight) -> None:
        key = common_form(name)
        base = self._weight(self._table if self._table and key == HEAD else key)
        tokens = self._saved.settings.trained_tokens(name.removesuffix(".weight"))
        if rows.shape != (len(tokens), *base.shape[1:]) or max(tokens) >= base.shape[0]:
            raise ValueError(
                f"its trainable_token_indices do not fit {list(rows.shape)} new values for "
                f"{name:.200}, which is {list(base.shape)} in its base model"
            )
        new = tuple(tokens), Weight.holding(rows.name, finite(rows))
        self._set(key, replace(self._merge_of(base), new_rows=new).stored(), shared=True)

    def _add(self, name: str, factors: Factors) -> None:
        key, (down, up) = common_form(name), factors.read()
        if not (factors.magnitude or factors.bias or up.any() or key in self._names):
            return  # Training never reached it, and nor does the model.
        if factors.is_stack:
            self._add_to_experts(key, factors)
            return
        self._untie(key)
        in_layer = any(part.isdigit() for part in key.split("."))
        is_transposed = factors.is_embedding or (self._is_conv1d and in_layer)
        left, right = (down.T, up.T) if is_transposed else (up, down)
        merged = self._with_product(key, left, right)
        if magnitude := factors.magnitude:
            if magnitude.shape != (len(up),):
                raise _misfit(magnitude.name, magnitude.shape, (len(up),))
            lengths = Weight.holding(magnitude.name, finite(magnitude))
            merged = replace(merged, lengths=(int(is_transposed), lengths))
        self._set(key, merged.stored())
        if factors.bias:
            self._add_bias(key.removesuffix("weight") + "bias", factors.bias, factors.scale)

    def _with_product(self, key: str, left: Floats, right: Floats) -> Merged:
        base, shape = self._weight(key), (*left.shape[:-1], right.shape[-1])
        if base.shape != shape:
            raise _misfit(key, shape, base.shape)
        left, right = (each.reshape(-1, each.shape[-1]) for each in (left, right))
        product = Weight.holding(key, left), Weight.holding(key, right)
        return replace(self._merge_of(base), product=product)

    def _add_bias(self, key: str, bias: Weight, scale: float) -> None:
        if key not in self._names:
            raise ValueError(f"its lora_bias has no {key:.200} to be added to; run it with peft")
        if (base := self._weight(key)).shape != bias.shape:
            raise _misfit(key, bias.shape, base.shape)
        self._set(key, Stored.from_array(base.read_float32() + scale * finite(bias)))

    def _add_to_experts(self, key: str, factors: Factors) -> None:
        """A checkpoint may keep apart the experts that transformers stacks."""
        (down, up), count = factors.read(), factors.a.shape[0] // factors.rank
        left = up.reshape(len(up), factors.rank, count).transpose(2, 0, 1)
        right = down.reshape(count, factors.rank, -1)
        if self._is_reversed(key):
            left, right = right.transpose(0, 2, 1), left.transpose(0, 2, 1)
        if key in self._names:
            self._set(key, self._with_product(key, left, right).stored())
            return
        if _expert_keys(key, count)[0] in self._names:
            raise ValueError(f"it is for another base model: {key:.200} has only {count} experts")
        for expert in range(count):
            keys = _expert_keys(key, expert)
            for own, rows in zip(keys, np.array_split(left[expert], len(keys)), strict=True):
                self._set(own, self._with_product(own, rows, right[expert]).stored())

    def _is_reversed(self, key: str) -> bool:
        """Whether `B @ A` is the transpose of an expert's matrix, as the checkpoint holds that.

        It depends on the versions of peft and transformers, and only the shapes tell.
        """
        module = key.rpartition(".")[0]
        for name, factors in self._saved.factors.items():
            if factors.is_stack and (own := common_form(name)).rpartition(".")[0] == module:
                if (rows := factors.b.shape[0]) == factors.a.shape[1]:
                    continue
                if own in self._names:
                    return self._weight(own).shape[1] != rows
                return self._weight(_expert_keys(own, 0)[0]).shape[1] == rows
        raise ValueError(
            f"the experts of {key:.200} are square, so it does not show which way round their "
            f"factors are; {MERGE_WITH_PEFT}"
        )


def _expert_keys(stack: str, expert: int) -> list[str]:
    module, _, leaf = stack.rpartition(".")
    return [f"{module}.{expert}.{part}.weight" for part in EXPERT_PARTS.get(leaf, (leaf,))]


def _misfit(name: str, own: tuple[int, ...], base: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"it is for another base model: its {name:.200} is {list(own)}, and the base model's is "
        f"{list(base)}; check base_model_name_or_path"
    )
