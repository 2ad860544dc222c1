"""Small graphs with random weights, the same on every run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from core.graph import functions as f
from core.graph.ops import ActivationKind
from core.plugin import Attention, Experts, Node, Rope, Weight
from core.testing.conformance.maths import Array
from core.testing.harness import table

TOKENS = 97
"""The vocabulary size of test sequences."""
POISON = TOKENS
"""An extra token, whose row is NaN in a poisoned input, so that it leaves NaN in a cache."""
VOCABULARY = 2**18 + 259
"""A little more than the largest that real models have."""


def representable(values: Array) -> Array:
    """Truncate to bfloat16's precision, so that a worker of any dtype loads the same numbers."""
    return (values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def rotary(head_size: int, pairs: int, scale: float = 1.0, theta: float = 1e4) -> Rope:
    return Rope(head_size, tuple(theta ** (-i / pairs) for i in range(pairs)), scale)


class Graphs:
    def __init__(self, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)

    def values(self, *shape: int, mean: float = 0, spread: float = 1) -> Array:
        return representable(self._rng.normal(mean, spread, shape))

    def weight(self, *shape: int, mean: float = 0, spread: float = 1) -> Weight:
        return Weight.from_array("weight", self.values(*shape, mean=mean, spread=spread))

    def input(self, width: int) -> Node:
        return table(self.values(TOKENS, width))

    def extremes(self, width: int, mean: float = 0) -> Node:
        """Small rows, for which an epsilon matters, and large ones, whose squares overflow."""
        scales = np.resize([1, 2**-7, 4, 256], TOKENS)[:, None]
        return table(representable(self.values(TOKENS, width, mean=mean) * scales))

    def poisoned(self, width: int, scales: Sequence[float] = (1,)) -> Node:
        """An input that is NaN for `POISON`. Its rows take the `scales` in turn."""
        values = self.values(TOKENS + 1, width) * np.resize(scales, TOKENS + 1)[:, None]
        values[POISON] = np.nan
        return table(representable(values))

    def linear(self, x: Node, width: int, bias: bool = False) -> Node:
        weight = self.weight(width, x.width, spread=x.width**-0.5)
        return f.linear(x, weight, self.weight(width) if bias else None)

    def rms_norm(self, x: Node, eps: float = 1e-5) -> Node:
        return f.rms_norm(x, self.weight(x.width, mean=1, spread=0.3), eps)

    def layer_norm(self, x: Node, eps: float = 1e-5) -> Node:
        gain, bias = self.weight(x.width, mean=1, spread=0.3), self.weight(x.width, spread=0.3)
        return f.layer_norm(x, gain, bias, eps)

    def experts(
        self,
        x: Node,
        scores: Array,
        chosen: int,
        inner: int,
        normalise: bool = True,
        activation: ActivationKind = "silu",
        poisoned: int | None = None,
    ) -> Node:
        """Each token's `scores` are given exactly, so that rounding cannot change its experts."""
        means = [np.nan if expert == poisoned else 0 for expert in range(scores.shape[1])]
        gate, up, down = (
            tuple(self.weight(*shape, mean=mean, spread=shape[1] ** -0.5) for mean in means)
            for shape in ((inner, x.width), (inner, x.width), (x.width, inner))
        )
        op = Experts(gate, up, down, chosen, normalise, activation)
        return f.experts(x, f.pick(table(scores)) if x.picked else table(scores), op)

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        window: int | None = None,
        poisoned: bool = False,
        soft_cap: float | None = None,
    ) -> Node:
        """Attention alone. Its scale is unusual, and sharp enough for single keys to matter."""
        inputs = [self.values(TOKENS + 1, n * head_size) for n in (heads, kv_heads, kv_heads)]
        if poisoned:
            inputs[1][POISON] = inputs[2][POISON] = np.nan
        q, k, v = map(table, inputs)
        op = Attention(heads, kv_heads, head_size, 1.5 * head_size**-0.5, window, soft_cap)
        return f.attention(q, k, v, op)

    def self_attention(
        self, x: Node, head_size: int, rope: Rope | None = None, normed: bool = False
    ) -> Node:
        q, k, v = (self.linear(x, n * head_size, bias=n == 2) for n in (4, 2, 2))
        if normed:
            q = f.rms_norm(q, self.weight(head_size, mean=1, spread=0.3), 1e-6, per_head=True)
            k = f.rms_norm(k, self.weight(head_size, mean=1, spread=0.3), 1e-6, per_head=True)
        if rope:
            q, k = f.rope(q, rope), f.rope(k, rope)
        mixed = f.attention(q, k, v, Attention(4, 2, head_size, head_size**-0.5))
        return self.linear(mixed, x.width)

    def layers(self, head_size: int) -> Node:
        """Two attention layers with a KV cache each, using only the ops that every model needs."""
        x = self.input(72)
        for _ in range(2):
            x = x + self.self_attention(x, head_size)
        return self.linear(f.pick(x), 45)
