"""What the newer GGUF architectures keep, and refuse. None of this needs transformers' models."""

import gguf
import numpy as np
import pytest

from core.loader.gguf.architectures import read_architecture
from core.loader.gguf.tensors import read_checkpoint
from core.weights.gguf import read_contents
from tests.weights.gguf_cases import DIVISORS, NEWER
from tests.weights.gguf_files import random_blocks, write

SIZES = {"context_length": 64, "embedding_length": 64, "attention.head_count": 4}
GEMMA = "gemma4, experts"


def opened(tmp_path, name, keys=None, tensors=None):
    """A case's keys, with only these tensors and enough others to have one for each block."""
    case = NEWER[name]
    keys = SIZES | {"block_count": case.config["num_hidden_layers"]} | case.keys | (keys or {})
    metadata = {f"{case.architecture}.{k}": v for k, v in keys.items() if v is not None}
    roles = "token_embd", "output", "blk.0.attn_norm", "blk.1.attn_norm"
    arrays = {f"{role}.weight": np.ones((2, 64), "f4") for role in roles} | DIVISORS
    if case.architecture != "gemma4":
        del arrays["rope_freqs.weight"]
    if "expert_count" in keys:
        arrays["blk.0.ffn_up_exps.weight"] = np.ones((5, 32, 64), "f4")
    path = write(tmp_path / "m.gguf", case.architecture, metadata, arrays | (tensors or {}))
    model = read_architecture(read_contents([path]))
    return model.config(), read_checkpoint(model)


REFUSED = {
    "head_count_kv does not have one entry": ("lfm2", {"attention.head_count_kv": [0, 2]}, {}),
    "attention.sliding_window": ("lfm2", {"attention.sliding_window": 8}, {}),
    "dense_2.weight, for which": ("lfm2", {}, {"dense_2.weight": np.ones(2, "f4")}),
    "leaves no block": ("qwen35", {"nextn_predict_layers": 4}, {}),
    "attention.scale": ("qwen35", {"attention.scale": 0.5}, {}),
    "a state that grows, in blk.0.ssm_a": ("qwen35", {}, {"blk.0.ssm_a": np.ones(6, "f4")}),
    "ssm_a .* does not fit": ("qwen35", {}, {"blk.0.ssm_a": -np.ones(5, "f4")}),
    "ssm_out.scale, for which": ("qwen35", {}, {"blk.0.ssm_out.scale": np.ones(1, "f4")}),
    "expert_weights_norm": ("qwen35moe", {"expert_weights_norm": False}, {}),
    "expert_weights_scale": ("gpt-oss", {"expert_weights_scale": 2.5}, {}),
    "rope.freq_base_swa": ("gpt-oss", {"rope.freq_base_swa": 10.0}, {}),
    "rope.scaling.factor": (GEMMA, {"rope.scaling.factor": 8.0}, {}),
    "rope.dimension_count_swa": (GEMMA, {"rope.dimension_count_swa": 8}, {}),
    "window in its last layer": (GEMMA, {"attention.sliding_window_pattern": [False, True]}, {}),
    "not those of proportional": (GEMMA, {}, {"rope_freqs.weight": np.arange(1, 17, dtype="f4")}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_maths_is_refused_by_name(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        opened(tmp_path, *REFUSED[message])


def test_reordered_value_heads_stay_quantised(tmp_path):
    blocks = random_blocks("Q4_K", (4, 512))
    keys = {"ssm.time_step_rank": 4, "ssm.inner_size": 512}
    _, checkpoint = opened(tmp_path, "qwen35", keys, {"blk.0.ssm_out.weight": (blocks, "Q4_K")})
    weight = (checkpoint / "layers.0.linear_attn.out_proj").weight(4, 512)
    heads = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_K).reshape(4, 4, 128)
    assert weight.encoding.name == "Q4_K"
    assert np.array_equal(weight.read(), heads[:, [0, 2, 1, 3]].reshape(4, 512))


def test_a_shared_experts_gate_that_llama_quantize_made_a_vector(tmp_path):
    gate = np.arange(64, dtype="f4")
    tensors = {"blk.0.ffn_gate_inp_shexp.weight": gate, "blk.0.ffn_up_shexp.weight": gate[None]}
    _, checkpoint = opened(tmp_path, "qwen35moe", tensors=tensors)
    weight = (checkpoint / "layers.0.mlp.shared_expert_gate").weight(1, 64)
    assert np.array_equal(weight.read(), [gate])
