"""Running a model of transformers with other functions for its attention and its masks."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "core"


class Pass:
    """One forward pass, whose methods stand in for the two functions."""

    def mask(self, **arguments: Any) -> Tensor | None:
        return None

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, size] each, to [1, tokens, heads, size]."""
        raise NotImplementedError

    def run(
        self, model: Any, tokens: Tensor, positions: Tensor | None, rows: Tensor | None = None
    ) -> Tensor:
        """The logits of `rows`. The model takes `tokens` for one sequence, and caches nothing."""
        # Without a mask, transformers would read the positions back to look for sequences in them.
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
        """The rows that need logits, taken once: before the head, if the model calls it."""
        rows, self._rows = self._rows, None
        return x if rows is None else x.index_select(1, rows)


# The registries of transformers are global, and not every model hands extra arguments down.
_current: ContextVar[Pass] = ContextVar("pass")


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def pick_before_head(model: Any) -> None:
    """Not by `logits_to_keep`, which some models take as leave to skip tokens in their layers."""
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
