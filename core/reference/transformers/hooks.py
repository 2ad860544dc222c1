"""Runs a transformers model with its attention and mask functions replaced."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "core"


class ForwardPass:
    """One forward pass. `mask` and `attend` replace the model's mask and attention functions."""

    def mask(self, **arguments: Any) -> Tensor | None:
        return None

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """q, k and v are [1, heads, tokens, size]. The result is [1, tokens, heads, size]."""
        raise NotImplementedError

    def run(
        self, model: Any, tokens: Tensor, positions: Tensor | None, rows: Tensor | None = None
    ) -> Tensor:
        """The logits of `rows`. The model sees `tokens` as one sequence, and keeps no cache."""
        # Without a mask, transformers would sync on the positions to look for packed sequences.
        inputs = {"input_ids": tokens, "attention_mask": tokens.new_ones(tokens.shape)}
        if positions is not None:
            inputs["position_ids"] = positions
        inputs = {name: value.long()[None] for name, value in inputs.items()}
        self._rows, token = rows, _current.set(self)
        try:
            logits: Tensor = model(**inputs, use_cache=False, return_dict=True).logits
        finally:
            _current.reset(token)
        return self.pick(logits)[0]

    def pick(self, x: Tensor) -> Tensor:
        """Select the rows that need logits, once: before the LM head if the model calls it."""
        rows, self._rows = self._rows, None
        return x if rows is None else x.index_select(1, rows)


# transformers' registries are global, and not every model passes extra arguments to its layers.
_current: ContextVar[ForwardPass] = ContextVar("pass")


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def pick_before_head(model: Any) -> None:
    """Select rows in a hook, since `logits_to_keep` makes some models skip tokens in layers."""
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(lambda _, inputs: _current.get().pick(*inputs))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    return _current.get().attend(module, query, key, value, attention_mask, options), None


def _mask(**arguments: Any) -> Tensor | None:
    return _current.get().mask(**arguments)
