"""Finds what a model's attention computes, and checks that a paged KV cache will not change it.

A step packs many sequences end to end, so two things must hold. Each attention must be one that
`Attention` describes, and every other layer must depend only on a token and its position. Both
are checked against the model's own forward pass, a layer at a time and on that pass's values.
Rounding errors then cannot accumulate, so the check is as strict in 16 bits as in 32.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface
from transformers.masking_utils import eager_mask

from core.plugin import Attention, Batch
from core.reference.attention import TorchAttention
from core.reference.transformers.hooks import ForwardPass

TOKENS = 12
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""The error allowed in a token's vector, relative to its norm."""

# Arguments of the attention function that do not change its result.
HARMLESS = {"position_ids", "cache_position"}
FEATURES = {"s_aux": "sinks", "sinks": "sinks", "position_bias": "a bias, such as ALiBi's"}


class Unsupported(Exception):
    """Why the model cannot run on a paged cache."""


class AttentionCall(NamedTuple):
    op: Attention
    inputs: tuple[Tensor, ...]
    output: Tensor


def probe(model: Any, vocab_size: int, context: int) -> list[Attention]:
    """The `Attention` op of each layer, in order. Raises `Unsupported` if paging is unsafe."""
    rng, count = np.random.default_rng(0), min(TOKENS, context)
    tokens = torch.from_numpy(rng.integers(vocab_size, size=count))
    own = RecordingPass(context)
    logits = own.run(model, tokens, positions=None)
    if not own.calls:
        raise Unsupported("its code does not let the attention function be replaced")
    if logits.shape != (count, vocab_size):
        raise Unsupported(f"its logits are {list(logits.shape)} for a vocabulary of {vocab_size}")
    if not logits.isfinite().all():
        raise Unsupported(f"its logits in {logits.dtype} are not finite; try another dtype")

    # The same tokens in another order, one of them moved to the far end of the context.
    order = torch.from_numpy(rng.permutation(count))
    positions = torch.cat([order[:-1], torch.tensor([context - 1])])
    shuffled = ShuffledPass(own.calls, order)
    again = shuffled.run(model, tokens[order], positions, rows=order.argsort())
    if shuffled.done != len(own.calls):
        raise Unsupported("which of its layers run depends on the tokens")
    _expect_same_tokens(again, logits, "the logits")
    return [call.op for call in own.calls]


class RecordingPass(ForwardPass):
    """Runs the model's own masks and attention, records them, and compares them with core's."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._masks: list[tuple[Tensor, Any]] = []
        self.calls: list[AttentionCall] = []

    def mask(self, **arguments: Any) -> Tensor | None:
        arguments["allow_is_bidirectional_skip"] = False
        mask = eager_mask(**arguments)
        self._masks.append((mask, arguments["mask_function"]))
        return mask

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if q.shape[0] != 1 or not q.shape[2] == k.shape[2] == min(TOKENS, self._context):
            raise Unsupported("its attention does not have one query and one key for each token")
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in HARMLESS:
                raise Unsupported(f"its attention has {FEATURES.get(name, f'an input {name!r}')}")
        scale = options.get("scaling")
        op = Attention(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_size=max(q.shape[3], v.shape[3]),
            scale=q.shape[3] ** -0.5 if scale is None else float(scale),
            window=self._window(module, mask, options),
            soft_cap=options.get("softcap") or None,
        )
        wide = q.float(), k.float(), v.float()
        eager = getattr(inspect.getmodule(module), "eager_attention_forward", None)
        if mask is None:  # Only kernels read the window from the arguments.
            mask = torch.where(_visible(torch.arange(q.shape[2]), q.shape[2], op.window), 0, -1e30)
        output, _ = (eager or AttentionInterface()["sdpa"])(module, *wide, mask.float(), **options)
        if _errors(_paged(op, *wide)[0], output[0]).max() > TOLERANCES[torch.float32]:
            raise Unsupported(f"attention in layer {len(self.calls)} is not of a kind core has")
        self.calls.append(AttentionCall(op, (q.clone(), k.clone(), v.clone()), output.to(q.dtype)))
        return self.calls[-1].output.clone()

    def _window(self, module: Any, mask: Any, options: dict[str, Any]) -> int | None:
        """Read the sliding window from the mask, the only place where many models state it."""
        if mask is None:
            if not options.get("is_causal", getattr(module, "is_causal", True)):
                raise Unsupported("its attention is not causal")
            return options.get("sliding_window") or None
        rule = next((rule for made, rule in self._masks if made.is_set_to(mask)), None)
        if rule is None:
            raise Unsupported("it makes its own attention mask, or adds to it, as for ALiBi")
        context, zero = self._context, torch.tensor(0)
        queries = torch.tensor([0, context // 3, context // 2, max(context - 2, 0), context - 1])
        seen = rule(zero, zero, queries[:, None], torch.arange(context)[None])
        seen = seen.expand(len(queries), context)
        window = int(seen[-1].sum())
        if not torch.equal(seen, _visible(queries, context, window)):
            raise Unsupported("its attention is neither causal nor a causal sliding window")
        return window if window < context else None


class ShuffledPass(ForwardPass):
    """Replays the recorded attention outputs on shuffled tokens, and checks the inputs match."""

    def __init__(self, calls: list[AttentionCall], order: Tensor) -> None:
        self._calls, self._order, self.done = calls, order, 0

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        if self.done == len(self._calls):
            raise Unsupported("which of its layers run depends on the tokens")
        call = self._calls[self.done]
        for now, before in zip((q, k, v), call.inputs, strict=True):
            before = before[0].transpose(0, 1)[self._order]
            _expect_same_tokens(now[0].transpose(0, 1), before, f"the inputs of layer {self.done}")
        self.done += 1
        return call.output[:, self._order]


def as_rows(x: Tensor, head_size: int) -> Tensor:
    """From [1, heads, tokens, size] to [tokens, heads * head_size], with heads zero-padded."""
    if x.shape[3] < head_size:
        x = functional.pad(x, (0, head_size - x.shape[3]))
    return x[0].transpose(0, 1).reshape(x.shape[2], -1).contiguous()


def as_heads(rows: Tensor, op: Attention, size: int) -> Tensor:
    """The output of `attend` as transformers expects it: [1, tokens, heads, size]."""
    return rows.reshape(1, -1, op.heads, op.head_size)[..., :size].contiguous()


def _paged(op: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    count, backend = q.shape[2], TorchAttention()
    zeros, starts = np.zeros(count, np.int32), np.array([0, count], np.int32)
    meta = backend.prepare(Batch(zeros, starts, zeros[:1], zeros[None, :1], block_size=count))
    cache = k.new_zeros(2, 1, count, op.kv_heads, op.head_size).unbind()
    rows = [as_rows(x, op.head_size) for x in (q, k, v)]
    output = backend.attend(op, rows[0], rows[1], rows[2], cache, tuple(map(torch.tensor, meta)))
    return as_heads(output, op, v.shape[3])


def _visible(queries: Tensor, keys: int, window: int | None) -> Tensor:
    behind = queries[:, None] - torch.arange(keys)
    return (behind >= 0) & (behind < (keys if window is None else window))


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors: Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)
    return errors


def _expect_same_tokens(actual: Tensor, expected: Tensor, what: str) -> None:
    """Compare by the median, which ignores the moved token and any that rounding rerouted."""
    if _errors(actual, expected).median() > TOLERANCES.get(actual.dtype, 0):
        raise Unsupported(
            f"{what} depend on more than a token, its position and its attention, as with "
            "recurrent or convolutional layers, or a rope that follows the sequence's length"
        )
