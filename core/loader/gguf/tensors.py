"""A GGUF file's tensors, with the names and the layout that the model families expect."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from core.loader.gguf.metadata import Hyperparameters
from core.weights.checkpoint import Checkpoint
from core.weights.gguf import Contents, can_decode
from core.weights.gguf_blocks import FLOATS, Blocks, Shuffle
from core.weights.quantized import ENCODINGS
from core.weights.weight import DType, Stored, Weight, itemsize

log = logging.getLogger(__name__)

TOP_LEVEL = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
LAYER = {
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
}  # fmt: skip
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
ROUTER = {"ffn_gate_inp": "mlp.gate"}
GEMMA = LAYER | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GPT2_TOP_LEVEL = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
LAYERS = {
    "gemma2": GEMMA,
    "gemma3": GEMMA | HEAD_NORMS,
    "gpt2": {
        "attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj",
    },
    "llama": LAYER | ROUTER,
    "phi3": LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "qwen2": LAYER,
    "qwen3": LAYER | HEAD_NORMS,
    "qwen3moe": LAYER | HEAD_NORMS | ROUTER,
    "smollm3": LAYER,
}  # fmt: skip
EXPERTS = {
    "llama": {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"},
    "qwen3moe": {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"},
}
PAIRED = ("llama", "smollm3")
"""The architectures whose rows of Q and K the converter reorders."""
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<role>\w+)(?:\.(?P<expert>\d+))?\.(weight|bias)")


def read_checkpoint(file: Contents, keys: Hyperparameters) -> Checkpoint:
    _check_formats(file)
    tensors = dict(_TensorMapper(file, keys).tensors())
    table, head = tensors.get("embed_tokens.weight"), tensors.get("lm_head.weight")
    if file.architecture == "gemma3" and table and head:  # Only its embedding was unpadded.
        tensors["lm_head.weight"] = _rows(head, 0, min(table.shape[0], head.shape[0]))
    return Checkpoint(tensors)


def read_vector(file: Contents, name: str) -> NDArray[np.float32]:
    if len(file.tensors[name].shape) != 1 or _blocks(file.tensors[name]).kind not in FLOATS:
        raise ValueError(f"Tensor {name} of {file.path} is not a vector of floats; it is damaged")
    return _floats(file.tensors[name])


def _check_formats(file: Contents) -> None:
    kinds = {_blocks(tensor).kind: name for name, tensor in file.tensors.items()}
    others = sorted(kinds.keys() - FLOATS.keys() - ENCODINGS.keys())
    if unreadable := [kind for kind in others if not can_decode(kind)]:
        raise ValueError(
            f"Tensor {kinds[unreadable[0]]} of {file.path} is stored as {unreadable[0]}, which "
            f"core cannot read; use a file in {', '.join([*FLOATS, *ENCODINGS])}"
        )
    if others:
        log.warning(
            "%s has tensors in %s, which are expanded to floats and so save no memory",
            *(file.path.name, ", ".join(others)),
        )


class _TensorMapper:
    def __init__(self, file: Contents, keys: Hyperparameters) -> None:
        self._file, self._keys, self._architecture = file, keys, file.architecture
        self._is_gpt2 = file.architecture == "gpt2"
        self._top_level = TOP_LEVEL | GPT2_TOP_LEVEL if self._is_gpt2 else TOP_LEVEL
        self._layer = LAYERS[file.architecture]
        self._experts = EXPERTS.get(file.architecture, {})

    def tensors(self) -> Iterator[tuple[str, Stored]]:
        for name, whole in self._file.tensors.items():
            if name in ROPE_FACTORS:
                continue
            if not (match := NAME.fullmatch(name)):
                raise self._unexpected(name)
            layer, fused_role, own_expert, leaf = match.groups()
            for role, expert, stored in self._unfuse(name, fused_role, own_expert, whole):
                if (module := self._module(layer, role, expert)) is None:
                    raise self._unexpected(name)
                stored = self._original_layout(name, role, stored, in_layer=layer is not None)
                yield f"{module}.{leaf}", stored

    def _module(self, layer: str | None, role: str, expert: str | int | None) -> str | None:
        if layer is None:
            return self._top_level.get(role)
        prefix = f"{'h' if self._is_gpt2 else 'layers'}.{layer}"
        if expert is None:
            return f"{prefix}.{self._layer[role]}" if role in self._layer else None
        inner = self._experts.get(role)
        return inner and f"{prefix}.mlp.experts.{expert}.{inner}"

    def _unfuse(
        self, name: str, role: str, expert: str | None, whole: Stored
    ) -> Iterator[tuple[str, str | int | None, Stored]]:
        """Split a fused QKV matrix or a stack of experts into (role, expert, tensor)."""
        keys = self._keys
        if role == "attn_qkv" and role not in self._layer:
            q, kv = (n * keys.head_size for n in (keys.heads, keys.kv_heads or keys.heads))
            if whole.shape[0] != q + 2 * kv:
                raise self._misshapen(name)
            yield "attn_q", expert, _rows(whole, 0, q)
            yield "attn_k", expert, _rows(whole, q, kv)
            yield "attn_v", expert, _rows(whole, q + kv, kv)
        elif role.endswith("_exps") and self._experts:
            if len(whole.shape) != 3 or whole.shape[0] != keys.expert_count:
                raise self._misshapen(name)
            for index in range(keys.expert_count):
                one = _rows(whole, index, 1)
                matrix = replace(one, shape=one.shape[1:], strides=one.strides[1:])
                yield role.removesuffix("_exps"), index, matrix
        else:
            yield role, expert, whole

    def _original_layout(self, name: str, role: str, stored: Stored, in_layer: bool) -> Stored:
        blocks, head = _blocks(stored), self._keys.head_size
        paired = self._architecture in PAIRED and role in ("attn_q", "attn_k")
        if paired and (head % 2 or not head or stored.shape[0] % head):
            raise self._misshapen(name)
        if len(stored.shape) == 1:
            if self._architecture.startswith("gemma") and role.endswith("norm"):
                return Stored.from_array(_floats(stored) - 1)
            if paired:
                return Stored.from_array(
                    _floats(stored)[Shuffle(2, head // 2).places(range(stored.shape[0]))]
                )
            return _plain(stored) if blocks.kind in FLOATS else Stored.from_array(_floats(stored))
        if paired:
            return replace(stored, source=replace(blocks, row_shuffle=Shuffle(2, head // 2)))
        if self._is_gpt2 and in_layer:
            stored = replace(stored, shape=stored.shape[::-1], strides=stored.strides[::-1])
        return _plain(stored) if blocks.kind in FLOATS else stored

    def _unexpected(self, name: str) -> ValueError:
        return ValueError(
            f"{self._file.path} has a tensor {name:.80}, for which core's {self._architecture} has "
            "no place; try the model as transformers saves it"
        )

    def _misshapen(self, name: str) -> ValueError:
        return ValueError(
            f"Tensor {name} of {self._file.path} has shape {list(self._file.tensors[name].shape)}, "
            "which does not fit the file's counts of heads or experts; download it again"
        )


def _blocks(stored: Stored) -> Blocks:
    return cast(Blocks, stored.source)


def _rows(stored: Stored, start: int, count: int) -> Stored:
    offset = stored.offset + start * stored.strides[0] * itemsize(cast(DType, stored.dtype))
    return replace(stored, offset=offset, shape=(count, *stored.shape[1:]))


def _plain(stored: Stored) -> Stored:
    """Floats in their own order are read straight from the file, as any checkpoint's are."""
    blocks = _blocks(stored)
    return replace(stored, source=blocks.path, offset=blocks.offset + stored.offset)


def _floats(vector: Stored) -> NDArray[np.float32]:
    row = replace(vector, shape=(1, *vector.shape), strides=(_blocks(vector).columns, 1))
    return Weight("vector", cast(DType, vector.dtype), row).read_float32().ravel()
