"""gpt-oss. The converter parts each expert's gate and up rows, and they stay apart."""

from __future__ import annotations

from core.loader.gguf.architectures.base import (
    ATTENTION,
    POST_NORM,
    Architecture,
    layer_types,
    mlp,
)
from core.loader.gguf.metadata import Config

PARAMETERS = {"attn_sinks.weight": "self_attn.sinks"}


class GptOss(Architecture):
    model_type = "gpt_oss"
    layer = ATTENTION | POST_NORM | {"ffn_gate_inp": "mlp.router"}
    experts = mlp("mlp.experts.{}")
    parameters = PARAMETERS

    def settings(self) -> Config:
        keys, settings = self.keys, super().settings()
        if "local_rope_theta" in keys.model_fields_set and keys.local_rope_theta != keys.rope_theta:
            raise self.unsupported("a rope.freq_base_swa of its own")
        # Explicit, since transformers' default for this family is YaRN.
        scaling = settings["rope_scaling"] or {"rope_type": "default"}
        if keys.scaling == "yarn":  # The converter drops this, and every published model has it.
            scaling["truncate"] = False
        return settings | {
            "rope_scaling": scaling,
            "intermediate_size": self.expert_width(),
            "num_local_experts": keys.expert_count,
            "num_experts_per_tok": keys.expert_used_count,
            "sliding_window": keys.window,
            "layer_types": layer_types(keys.sliding(period=2), "sliding_attention"),
        }
