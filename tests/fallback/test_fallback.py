"""Models that core does not define give what transformers gives, or are refused with the reason."""

import asyncio
import json
import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.olmo2 import modeling_olmo2

from core import LLM, AsyncLLM, SamplingParams
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.plugin import OPS, Buckets, Capabilities, Weight
from core.reference import TorchWorker
from core.testing.simulated import static_worker
from tests.models.oracle import assert_agrees, logprobs_of, random_prompts
from tests.support import write_plugin

SMALL = {
    "vocab_size": 333, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
    "hidden_size": 72, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 2, "max_position_embeddings": 128,
}  # fmt: skip
EXPERTS = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "olmo2": {},
    "gpt_neox": {"num_attention_heads": 3, "rotary_pct": 0.5},  # Partial RoPE.
    "granite": {"attention_multiplier": 0.9, "logits_scaling": 3.0},
    # Its sliding window shows only in the attention mask.
    "qwen2_moe": EXPERTS | {
        "num_experts": 4, "shared_expert_intermediate_size": 20, "use_sliding_window": True,
        "sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"],
    },
    "vaultgemma": {"head_dim": 10, "sliding_window": 5, "attn_logit_softcapping": 0.3},
    # Its values are narrower than its keys.
    "deepseek_v3": EXPERTS | {
        "num_key_value_heads": 6, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12, "v_head_dim": 14, "first_k_dense_replace": 1,
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1,
    },
}  # fmt: skip
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)


def saved(model_type, folder, **config):
    """A model with every parameter random, on its own eager attention."""
    config = AutoConfig.for_model(model_type, **SMALL | config)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        spread = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        parameter.data.copy_(torch.from_numpy(rng.normal(is_gain, spread, parameter.shape)))
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo2")
    return folder, saved("olmo2", folder)


@pytest.fixture
def on_worker(tmp_path, monkeypatch):
    source = """
        from core.plugin import Backend, hookimpl

        @hookimpl
        def core_backend():
            return Backend(name="host", api=1, worker="core_plugin_host:worker")
    """
    name = write_plugin(tmp_path, "host", source)
    monkeypatch.syspath_prepend(tmp_path)

    def start(factory, folder, **options):
        __import__(name).worker = factory
        return LLM(folder, device="host", **options)

    yield start
    sys.modules.pop(name, None)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_it_matches_transformers_with_chunked_prefill_in_mixed_batches(model_type, tmp_path):
    model = saved(model_type, tmp_path, **ARCHITECTURES[model_type])
    llm = LLM(tmp_path, device="cpu", model_impl="transformers", max_num_batched_tokens=23)
    assert_agrees(llm, model, random_prompts(1, 7, 60), new_tokens=4)


def test_an_update_and_a_sleep_keep_the_new_weights(tmp_path):
    model = saved("olmo2", tmp_path)
    llm = LLM(tmp_path, device="cpu", enable_prefix_caching=False)
    runner, weight = llm._engine.runner, model.model.layers[1].mlp.up_proj.weight
    traced = load_model_info(EngineConfig(model=str(tmp_path))).graph.weights
    (old,) = (each for each in traced if each.name == "model.layers.1.mlp.up_proj.weight")
    weight.data *= -2
    runner.replace_weights({old: Weight.from_array("new", weight.data.numpy())})
    runner.sleep()
    runner.wake_up()
    assert_agrees(llm, model, random_prompts(7), new_tokens=2)


def test_it_says_once_that_it_is_slower_and_shares_prefixes(olmo, caplog):
    llm = LLM(olmo[0], device="cpu")
    first, second = (llm.generate(random_prompts(50), GREEDY)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 48)
    assert second.outputs[0].cumulative_logprob == pytest.approx(
        first.outputs[0].cumulative_logprob, abs=1e-4
    )
    assert caplog.text.count("slower") == 1 and "plain torch, not cpu kernels" in caplog.text


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits(dtype, olmo):
    result = LLM(olmo[0], device="cpu", dtype=dtype).generate(random_prompts(30), GREEDY)[0]
    output = result.outputs[0]
    expected = logprobs_of(olmo[1], result.prompt_token_ids + output.token_ids[:-1], first=29)
    assert output.cumulative_logprob == pytest.approx(
        expected[range(4), output.token_ids].sum(), abs=0.15
    )


