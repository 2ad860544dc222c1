"""A transformers model laid out as llama.cpp's converter does, under the gguf library's names."""

import re

import gguf
import numpy as np

from tests.weights.gguf_files import random_blocks, write

NEVER_QUANTISED = re.compile(r"conv1d|conv\.conv|ffn_gate_inp|bias$")
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"^model\.layers\.(\d+)\.router\.scale$": r"blk.\1.ffn_gate_inp.scale",
    r"^model\.layers\.(\d+)\.router\.per_expert_scale$": r"blk.\1.ffn_down_exps.scale",
}


def convert(model, path, architecture, keys, kinds=("F32",), extra=None, fuse=False):
    """The model's matrices take `kinds` in turn, and are set to what the library reads back."""
    config, tensors = model.config, dict(extra or {})
    arch = next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for index, (original, parameter) in enumerate(model.state_dict().items()):
        if original == "lm_head.weight" and config.tie_word_embeddings:
            continue
        values = parameter.numpy()
        places = np.arange(values.size).reshape(values.shape)
        for name, moved in _laid_out(model, architecture, original, places):
            for old, new in RENAMED.items():
                name = re.sub(old, new, name)
            name = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
            is_small = moved.ndim == 1 or NEVER_QUANTISED.search(name)
            kind = "F32" if is_small else kinds[index % len(kinds)]
            data = _encode(values.take(moved), kind, index)
            values.put(moved, gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
            tensors[name] = _folded(architecture, original, data), kind
    for name in [name for name in tensors if fuse and ".attn_v." in name]:
        parts = [tensors.pop(name.replace("_v.", f"_{x}."))[0] for x in "qkv"]
        tensors[name.replace("_v.", "_qkv.")] = np.concatenate(parts), "F32"

    sizes = config.to_dict() | {key: getattr(config, key) for key in config.attribute_map}
    shared = {
        "block_count": sizes["num_hidden_layers"],
        "context_length": sizes["max_position_embeddings"],
        "embedding_length": sizes["hidden_size"],
        "feed_forward_length": sizes.get("intermediate_size", 4 * sizes["hidden_size"]),
        "attention.head_count": sizes["num_attention_heads"],
        "attention.head_count_kv": sizes.get("num_key_value_heads"),
        "attention.key_length": sizes.get("head_dim"),
        "attention.layer_norm_rms_epsilon": sizes.get("rms_norm_eps", sizes.get("norm_eps")),
        "attention.layer_norm_epsilon": sizes.get("layer_norm_epsilon"),
    }
    metadata = {f"{architecture}.{k}": v for k, v in (shared | keys).items() if v is not None}
    return write(path, architecture, metadata, tensors)


def _laid_out(model, architecture, name, places):
    """Each tensor that a parameter becomes, as the places of its elements in the parameter."""
    if architecture == "gpt2" and ".h." in name:
        places = places.T
    if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
        size = model.model.layers[0].self_attn.head_dim
        places = (
            places.reshape(-1, 2, size // 2, *places.shape[1:]).swapaxes(1, 2).reshape(places.shape)
        )
    if "conv1d" in name or "conv.conv.weight" in name:
        places = places[:, 0]
    if "linear_attn" in name and "norm" not in name:
        places = _tile_value_heads(model.config, name, places)
    if architecture == "gpt-oss" and ".experts." in name:
        places = places.swapaxes(1, -1)
    if not (found := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj(_bias)?$", name)):
        return [(name, places)]
    layer, roles, suffix = found[1], found[2].split("_"), "bias" if found[3] else "weight"
    parts = np.split(places, len(roles), axis=1)
    if architecture == "gpt-oss":
        parts = [places[:, first :: len(roles)] for first in range(len(roles))]
    return zip([f"blk.{layer}.ffn_{role}_exps.{suffix}" for role in roles], parts, strict=True)


def _tile_value_heads(config, name, places):
    """From [key head, its value heads] to [value heads, key head]."""
    heads, axis = config.linear_num_key_heads, int("out_proj" in name)
    start = 2 * heads * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    grid = np.arange(start, places.shape[axis]).reshape(
        heads, config.linear_num_value_heads // heads, -1
    )
    return places.take([*range(start), *grid.swapaxes(0, 1).ravel()], axis)


def _folded(architecture, name, data):
    adds_one = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe")
    if adds_one and name.endswith("norm.weight") and "linear_attn" not in name:
        return data + 1
    return -np.exp(data) if name.endswith("A_log") else data


def _encode(values, kind, seed):
    try:
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind])
    except NotImplementedError:
        unit = random_blocks(kind, values.shape, 1, seed)
        spread = gguf.dequantize(unit, gguf.GGMLQuantizationType[kind]).std()
        return random_blocks(kind, values.shape, values.std() / spread, seed)
