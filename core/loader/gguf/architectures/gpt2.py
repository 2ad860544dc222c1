"""GPT-2."""

from __future__ import annotations

from dataclasses import replace

from core.loader.gguf.architectures.base import TOP_LEVEL, Architecture, Tensor
from core.loader.gguf.metadata import Config
from core.weights.stored import Stored

LAYER = {
    "attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj",
}  # fmt: skip


class Gpt2(Architecture):
    model_type = "gpt2"
    top_level = TOP_LEVEL | {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
    layer = LAYER
    layer_prefix = "h"

    def settings(self) -> Config:
        return {
            "n_embd": self.keys.embedding_length,
            "n_layer": len(self.keys.layers),
            "n_head": self.keys.heads,
            "layer_norm_epsilon": self.keys.epsilon,
            # The converter does not write the model's own values of these two.
            "n_inner": self.rows_of("blk.0.ffn_up.weight"),
            "n_positions": self.rows_of("position_embd.weight"),
        }

    def restored(self, tensor: Tensor) -> Stored:
        """The original's layers keep their matrices as [inputs, outputs]."""
        stored = tensor.stored
        if tensor.layer is None:
            return stored
        return replace(stored, shape=stored.shape[::-1], strides=stored.strides[::-1])