def test_a_device_with_only_some_head_sizes(olmo, on_worker, caplog):
    def worker(parts):
        return TorchWorker(parts, Capabilities(head_sizes=(8, 16, 32)))

    assert_agrees(on_worker(worker, olmo[0]), olmo[1], random_prompts(20), new_tokens=2)
    assert "slower" in caplog.text and "plain torch" not in caplog.text


@pytest.mark.slow
@pytest.mark.simulated
def test_a_device_with_static_shapes(olmo, on_worker):
    buckets = Buckets(
        prefill_tokens=(16,), prefill_context=(48,), decode_sequences=(3,), decode_context=(48,)
    )
    llm = on_worker(lambda parts: static_worker(parts, buckets=buckets), olmo[0])
    assert_agrees(llm, olmo[1], random_prompts(3, 21), new_tokens=2)


def test_a_device_that_cannot_host_it(olmo, on_worker):
    def worker(parts):
        return TorchWorker(parts, Capabilities(device="meta", ops=OPS - {"transformers"}))

    with pytest.raises(ValueError, match="the host plugin's worker cannot host"):
        on_worker(worker, olmo[0])


def test_a_built_in_family_can_be_sent_to_it(tiny_folder, caplog):
    llm = LLM(tiny_folder, device="cpu", model_impl="transformers")
    assert "slower" in caplog.text
    assert_agrees(llm, AutoModelForCausalLM.from_pretrained(tiny_folder), random_prompts(9), 2)


def test_an_override_of_the_rope_takes_effect_whatever_the_model_calls_it(tmp_path):
    saved("gpt_neox", tmp_path, rotary_pct=0.5)
    model = saved("gpt_neox", tmp_path / "other", rotary_pct=0.5, rotary_emb_base=50)
    assert_agrees(
        LLM(tmp_path, device="cpu", hf_overrides={"rope_theta": 50}), model, random_prompts(30), 2
    )


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 128),
        ({"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [9.0] * 6,
          "original_max_position_embeddings": 40}, 40),
    ],
)  # fmt: skip
def test_the_context_ends_where_the_rope_would_change(rope, length, tmp_path):
    model = saved("olmo2", tmp_path, rope_parameters=rope | {"rope_theta": 100.0})
    llm = LLM(tmp_path, device="cpu")
    assert llm.llm_engine.model_config.max_model_len == length
    assert_agrees(llm, model, random_prompts(5, length - 2), new_tokens=2)


def test_an_override_that_no_model_reads_is_refused(olmo):
    with pytest.raises(ValueError, match="did you mean 'rms_norm_eps'"):
        LLM(olmo[0], device="cpu", hf_overrides={"rms_norm_esp": 1.0})


def test_saving_over_the_checkpoint_leaves_a_running_model_alone(olmo, edited):
    folder = edited(olmo[0])
    llm = LLM(folder, device="cpu", enable_prefix_caching=False)
    before = llm.generate([5, 6], GREEDY)[0].outputs
    np.memmap(folder / "model.safetensors", np.uint8, "r+")[8000:] = 0
    assert llm.generate([5, 6], GREEDY)[0].outputs == before


def test_dummy_weights(olmo, tmp_path):
    (tmp_path / "config.json").write_bytes((olmo[0] / "config.json").read_bytes())
    llm = LLM(tmp_path, device="cpu", load_format="dummy")
    assert np.isfinite(llm.generate([5, 6], GREEDY)[0].outputs[0].cumulative_logprob)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mamba", "recurrent layers|linear_attention layers"),
        ("llama4_text", "chunked_attention layers"),
        ("bloom", "does not let the attention function be replaced"),
        ("t5", "an encoder-decoder"),
        ("vit", "not a causal language model"),
    ],
)
def test_what_the_config_rules_out_is_refused_before_any_weight(model_type, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ValueError, match=f"'{model_type}'.*({reason})"):
        LLM(tmp_path, device="cpu", model_impl="transformers")


@pytest.mark.parametrize("architecture", ["ElectraModel", "ElectraForMaskedLM"])
def test_an_encoder_that_core_lacks_is_refused_as_such(architecture, tmp_path):
    config = {"model_type": "electra", "architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="such as an embedding model or a reranker"):
        LLM(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, "has sinks"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("electra", {}, "neither causal nor"),
    ],
)
def test_other_kinds_of_attention_are_refused(model_type, config, reason, tmp_path):
    saved(model_type, tmp_path, **config)
    with pytest.raises(ValueError, match=reason):
        LLM(tmp_path, device="cpu", model_impl="transformers")


