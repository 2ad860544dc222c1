"""The options of the newer families, and the ways in which their checkpoints are stored."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from core import LLM
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.testing import tiny_model
from core.testing.conformance import maths
from core.testing.models import tiny_config
from tests.models.oracle import assert_agrees, random_prompts
from tests.models.variants import (
    LINEAR,
    MODERN,
    ORIGINAL,
    THREE,
    WINDOWS,
    YARN,
    is_known,
    longrope,
)

TOKENS = np.random.default_rng(0).integers(3, 333, 40).tolist()
MIXED = {"layer_types": ["full_attention", "sliding_attention"]}
BIASES = {"attention_bias": True, "mlp_bias": True}
"""Not every family heeds these."""

OPTIONS = {
    "llama-yarn": {"rope_scaling": YARN | {"original_max_position_embeddings": 256}},
    "llama-dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "llama-stray-window": {"sliding_window": 5},
    "mistral-no-window": {"sliding_window": None, "tie_word_embeddings": True},
    "qwen2-window-off": {"sliding_window": 5, "max_window_layers": 0, "attention_bias": True},
    "gemma2-uncapped": {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma2-biases": BIASES | {"hidden_act": "relu"},
    "gemma3_text-caps": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "phi3-plain": {},
    "mistral-stray-biases": BIASES | {"sliding_window": None},
    "mixtral-stray-biases": BIASES | {"sliding_window": None},
    "qwen2-stray-biases": BIASES,
    "qwen3_moe-biases": BIASES,
    "phi3-stray-biases": BIASES,
    "mixtral-one-chosen": {"num_experts_per_tok": 1},
    "mixtral-all-chosen": {"num_experts_per_tok": 5, "hidden_act": "gelu"},
    "qwen3_moe-every-other-layer": WINDOWS | THREE | {"decoder_sparse_step": 2},
    "smollm3-listed": BIASES | {"no_rope_layers": [0, 1]},
}
if MODERN:  # transformers 4.44 does not read these keys, so it cannot judge them.
    OPTIONS |= {
        "llama-yarn-tuned": {
            "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}
        },
        "llama-yarn-mscale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}},
        "llama-yarn-given-factor": {"rope_scaling": YARN | {"attention_factor": 0.8}},
        "qwen2-layer-types": WINDOWS | MIXED,
        "gemma2-layer-types": MIXED,
        "phi3-partial": {"partial_rotary_factor": 0.45},
    }


def graph_of(folder, **options):
    return load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True, **options)).graph


def assert_same_logits(graph, model, tokens=TOKENS):
    """In float64, with no worker: what is tested here is the graph."""
    with torch.no_grad():
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0]
    np.testing.assert_allclose(maths.evaluate(graph, tokens), expected, atol=1e-4, rtol=0)


def rewrite_config(folder, without=(), **keys):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | keys))


@pytest.mark.parametrize("variant", OPTIONS)
def test_option(variant, tmp_path):
    if is_known(family := variant.partition("-")[0], tmp_path):
        model = tiny_model(family, tmp_path, **OPTIONS[variant])
        assert_same_logits(graph_of(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", WINDOWS | {"max_window_layers": 1, "rope_scaling": YARN} if MODERN else {}),
        ("gemma2", {"rope_theta": 300.0}),
        ("gemma3_text", {"rope_theta": 300.0, "rope_local_base_freq": 9.0, "rope_scaling": LINEAR}),
        ("phi3", longrope(8)),
        ("qwen3_moe", {"rope_theta": 300.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_of_transformers_4_that_leaves_the_defaults_out(family, keys, tmp_path):
    if is_known(family, tmp_path):
        model = tiny_model(family, tmp_path, **keys)
        config = tiny_config(family) | keys | {"model_type": family}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_same_logits(graph_of(tmp_path, max_model_len=64), model)


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_longrope_under_each_of_its_names_as_transformers_5_saves_it(name, tmp_path):
    model = tiny_model("phi3", tmp_path, **longrope(8))
    rope = longrope(8)["rope_scaling"] | {"type": name, "rope_theta": 1e4}
    rope |= {"partial_rotary_factor": 1.0, "original_max_position_embeddings": ORIGINAL}
    rewrite_config(tmp_path, without=("rope_theta", "rope_scaling"), rope_parameters=rope)
    assert_same_logits(graph_of(tmp_path, max_model_len=64), model)


def test_longrope_keeps_to_its_original_length_unless_asked_for_more(tmp_path, caplog):
    model = tiny_model("phi3", tmp_path, **longrope(8))
    llm = LLM(tmp_path, device="cpu")
    assert llm.llm_engine.model_config.max_model_len == ORIGINAL
    assert "set max_model_len, up to 256" in caplog.text
    assert_agrees(llm, model, random_prompts(3, ORIGINAL - 4), new_tokens=4, tolerance=1e-4)
    assert_same_logits(graph_of(tmp_path, max_model_len=ORIGINAL), model, TOKENS[:ORIGINAL])
    assert "With max_model_len above" not in caplog.text
    longer = graph_of(tmp_path, max_model_len=ORIGINAL + 1)
    assert f"With max_model_len above {ORIGINAL}" in caplog.text
    assert_same_logits(longer, model, TOKENS[: ORIGINAL + 1])
    with pytest.raises(ValueError, match="beyond the model's context of 256"):
        graph_of(tmp_path, max_model_len=257)


def test_longrope_with_one_set_of_factors_has_its_whole_context(tmp_path):
    keys = longrope(8)
    keys["rope_scaling"]["short_factor"] = keys["rope_scaling"]["long_factor"]
    model = tiny_model("phi3", tmp_path, **keys)
    assert_agrees(LLM(tmp_path, device="cpu"), model, random_prompts(3, 20, 50), 8, 1e-4)


def test_attn_factor_can_cancel_the_factor_that_yarn_derives(tmp_path):
    yarn = YARN | {"original_max_position_embeddings": 256}
    model = tiny_model("llama", tmp_path, rope_scaling=yarn | {"attention_factor": 1.0})
    cancelled = yarn | {"attn_factor": 0.8782488562869419}  # Of DeepSeek-R1-0528-Qwen3-8B.
    assert_same_logits(graph_of(tmp_path, hf_overrides={"rope_scaling": cancelled}), model)


def described(family, folder, **keys):
    """A model from its config alone."""
    (folder / "config.json").write_text(
        json.dumps(tiny_config(family) | {"model_type": family} | keys)
    )
    return load_model_info(
        EngineConfig(model=folder, skip_tokenizer_init=True, load_format="dummy", model_impl="vllm")
    )


@pytest.mark.parametrize(
    ("family", "scaling", "length"),
    [
        ("qwen2", YARN | {"original_max_position_embeddings": 256}, 1024),
        ("qwen2", YARN | {"original_max_position_embeddings": 64}, 256),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, 256),
        ("gemma3_text", LINEAR, 256),
        ("mixtral", None, 256),
    ],
    ids=str,
)
def test_the_context_length(family, scaling, length, tmp_path):
    if is_known(family, tmp_path):
        assert described(family, tmp_path, rope_scaling=scaling).max_model_len == length


def test_mistral_follows_layer_types_as_ministral_does(tmp_path):
    graph = described("mistral", tmp_path, **MIXED).graph
    assert [op.window for op in graph.attentions.values()] == [None, 11]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "no partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"head_dim": 7}, "7"),
        ("llama", {"rope_scaling": "yarn"}, "rope"),
        ("llama", {"rope_scaling": LINEAR | {"factor": 1e-320}}, "not finite"),
        ("qwen2", {"rope_scaling": YARN | {"long_mscale": 1.2}}, "long_mscale"),
        ("qwen2", MIXED, "sliding_window must be set"),
        ("gemma2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("mixtral", {"num_local_experts": 0}, "of 0 experts"),
        ("phi3", longrope(7), "8 of short_factor"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "needs short_factor and long_factor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_would_change_the_maths_is_refused(family, keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        described(family, tmp_path, **keys)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_stored_one_by_one_or_stacked(family, tmp_path):
    if not is_known(family, tmp_path):
        return
    model = tiny_model(family, tmp_path)
    path = tmp_path / "model.safetensors"
    assert any(".experts.4." in name for name in load_file(path))
    assert_same_logits(graph_of(tmp_path), model)
    if MODERN:
        stacked = dict(model.state_dict())
        assert stacked["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
        save_file(stacked, path)
        assert_agrees(LLM(tmp_path, device="cpu"), model, random_prompts(1, 20), 3, 1e-4)
    with pytest.raises(ValueError, match=r"gate.*calls for|calls for.*gate"):
        saved = json.loads((tmp_path / "config.json").read_bytes())
        keys = saved.keys() & {"num_local_experts", "num_experts"}
        graph_of(tmp_path, hf_overrides=dict.fromkeys(keys, 4))


@pytest.mark.parametrize("tied", [True, False])
def test_the_text_part_of_a_gemma_3_that_also_reads_images(tied, tmp_path, caplog):
    if not is_known("gemma3", tmp_path):
        return
    from transformers import AutoConfig, AutoModelForCausalLM

    text = tiny_config("gemma3_text") | {"rope_scaling": dict(LINEAR), "tie_word_embeddings": tied}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text,
        vision_config=vision,
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    alone = tiny_model("gemma3_text", tmp_path / "alone", **text)
    model.model.language_model.load_state_dict(alone.model.state_dict())
    model.lm_head.load_state_dict(alone.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    assert "language_model.model.norm.weight" in load_file(path)
    assert_same_logits(graph_of(tmp_path), model)
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, path)
    assert "model.language_model.norm.weight" in load_file(path)
    assert_same_logits(graph_of(tmp_path), model)
    assert "Ignoring" not in caplog.text
    unscaled = graph_of(tmp_path, hf_overrides={"rope_scaling": {"rope_type": "default"}})
    assert {node.op.frequencies[0] for node in unscaled.nodes if node.op.name == "rope"} == {1.0}
