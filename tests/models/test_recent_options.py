"""The switches of the hybrid, MoE and latent families: each is computed, or refused by name."""

import json
import math
import sys

import numpy as np
import pytest

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader import hf_config
from core.loader.model_info import load_model_info
from core.testing import tiny_model
from core.testing.models import tiny_config
from tests.models.recent_configs import RECENT
from tests.models.test_options import assert_same_logits, graph_of, rewrite_config
from tests.models.variants import LINEAR, RECENT_FAMILIES, YARN, is_known

pytestmark = pytest.mark.usefixtures("one_torch_thread")

BIASES = {"attention_bias": True, "mlp_bias": True}
"""Not every family heeds these."""
OTHERS = BIASES | {"hidden_act": "gelu", "tie_word_embeddings": True, "rms_norm_eps": 0.05}
PLAIN = {"rope_type": "default", "rope_theta": 300.0}

OPTIONS = {
    "qwen3_5_text-others": OTHERS | {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2},
    "qwen3_5_text-yarn": {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    "qwen3_next-others": OTHERS | {"norm_topk_prob": False, "decoder_sparse_step": 3},
    "qwen3_next-dense": {"num_experts": 0, "num_experts_per_tok": 0},
    "lfm2-others": OTHERS | {"conv_bias": True, "conv_L_cache": 5, "head_dim": 10, "norm_eps": 0.1},
    "lfm2-multiplied": {"block_ff_dim": 50, "block_ffn_dim_multiplier": 1.3},
    "lfm2-no-attention": {"block_auto_adjust_ff_dim": False, "full_attn_idxs": []},
    "lfm2-untied": {"tie_embedding": False},
    "gpt_oss-others": OTHERS | {"attention_bias": False, "swiglu_alpha": 1.1},
    "gpt_oss-square": {"intermediate_size": 96, "rope_scaling": YARN},
    "gpt_oss-unscaled": {"intermediate_size": 48, "rope_scaling": None, "rope_parameters": PLAIN},
    "gemma4_text-plain": {
        "attention_k_eq_v": False, "num_kv_shared_layers": 0, "enable_moe_block": False,
        "hidden_size_per_layer_input": 0, "final_logit_softcapping": None,
    },
    "gemma4_text-others": OTHERS | {
        "hidden_activation": "silu", "tie_word_embeddings": False, "use_double_wide_mlp": False,
        "rope_parameters": {
            "sliding_attention": PLAIN | LINEAR,
            "full_attention": PLAIN | {
                "rope_type": "proportional", "partial_rotary_factor": 0.6, "factor": 2.0,
            },
        },
    },
    "llama4_text-others": OTHERS | {
        "use_qk_norm": False, "moe_layers": None, "interleave_moe_layer_step": 2,
        "attn_temperature_tuning": False,
    },
    "llama4_text-dense": {"moe_layers": [], "num_local_experts": 0, "num_experts_per_tok": 0},
    "llama4_text-no-chunks": {"attention_chunk_size": None, "rope_scaling": YARN},
    "llama4_text-chunks-without-rope": {"layer_types": ["chunked_attention"] * 3},
    "ministral3-others": OTHERS | {"sliding_window": 11},
    "deepseek_v2-others": OTHERS | {"topk_method": "greedy", "rope_interleave": False},
    "deepseek_v2-unscaled": {"rope_scaling": None, "q_lora_rank": None, "attention_bias": True},
    "deepseek_v3-others": OTHERS | {"rope_interleave": False, "norm_topk_prob": False},
    "deepseek_v3-no-shared-experts": {"n_shared_experts": 0, "rope_scaling": YARN},
    "glm4_moe-others": OTHERS | {"use_qk_norm": False, "first_k_dense_replace": 0},
    "granitemoehybrid-others": OTHERS | {
        "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": [0.4, 0.9],
    },
    "granitemoehybrid-micro": {
        "layer_types": ["attention"] * 3, "position_embedding_type": "rope",
        "num_local_experts": 0, "num_experts_per_tok": 0,
    },
    "nemotron_h-biases": BIASES | {"use_bias": True, "use_conv_bias": False, "n_groups": 1},
    "nemotron_h-others": {
        "mlp_hidden_act": "gelu", "mamba_hidden_act": "relu", "moe_latent_size": None,
        "layer_norm_epsilon": 0.05, "norm_topk_prob": False, "mamba_proj_bias": True,
    },
}  # fmt: skip


@pytest.mark.parametrize("variant", OPTIONS)
def test_option(variant, tmp_path):
    if is_known(family := variant.partition("-")[0], tmp_path):
        model = tiny_model(family, tmp_path, **OPTIONS[variant])
        assert_same_logits(graph_of(tmp_path, model_impl="vllm"), model)


def test_routing_keys_that_transformers_ignores_are_computed(tmp_path):
    """DeepSeek's code has one router for both versions, so V3 in transformers is the judge."""
    if not is_known("deepseek_v2", tmp_path):
        return
    model = tiny_model("deepseek_v3", tmp_path, first_k_dense_replace=0)
    router = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    rewrite_config(tmp_path, model_type="deepseek_v2", **router)
    assert_same_logits(graph_of(tmp_path), model)


def described(folder, config, **options):
    """A model from its config alone."""
    (folder / "config.json").write_text(json.dumps(config))
    options |= {"skip_tokenizer_init": True, "load_format": "dummy"}
    return load_model_info(EngineConfig(model=folder, **options))


def config_of(family, **keys):
    return tiny_config(family) | {"model_type": family} | keys


def test_deepseek_v2_heeds_norm_topk_prob_and_moe_layer_freq(tmp_path):
    if not is_known("deepseek_v2", tmp_path):
        return
    keys = {"norm_topk_prob": True, "routed_scaling_factor": 1.0, "moe_layer_freq": 2}
    nodes = described(tmp_path, config_of("deepseek_v2", num_hidden_layers=4, **keys)).graph.nodes
    (router,) = [node for node in nodes if node.op.name == "route"]
    assert router.op.normalise
    assert router.inputs[0].op.weight.name == "layers.2.mlp.gate.weight"


DELTA = ["linear_attention"] * 2
PARTIAL = PLAIN | {"partial_rotary_factor": 0.5}
REFUSED = [
    ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate=False"),
    ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ("qwen3_5_text", {"layer_types": ["sliding_attention", *DELTA]}, "layer_types.0='sliding"),
    ("qwen3_5_text", {"hidden_act": "mish"}, "hidden_act='mish'"),
    ("qwen3_5_text", {"linear_num_value_heads": 5}, "5 heads cannot share 2"),
    ("qwen3_5_text", {"linear_key_head_dim": 1 << 30}, "linear_key_head_dim.*limit"),
    ("qwen3_5_text", {"head_dim": 1 << 16, "num_attention_heads": 1 << 16}, "rows, beyond the"),
    ("llama4_text", {"head_dim": 1 << 16, "num_attention_heads": 1 << 16}, "rows, beyond the"),
    ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob=False"),
    ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window=True"),
    ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu=False"),
    ("lfm2", {"conv_L_cache": 1}, "at least two taps"),
    ("lfm2", {"partial_rotary_factor": 0.5}, "no partial_rotary_factor"),
    ("gpt_oss", {"sliding_window": None}, "sliding_window must be set"),
    ("gpt_oss", {"num_experts_per_tok": 6}, "6 of 5 experts"),
    ("gemma4_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
    ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
    ("gemma4_text", {"top_k_experts": None}, "top_k_experts"),
    ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "rms_norm_eps"),
    (
        "gemma4_text",
        {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": PARTIAL}},
        "no partial_rotary_factor",
    ),
    (
        "llama4_text",
        {"attention_chunk_size": None, "layer_types": ["chunked_attention"] * 3},
        "attention_chunk_size",
    ),
    ("llama4_text", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 3}, "covers 1 of"),
    ("llama4_text", {"num_local_experts": 0}, "num_local_experts"),
    ("qwen3_next", {"num_experts_per_tok": 0}, "choose 0"),
    ("nemotron_h", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
    ("deepseek_v2", {"norm_topk_prob": True}, "disagree on norm_topk_prob"),
    ("deepseek_v2", {"num_experts_per_tok": None}, "num_experts_per_tok"),
    ("deepseek_v3", {"scoring_func": "sqrtsoftplus"}, "scoring_func='sqrtsoftplus'"),
    ("deepseek_v3", {"topk_method": "gready"}, "topk_method='gready'"),
    ("deepseek_v3", {"n_group": 5}, "12 experts cannot form 5 groups"),
    ("deepseek_v3", {"n_routed_experts": 1 << 30}, "n_routed_experts.*limit"),
    ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
    ("granitemoehybrid", {"normalization_function": "layernorm"}, "normalization_function="),
    ("granitemoehybrid", {"time_step_limit": [2.0, 1.0]}, "time_step_limit"),
    ("granitemoehybrid", {"mamba_n_groups": 3}, "8 heads cannot form 3"),
    ("nemotron_h", {"sliding_window": 11}, "sliding_window=11"),
    ("nemotron_h", {"hybrid_override_pattern": "M" * 5000}, "at most 4096"),
]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    REFUSED,
    ids=[f"{row[0]}-{next(iter(row[1]))}" for row in REFUSED],
)
def test_what_is_not_computed_is_refused(family, keys, message, tmp_path):
    if is_known(family, tmp_path):
        with pytest.raises(ValueError, match=message):
            described(tmp_path, config_of(family, **keys))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deepseek_v3", {"hidden_act": "mish"}),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}),
    ],
)
def test_a_variant_that_only_transformers_computes_still_goes_there(family, keys, tmp_path, caplog):
    if is_known(family, tmp_path):
        assert described(tmp_path, config_of(family, **keys)).graph.output.op.name == "transformers"
        assert next(iter(keys)) in caplog.text


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_dummy_weights(family, tmp_path):
    if not is_known(family, tmp_path):
        return
    (tmp_path / "config.json").write_text(json.dumps(config_of(family, torch_dtype="float16")))
    llm = LLM(tmp_path, device="cpu", load_format="dummy", model_impl="vllm", max_model_len=32)
    (result,) = llm.generate([5, 6, 7], SamplingParams(max_tokens=2, logprobs=0), use_tqdm=False)
    assert np.isfinite(result.outputs[0].cumulative_logprob)