def sharper(attend):
    return lambda module, q, *rest, **options: attend(module, q * 1.1, *rest, **options)


def shifted(mlp):
    return lambda self, x: mlp(self, x + 0.3 * x.roll(1, dims=1))


def by_index(rope):
    return lambda self, x, position_ids: rope(self, x, torch.arange(x.shape[1])[None])


def by_length(rope):
    return lambda self, x, position_ids: rope(self, x, position_ids / (position_ids.max() / 11))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("owner", "name", "change", "reason"),
    [
        (modeling_olmo2, "eager_attention_forward", sharper, "layer 0 is not of a kind"),
        (modeling_olmo2.Olmo2MLP, "forward", shifted, "layer 1 depend on more than a token"),
        (modeling_olmo2.Olmo2RotaryEmbedding, "forward", by_index, "layer 0 depend on more"),
        (modeling_olmo2.Olmo2RotaryEmbedding, "forward", by_length, "layer 0 depend on more"),
    ],
    ids=["attention", "token-shift", "ignores-positions", "length-dependent"],
)
def test_the_probe_finds_what_the_config_does_not_show(
    owner, name, change, reason, dtype, olmo, monkeypatch
):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(ValueError, match=reason):
        LLM(olmo[0], device="cpu", dtype=dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_invariant": True}, "leave out batch_invariant"),
        pytest.param({"tensor_parallel_size": 2}, "on one device", marks=pytest.mark.slow),
        ({"model_impl": "vllm"}, "allows only.*describes 'olmo2'"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, r"no tensor model\.layers\.2\."),
        ({"hf_overrides": {"num_hidden_layers": 1}}, r"no place for, such as model\.layers\.1\."),
        ({"hf_overrides": {"vocab_size": 334}}, r"has shape \[333, 72\].*\[334, 72\]"),
    ],
    ids=str,
)
def test_options_that_cannot_be_met(options, message, olmo):
    with pytest.raises(ValueError, match=message):
        LLM(olmo[0], device="cpu", **options)


@pytest.mark.parametrize(
    ("tied", "lost"), [(False, "lm_head.weight"), (True, "model.embed_tokens.weight")]
)
def test_nothing_is_left_randomly_initialised(tied, lost, tmp_path):
    saved("olmo2", tmp_path, tie_word_embeddings=tied)
    state = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    del state[lost]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"no tensor (lm_head|model\.embed_tokens)\.weight"):
        LLM(tmp_path, device="cpu")


REMOTE_CODE = """
import os
from transformers import Olmo2Config, Olmo2ForCausalLM

os.environ["REMOTE_CODE_RAN"] = "yes"

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnModel(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_remote_code_runs_only_when_trusted(model_type, olmo, edited, tmp_path, monkeypatch):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = edited(olmo[0], config={"model_type": model_type, "auto_map": classes})
    (folder / "own.py").write_text(REMOTE_CODE)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("REMOTE_CODE_RAN", "no")
    with pytest.raises(ValueError, match=r"own\.OwnModel.*trust_remote_code=True"):
        LLM(folder, device="cpu")
    assert os.environ["REMOTE_CODE_RAN"] == "no"
    llm = LLM(folder, device="cpu", trust_remote_code=True)
    assert os.environ["REMOTE_CODE_RAN"] == "yes"
    assert_agrees(llm, olmo[1], random_prompts(9), new_tokens=2)


@pytest.mark.slow
def test_an_engine_in_another_process(olmo):
    async def generate():
        return [result async for result in llm.generate([5, 6, 7], GREEDY, "request")][-1]

    llm = AsyncLLM(olmo[0], device="cpu", distributed_executor_backend="mp")
    try:
        tokens = asyncio.run(generate()).outputs[0].token_ids
    finally:
        llm.shutdown()
    assert tokens == logprobs_of(olmo[1], [5, 6, 7, *tokens[:-1]], first=2).argmax(-1).tolist()


@pytest.mark.slow
def test_a_trained_model_passes_the_check_in_bfloat16(smol_folder):
    llm = LLM(smol_folder, device="cpu", model_impl="transformers")
    params = SamplingParams(temperature=0, max_tokens=4)
    assert llm.generate("A B C D E F G H", params)[0].outputs[0].text == " I J K L"
