"""GGUF files for tests, written by the gguf library."""

import re

import gguf
import numpy as np

# Where a block has its float16 fields, if not at its start.
HALVES = {
    "Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2),
    "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": (),
}  # fmt: skip


def random_blocks(kind, shape, scale=1e-3, seed=0):
    """The library cannot quantise to every format, but any bytes with sane scales will do."""
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (np.prod(shape) // size, nbytes), np.uint8)
    if kind == "MXFP4":  # Its scale is a power of two, in one byte.
        blocks[:, 0] = 128 + round(np.log2(scale)) + generator.integers(-1, 2, len(blocks))
    for at in HALVES.get(kind, (0,)):
        scales = generator.normal(0, scale, (len(blocks), 1)).astype("<f2")
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write(path, architecture, metadata, tensors, **options):
    """A tensor is an array, or its blocks and the name of their format."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def smallest_llama(path, metadata=None, tensors=None, vocabulary=32, **options):
    """One random layer, with changes: None drops a key or a tensor."""
    keys = {
        "llama.block_count": 1, "llama.context_length": 64, "llama.embedding_length": 32,
        "llama.feed_forward_length": 32, "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }  # fmt: skip
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": (vocabulary, 32), "output_norm": 32}
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    shapes |= {"blk.0.attn_norm": 32, "blk.0.ffn_norm": 32}
    generator = np.random.default_rng(0)
    weights = {f"{n}.weight": generator.standard_normal(s, np.float32) for n, s in shapes.items()}
    keys, weights = (
        {name: value for name, value in merged.items() if value is not None}
        for merged in (keys | (metadata or {}), weights | (tensors or {}))
    )
    return write(path, options.pop("architecture", "llama"), keys, weights, **options)


def convert(model, path, architecture, keys, kinds=("F32",), extra=None, fuse=False):
    """Lays a model out as llama.cpp's converter does, under the gguf library's names.

    Its matrices take `kinds` in turn, and are set in `model` to what the library reads back.
    """
    config, tensors = model.config, dict(extra or {})
    arch = next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = parameter.detach().numpy()
        if architecture == "gpt2" and ".h." in name:
            values = values.T
        kind = kinds[index % len(kinds)] if values.ndim > 1 else "F32"
        data = _encode(values, kind, index)
        values[...] = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        if "gemma" in architecture and name.endswith("norm.weight"):
            data = data + 1
        if architecture in ("llama", "smollm3") and re.search("[qk]_proj", name):
            size = model.model.layers[0].self_attn.head_dim
            order = np.arange(len(data)).reshape(-1, 2, size // 2).transpose(0, 2, 1)
            data = data[order.ravel()]
        if found := re.search(r"(\d+)\.\w+\.experts\.(?:(\d+)\.)?(\w+)", name):
            _add_experts(tensors, *found.groups(), data, kind)
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = data, kind
    for name in [name for name in tensors if fuse and ".attn_q." in name]:
        parts = [tensors.pop(name.replace("_q.", f"_{x}."))[0] for x in "qkv"]
        tensors[name.replace("_q.", "_qkv.")] = np.concatenate(parts), "F32"

    heads = config.num_attention_heads
    shared = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 4 * config.hidden_size),
        "attention.head_count": heads,
        "attention.head_count_kv": getattr(config, "num_key_value_heads", heads),
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
    }
    metadata = {f"{architecture}.{k}": v for k, v in (shared | keys).items() if v is not None}
    return write(path, architecture, metadata, tensors)


def _encode(values, kind, seed):
    try:
        return gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
    except NotImplementedError:
        unit = random_blocks(kind, values.shape, 1, seed)
        spread = gguf.dequantize(unit, gguf.GGMLQuantizationType[kind]).std()
        return random_blocks(kind, values.shape, values.std() / spread, seed)


def _add_experts(tensors, layer, expert, role, data, kind):
    """transformers holds a layer's experts either as stacks already, or one by one."""
    role = {"w1": "gate", "w3": "up", "w2": "down"}.get(role, role.removesuffix("_proj"))
    pieces = np.split(data, 2, axis=1) if role == "gate_up" else [data]
    for part, piece in zip(role.split("_"), pieces, strict=True):
        name = f"blk.{layer}.ffn_{part}_exps.weight"
        if expert is not None:
            piece = np.concatenate([*tensors.get(name, ())[:1], piece[None]])
        tensors[name] = np.ascontiguousarray(piece), kind
