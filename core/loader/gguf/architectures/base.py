"""What most architectures have in common. Each of the others overrides where it differs.

Settings that the converter drops get the values that llama.cpp assumes when it runs the file.
"""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, NamedTuple

from core.loader.gguf.metadata import Config, Hyperparameters, read_keys
from core.loader.gguf.rope import rope_scaling, rotary_share
from core.loader.gguf.views import blocks_of, floats
from core.weights.gguf import Contents
from core.weights.gguf_blocks import Shuffle
from core.weights.stored import Stored

Names = dict[str, str]

TOP_LEVEL = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
ATTENTION = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
ROUTER = {"ffn_gate_inp": "mlp.gate"}


def mlp(module: str) -> Names:
    return {f"ffn_{part}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


LAYER = ATTENTION | mlp("mlp") | {"ffn_norm": "post_attention_layernorm"}


class Tensor(NamedTuple):
    """A tensor of the file, such as `blk.3.ffn_up.weight`, or one part of a fused tensor."""

    name: str
    layer: int | None
    role: str
    expert: int | None
    suffix: str
    """With its dot, if there is one."""
    stored: Stored


class Architecture:
    """The way back from a GGUF file to the config and the tensors that transformers would save."""

    model_type: ClassVar[str]
    schema: ClassVar[type[Hyperparameters]] = Hyperparameters

    # From a tensor's role to the module whose weight or bias it is.
    top_level: ClassVar[Names] = TOP_LEVEL
    layer: ClassVar[Names] = LAYER
    experts: ClassVar[Names] = {}
    """`{}` stands for the expert's number."""
    parameters: ClassVar[Names] = {}
    """From a role and its suffix to a layer's parameter that is neither a weight nor a bias."""
    layer_prefix: ClassVar[str] = "layers"

    def __init__(self, file: Contents) -> None:
        self.file, self.keys = file, read_keys(self.schema, file, file.architecture)

    def config(self) -> Config:
        return {
            "model_type": self.model_type,
            "vocab_size": self.rows_of("token_embd.weight"),
            "tie_word_embeddings": "output.weight" not in self.file.tensors,
            # Explicitly None, or transformers would fill in the ids of another vocabulary.
            **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
            **self.settings(),
        }

    def settings(self) -> Config:
        """The rest of config.json."""
        return self.sizes() | self.rope()

    def sizes(self, layer: int = 0) -> Config:
        """Those of a layer with attention. Should others differ, their tensors will not fit."""
        keys = self.keys
        return {
            "hidden_size": keys.embedding_length,
            "intermediate_size": keys.mlp_width_at(layer),
            "num_hidden_layers": len(keys.layers),
            "num_attention_heads": keys.heads,
            "num_key_value_heads": keys.kv_heads_at(layer),
            "head_dim": keys.head_size,
            "max_position_embeddings": keys.context_length,
            "rms_norm_eps": keys.rms_epsilon,
            "attention_bias": self.has(layer, "attn_output.bias"),
            "mlp_bias": self.has(layer, "ffn_down.bias"),
        }

    def rope(self) -> Config:
        keys = self.keys
        rope = {"rope_theta": keys.rope_theta, "rope_scaling": rope_scaling(self.file, keys)}
        if keys.rope_dimensions and keys.rope_dimensions != keys.head_size:
            rope["partial_rotary_factor"] = rotary_share(keys.rope_dimensions, keys.head_size)
        return rope

    def splits_qkv(self, layer: int) -> bool:
        """Whether an `attn_qkv` there is three of the original's projections."""
        return "attn_qkv" not in self.layer and layer in self.keys.layers

    def qkv_rows(self, layer: int) -> tuple[int, int]:
        """The rows of Q, and those of K or V."""
        keys = self.keys
        return keys.heads * keys.head_size, keys.kv_heads_at(layer) * keys.head_size

    def skips(self, tensor: Tensor) -> bool:
        """Whether it plays no part in the logits."""
        return tensor.layer is not None and (
            len(self.keys.layers) <= tensor.layer < self.keys.block_count
        )

    def restored(self, tensor: Tensor) -> Stored:
        """With the converter's changes to its values or their order undone."""
        return tensor.stored

    def completed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The last word on all the tensors, under their original names."""
        return tensors

    def has(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.file.tensors

    def rows_of(self, name: str) -> int:
        if name not in self.file.tensors or len(self.file.tensors[name].shape) < 2:
            raise ValueError(f"{self.file.path} has no matrix {name}; download it again")
        return self.file.tensors[name].shape[-2]

    def expert_width(self, layer: int = 0) -> int:
        if self.has(layer, "ffn_gate_up_exps.weight"):
            return self.rows_of(f"blk.{layer}.ffn_gate_up_exps.weight") // 2
        return self.rows_of(f"blk.{layer}.ffn_up_exps.weight")

    def unshuffled(self, tensor: Tensor, shuffle: Shuffle, axis: int = 0) -> Stored:
        stored, grid = tensor.stored, shuffle.outer * shuffle.inner * shuffle.run
        size = stored.shape[axis] - shuffle.start if axis < len(stored.shape) < 3 else 0
        if size <= 0 or not grid or size % grid:
            raise self.misshapen(tensor)
        if len(stored.shape) == 1:
            return Stored.from_array(floats(stored)[shuffle.places(range(stored.shape[0]))])
        if axis:
            return replace(stored, source=replace(blocks_of(stored), column_shuffle=shuffle))
        return replace(stored, source=replace(blocks_of(stored), row_shuffle=shuffle))

    def unsupported(self, feature: str) -> ValueError:
        return ValueError(
            f"{self.file.path} has {feature}, which core's {self.file.architecture} does not "
            "compute; try the model as transformers saves it"
        )

    def unexpected(self, name: str) -> ValueError:
        return ValueError(
            f"{self.file.path} has a tensor {name:.80}, for which core's {self.file.architecture} "
            "has no place; try the model as transformers saves it"
        )

    def misshapen(self, tensor: Tensor) -> ValueError:
        shape = list(self.file.tensors[tensor.name].shape)
        return ValueError(
            f"Tensor {tensor.name} of {self.file.path} has shape {shape}, which does not fit the "
            "file's counts of heads or experts; download it again"
        )


def layer_types(is_other: list[bool], other: str) -> list[str]:
    return [other if each else "full_attention" for each in is_other]
