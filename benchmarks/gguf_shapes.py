"""The tensors and the metadata of published models, as llama.cpp's converter writes them.

A model that is cut to a few layers has its vocabulary cut alike, so its head keeps its share.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

Shapes = dict[str, tuple[int, ...]]


class Layout(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    shapes: Shapes


def _attention(width: int, heads: int, kv_heads: int, size: int, gated: bool = False) -> Shapes:
    return {
        "attn_q.weight": ((1 + gated) * heads * size, width),
        "attn_k.weight": (kv_heads * size, width),
        "attn_v.weight": (kv_heads * size, width),
        "attn_output.weight": (width, heads * size),
    }


def _norms(size: int, *roles: str) -> Shapes:
    return {f"{role}_norm.weight": (size,) for role in roles}


def _mlp(width: int, inner: int) -> Shapes:
    up = inner, width
    return {"ffn_gate.weight": up, "ffn_up.weight": up, "ffn_down.weight": up[::-1]}


def _layout(architecture: str, keys: dict[str, Any], ends: Shapes, layers: list[Shapes]) -> Layout:
    vocabulary, width = ends["token_embd.weight"]
    shared = {
        "block_count": len(layers),
        "vocab_size": vocabulary,
        "embedding_length": width,
        "context_length": 131072,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    blocks = {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}
    return Layout(architecture, shared | keys, ends | blocks)


def _qwen3_keys(heads: int, kv_heads: int, inner: int) -> dict[str, Any]:
    return {
        "feed_forward_length": inner, "attention.head_count": heads, "rope.freq_base": 1e6,
        "attention.head_count_kv": kv_heads, "attention.key_length": 128,
        "attention.value_length": 128,
    }  # fmt: skip


def _qwen3_layer(width: int, heads: int, kv_heads: int) -> Shapes:
    norms = _norms(128, "attn_q", "attn_k") | _norms(width, "attn", "ffn")
    return _attention(width, heads, kv_heads, 128) | norms


def _untied(vocabulary: int, width: int) -> Shapes:
    ends: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (vocabulary, width))
    return ends | _norms(width, "output")


def qwen3_small() -> Layout:
    ends = {"token_embd.weight": (151_936, 1024)} | _norms(1024, "output")
    layer = _qwen3_layer(1024, 16, 8) | _mlp(1024, 3072)
    return _layout("qwen3", _qwen3_keys(16, 8, 3072), ends, [layer] * 28)


def qwen3(
    width: int, inner: int, heads: int, kv_heads: int, layers: int, vocabulary: int
) -> Layout:
    layer = _qwen3_layer(width, heads, kv_heads) | _mlp(width, inner)
    keys = _qwen3_keys(heads, kv_heads, inner)
    return _layout("qwen3", keys, _untied(vocabulary, width), [layer] * layers)


def qwen3_8b() -> Layout:
    return qwen3(4096, 12288, 32, 8, 4, 16_896)


def qwen3_moe() -> Layout:
    width, experts, inner = 2048, 128, 768
    layer = _qwen3_layer(width, 32, 4) | {"ffn_gate_inp.weight": (experts, width)}
    for name, shape in _mlp(width, inner).items():
        layer[name.replace(".", "_exps.")] = (experts, *shape)
    keys = {"expert_feed_forward_length": inner, "expert_count": experts, "expert_used_count": 8}
    return _layout("qwen3moe", _qwen3_keys(32, 4, 6144) | keys, _untied(12_672, width), [layer] * 4)


def qwen3_5() -> Layout:
    width, heads, size = 1024, 16, 128
    values = heads * size
    delta_net = {
        "attn_qkv.weight": (3 * values, width), "attn_gate.weight": (values, width),
        "ssm_alpha.weight": (heads, width), "ssm_beta.weight": (heads, width),
        "ssm_conv1d.weight": (3 * values, 4), "ssm_a": (heads,), "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (size,), "ssm_out.weight": (width, values),
    }  # fmt: skip
    attention = _attention(width, 8, 2, 256, gated=True) | _norms(256, "attn_q", "attn_k")
    rest = _mlp(width, 3584) | _norms(width, "attn", "post_attention")
    keys = {
        "feed_forward_length": 3584, "attention.head_count": 8, "attention.head_count_kv": 2,
        "attention.key_length": 256, "attention.value_length": 256, "rope.freq_base": 1e7,
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": size, "ssm.group_count": heads,
        "ssm.time_step_rank": heads, "ssm.inner_size": values, "full_attention_interval": 4,
    }  # fmt: skip
    ends = {"token_embd.weight": (248_320, width)} | _norms(width, "output")
    return _layout("qwen35", keys, ends, ([delta_net | rest] * 3 + [attention | rest]) * 6)


def lfm2() -> Layout:
    width, attends = 2048, [layer in (2, 5, 8, 10, 12, 14) for layer in range(16)]
    convolution = {
        "shortconv.in_proj.weight": (3 * width, width),
        "shortconv.conv.weight": (width, 3),
        "shortconv.out_proj.weight": (width, width),
    }
    attention = _attention(width, 32, 8, 64) | _norms(64, "attn_q", "attn_k")
    rest = _mlp(width, 8192) | _norms(width, "attn", "ffn")
    keys = {
        "feed_forward_length": 8192, "attention.head_count": 32, "rope.freq_base": 1e6,
        "attention.head_count_kv": [8 * each for each in attends], "shortconv.l_cache": 3,
    }  # fmt: skip
    ends = {"token_embd.weight": (65_536, width)} | _norms(width, "token_embd")
    layers = [(attention if each else convolution) | rest for each in attends]
    return _layout("lfm2", keys, ends, layers)


def gpt_oss() -> Layout:
    width, experts = 2880, 32
    layer = _attention(width, 64, 8, 64) | {"ffn_gate_inp.weight": (experts, width)}
    layer |= {f"ffn_{x}_exps.weight": (experts, width, width) for x in ("gate", "up", "down")}
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items()}
    layer |= {"attn_sinks.weight": (64,)} | _norms(width, "attn", "post_attention")
    keys = {
        "feed_forward_length": width, "expert_feed_forward_length": width,
        "expert_count": experts, "expert_used_count": 4, "attention.sliding_window": 128,
        "attention.head_count": 64, "attention.head_count_kv": 8, "attention.key_length": 64,
        "attention.value_length": 64, "rope.freq_base": 150000.0, "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096,
    }  # fmt: skip
    return _layout("gpt-oss", keys, _untied(33_536, width), [layer] * 4)


USUAL = "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"
MODELS: dict[str, tuple[Callable[[], Layout], tuple[str, ...]]] = {
    "qwen3-0.6b": (qwen3_small, USUAL),
    "qwen3-8b-4-layers": (qwen3_8b, USUAL),
    "qwen3-30b-a3b-4-layers": (qwen3_moe, (*USUAL, "MXFP4")),
    "qwen3.5-0.8b": (qwen3_5, USUAL),
    "lfm2-1.2b": (lfm2, USUAL),
    "gpt-oss-20b-4-layers": (gpt_oss, ("MXFP4",)),
}
"""Each model's layout, and the formats in which it is usually downloaded."""
