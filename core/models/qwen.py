"""Qwen2 and 2.5, with biases on Q, K and V, and Qwen3, with a norm on each head of Q and K."""

from __future__ import annotations

from typing import Any, ClassVar

from core.graph.nodes import Node
from core.models.base import dense
from core.models.decoder import Decoder
from core.weights.checkpoint import Checkpoint


class Qwen(Decoder):
    max_window_layers: int = 0

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config if config.get("use_sliding_window") else config | {"sliding_window": None}

    def slides_by_default(self, index: int) -> bool:
        return self.sliding_window is not None and index >= self.max_window_layers


class Qwen2(Qwen):
    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        return [dense(x, w / name, width, bias=True) for name, width in self.qkv_widths.items()]


class Qwen3(Qwen):
    optional_biases = ("attention_bias",)

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        q, k, v = super().qkv(x, w)
        return [self.head_norm(q, w / "q_norm"), self.head_norm(k, w / "k_norm"), v]


class Qwen3Vl(Qwen3):
    """On text alone, its M-RoPE is plain RoPE."""

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {"use_sliding_window": (False,)}