def test_a_published_config_with_remote_code_needs_none(tmp_path):
    config = RECENT["DeepSeek-V3"]
    if is_known("deepseek_v3", tmp_path):
        assert "latent_attention" in {n.op.name for n in described(tmp_path, config).graph.nodes}
    else:
        with pytest.raises(ValueError, match="upgrade transformers"):
            described(tmp_path, config)


@pytest.mark.parametrize("name", ["Nemotron-H", "gemma-4-E2B", "LFM2.5"])
def test_a_second_start_does_without_transformers(name, tmp_path, monkeypatch):
    if is_known(RECENT[name]["model_type"], tmp_path):
        first = described(tmp_path, RECENT[name]).graph
        monkeypatch.setitem(sys.modules, "transformers", None)  # Importing it now fails.
        second = described(tmp_path, RECENT[name]).graph
        assert [node.op for node in second.nodes] == [node.op for node in first.nodes]


def test_a_text_config_gives_the_eos_the_dtype_and_the_context(tmp_path):
    if not is_known("qwen3_5", tmp_path):
        return
    config = RECENT["Qwen3.5-27B"]
    info = described(tmp_path, config)
    assert (info.eos_token_ids, info.graph.stored_dtype, info.max_model_len) == (
        {2},
        "bfloat16",
        96,
    )
    assert described(tmp_path, config | {"eos_token_id": [4, 5]}).eos_token_ids == {4, 5}
    yarn = {"rope_parameters": YARN | {"original_max_position_embeddings": 96}}
    overrides = {"text_config": yarn | {"eos_token_id": 7}}
    info = described(tmp_path, config, hf_overrides=overrides, max_model_len=384)
    assert info.eos_token_ids == {7}
    assert {len(n.op.frequencies) for n in info.graph.nodes if n.op.name == "scaled_rope"} == {3}


