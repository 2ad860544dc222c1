"""Each variant of each family, on tiny random weights, against transformers."""

import json

import pytest
from transformers import AutoModelForCausalLM

from core import LLM
from core.testing import models
from core.testing.models import tiny_model
from tests.models.oracle import assert_agrees, random_prompts

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}

VARIANTS = {
    "llama-grouped-queries": {},
    "llama-one-kv-head": {"num_key_value_heads": 1},
    "llama-no-grouping": {"num_key_value_heads": 6},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-odd-widths": {"hidden_size": 60, "intermediate_size": 77},
    "llama-gelu": {"hidden_act": "gelu", "rms_norm_eps": 0.1},
    "opt-plain": {},
    "opt-untied": {"tie_word_embeddings": False},
    "opt-350m-style": {"word_embed_proj_dim": 24, "do_layer_norm_before": False},
    "opt-no-final-norm": {"_remove_final_layer_norm": True},
    "opt-galactica-style": {
        "enable_bias": False,
        "layer_norm_elementwise_affine": False,
        "activation_function": "gelu",
    },
    "gpt2-plain": {},
    "gpt2-untied": {"tie_word_embeddings": False},
    "gpt2-odd-widths": {"n_embd": 45, "n_head": 3, "n_inner": 71, "activation_function": "relu"},
    "gpt2-unscaled": {"scale_attn_weights": False},
    "gpt2-scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True},
}


def rewrite_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def with_rope(folder, **rope):
    rewrite_config(folder, lambda old: {k: v for k, v in old.items() if "rope" not in k} | rope)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, tmp_path):
    model = tiny_model(variant.partition("-")[0], tmp_path, **VARIANTS[variant])
    assert_agrees(LLM(tmp_path, device="cpu"), model, random_prompts(1, 7, 70))


@pytest.mark.parametrize("family", models.TINY)
def test_the_last_position_of_the_context(family, tmp_path):
    model = tiny_model(family, tmp_path)
    assert_agrees(LLM(tmp_path, device="cpu"), model, random_prompts(256), new_tokens=1)


def test_head_dim_apart_from_the_width(tmp_path):
    # Mistral without a window is Llama, and has had head_dim in every supported transformers.
    model = tiny_model("mistral", tmp_path, head_dim=40, sliding_window=None)
    rewrite_config(tmp_path, lambda config: config | {"model_type": "llama"})
    assert_agrees(LLM(tmp_path, device="cpu"), model, random_prompts(5, 40))


@pytest.mark.parametrize("scaling", [None, LLAMA3, LINEAR], ids=["plain", "llama3", "linear"])
def test_rope_in_every_spelling_past_the_original_length(scaling, tmp_path):
    tiny_model("llama", tmp_path, max_position_embeddings=64 if scaling is LINEAR else 256)
    with_rope(tmp_path, rope_theta=500.0, rope_scaling=scaling)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": scaling},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"} | (scaling or {})},
    ]
    if scaling is LINEAR:
        spellings.append({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4.0}})
    for spelling in spellings:
        with_rope(tmp_path, **spelling)
        llm = LLM(tmp_path, device="cpu")
        assert llm.llm_engine.model_config.max_model_len == 256
        assert_agrees(llm, model, random_prompts(240))


@pytest.mark.parametrize("override", [{"rope_theta": 77.0}, {"rope_scaling": LINEAR}], ids=str)
def test_an_override_in_the_older_spelling_changes_only_what_it_names(override, tmp_path):
    tiny_model("llama", tmp_path)
    with_rope(tmp_path, **{"rope_theta": 500.0} | override)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    with_rope(tmp_path, rope_parameters={"rope_theta": 500.0, "rope_type": "default"})
    assert_agrees(LLM(tmp_path, device="cpu", hf_overrides=override), model, random_prompts(40))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"rope_type": "ntk"}}, "ntk"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
    ids=str,
)
def test_a_config_that_cannot_run_is_refused(change, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, device="cpu", hf_overrides=change, model_impl="vllm")
