"""GGUF files for tests, written by the gguf library."""

import gguf
import numpy as np

# Where a block has its float16 fields, if not at its start.
HALVES = {
    "Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2),
    "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": (), "IQ1_M": (), "TQ2_0": (64,),
}  # fmt: skip


def random_blocks(kind, shape, scale=1e-3, seed=0):
    """The library cannot quantise to every format, but any bytes with sane scales will do."""
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(0, 256, (np.prod(shape) // size, nbytes), np.uint8)
    if kind == "MXFP4":  # Its scale is a power of two, in one byte.
        blocks[:, 0] = 128 + round(np.log2(scale)) + generator.integers(-1, 2, len(blocks))
    if kind == "IQ1_M":  # Its scale is in the top halves of four bytes.
        bits = generator.normal(0, scale, (len(blocks), 1)).astype("<f2").view("<u2")
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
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