def with_text(name, **keys):
    return RECENT[name] | {"text_config": RECENT[name]["text_config"] | keys}


def test_qwen3_5_is_tied_if_only_its_text_config_says_so(tmp_path):
    if is_known("qwen3_5", tmp_path):
        config = with_text("Qwen3.5-27B", tie_word_embeddings=True)
        del config["tie_word_embeddings"]
        assert "embed_tokens" in described(tmp_path, config).graph.output.op.weight.name


def test_llama_4_as_it_was_first_saved(tmp_path):
    if is_known("llama4", tmp_path):
        graph = described(tmp_path, with_text("Llama-4-Scout", attn_temperature_tuning=4)).graph
        assert "scale_by_position" in {node.op.name for node in graph.nodes}


@pytest.mark.parametrize("name", ["gpt-oss-20b", "Ministral-3"])
def test_removing_the_scaling_does_not_bring_the_default_yarn(name, tmp_path):
    if is_known(RECENT[name].get("text_config", RECENT[name])["model_type"], tmp_path):
        info = described(tmp_path, RECENT[name], hf_overrides={"rope_scaling": None})
        assert info.max_model_len == 96


def test_overrides_of_gemma_4(tmp_path):
    if not is_known("gemma4", tmp_path):
        return
    config = RECENT["gemma-4-26B-A4B"]
    overrides = {"sliding_window": 5, "global_head_dim": 8}
    ops = described(tmp_path, config, hf_overrides=overrides).graph.attentions.values()
    assert [(op.window, op.head_size) for op in ops] == [(5, 10), (None, 8)]
    with pytest.raises(ValueError, match="no single rope"):
        described(tmp_path, config, hf_overrides={"rope_theta": 5.0})


@pytest.mark.parametrize("name", ["Nemotron-H", "granite-4.0-h-tiny"])
def test_a_model_without_rope_refuses_an_override_of_it(name, tmp_path):
    if is_known(RECENT[name]["model_type"], tmp_path):
        with pytest.raises(ValueError, match=r"'rope_theta'.*would do nothing"):
            described(tmp_path, RECENT[name], hf_overrides={"rope_theta": 5.0})


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_infinity_in_either_spelling(infinity, tmp_path):
    text = f'{{"text_config": {{"limit": [0, {infinity}]}}, "other": {{"__float__": "1"}}}}'
    (tmp_path / "config.json").write_text(text)
    expected = {"text_config": {"limit": [0, math.inf]}, "other": {"__float__": "1"}}
    assert hf_config.read_config(tmp_path) == expected
