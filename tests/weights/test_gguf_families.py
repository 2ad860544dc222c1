"""Each architecture and format in GGUF, against transformers with the same weights."""

import gguf
import numpy as np
import pytest

from core import LLM, SamplingParams
from core.testing.models import tiny_model
from core.weights.gguf_formats import ENCODINGS
from tests.models.oracle import assert_agrees, logprobs_of, random_prompts
from tests.support import write_plugin
from tests.weights.gguf_cases import NEWER
from tests.weights.gguf_conversion import convert

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
EVERY_FORMAT = [*ENCODINGS, "BF16", "F16"]
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32}
SHORT, LONG = np.linspace(1, 2, 6, dtype="f4"), np.linspace(2, 7, 6, dtype="f4")
ORIGINAL = {"original_max_position_embeddings": 64}

CASES = {
    "biases": ("llama", BIASES | {"tie_word_embeddings": True}, "llama", {}, {}),
    "fused": ("llama", BIASES, "llama", {}, {"fuse": True}),
    "wide heads": ("mistral", {"head_dim": 32, "sliding_window": None}, "llama", {}, {}),
    "mixtral": (
        "mixtral", {"intermediate_size": 64}, "llama",
        {"expert_count": 5, "expert_used_count": 2, "rope.freq_base": 1e6}, {"kinds": ["Q8_0"]},
    ),
    "yarn": (
        "qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}, "qwen2",
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0,
         "rope.scaling.original_context_length": 64}, {"kinds": ["F16"]},
    ),
    "qwen3": ("qwen3", {}, "qwen3", {}, {"kinds": ["BF16"]}),
    "qwen3moe": (
        "qwen3_moe", {"norm_topk_prob": True}, "qwen3moe",
        {"expert_count": 7, "expert_used_count": 3}, {"kinds": ["F16"]},
    ),
    "smollm3": (
        "smollm3", {"no_rope_layer_interval": 4, "num_hidden_layers": 4}, "smollm3",
        {"rope.freq_base": 2e6}, {},
    ),
    "gemma2": (
        "gemma2", GEMMA, "gemma2",
        {"attention.sliding_window": 11, "attn_logit_softcapping": 2.0,
         "final_logit_softcapping": 4.0}, {},
    ),
    "gemma3": (
        "gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "gemma3",
        {"attention.sliding_window": 11, "attention.sliding_window_pattern": 2,
         "rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}, {},
    ),
    "phi3": (
        "phi3",
        ORIGINAL | {"partial_rotary_factor": 0.75, "sliding_window": 11, "rope_scaling": {
            "type": "longrope", "short_factor": SHORT.tolist(), "long_factor": LONG.tolist()}},
        "phi3",
        {"rope.dimension_count": 12, "attention.sliding_window": 11,
         "rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": (4 / 3) ** 0.5},
        {"extra": {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}},
    ),
    "gpt2": ("gpt2", {"n_inner": 96}, "gpt2", {}, {"kinds": ["Q8_0", "F16", "Q4_0"]}),
    **NEWER,
}  # fmt: skip


PLAIN_TORCH = """
    from core.plugin import Backend, hookimpl

    @hookimpl
    def core_backend():
        return Backend(name="floats", api=1)
"""


@pytest.fixture(autouse=True)
def plain_torch(tmp_path, monkeypatch):
    """Kernels for quantised weights round their inputs too, which would hide small faults."""
    write_plugin(tmp_path / "plugins", "floats", PLAIN_TORCH)
    monkeypatch.syspath_prepend(tmp_path / "plugins")


def check(path, model, lengths=(5, 30), **options):
    llm = LLM(path, device="floats", dtype="float32", **options)
    assert_agrees(llm, model, random_prompts(*lengths), new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_architectures(case, tmp_path):
    family, config, architecture, keys, options = CASES[case]
    model = tiny_model(family, tmp_path, **config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.7)
    path = convert(model, tmp_path / "model.gguf", architecture, keys, **options)
    check(path, model)
    if case == "phi3":
        check(path, model, [90], max_model_len=128)


def test_llama3_scaling_comes_from_its_divisors(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0} | ORIGINAL
    model = tiny_model("llama", tmp_path, rope_scaling=scaling)
    scaled = model.model.rotary_emb.inv_freq.numpy()
    divisors = (1e4 ** -(np.arange(8) / 8) / scaled).astype("f4")
    path = convert(model, tmp_path / "m.gguf", "llama", {}, extra={"rope_freqs.weight": divisors})
    check(path, model, [200])


def test_overrides_restore_what_the_converter_drops(tmp_path):
    model = tiny_model("mistral", tmp_path)
    path = convert(model, tmp_path / "m.gguf", "llama", {})
    check(path, model, hf_overrides={"model_type": "mistral", "sliding_window": 11})


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    model = tiny_model("llama", folder, **WIDE, num_hidden_layers=5)
    return convert(model, folder / "model.gguf", "llama", {}, EVERY_FORMAT), model


def test_every_format_in_one_file(mixed, caplog):
    assert {each.tensor_type.name for each in gguf.GGUFReader(mixed[0]).tensors} > {*EVERY_FORMAT}
    check(*mixed)
    assert "expanded to floats" not in caplog.text and "cannot keep" not in caplog.text


def test_the_cpu_keeps_every_format(mixed, caplog):
    """It rounds the inputs of each product, so its logprobs are only close."""
    (path, model), (prompt,) = mixed, random_prompts(30)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = LLM(path, device="cpu", dtype="float32").generate([prompt], params)
    tokens = result.prompt_token_ids
    found = [
        entries[t].logprob
        for entries, t in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
    ]
    expected = logprobs_of(model, tokens)[range(len(found)), tokens[1:]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.25)
    assert not [record for record in caplog.records if "quantised" in record.getMessage()]


@pytest.mark.slow
def test_ranks_shard_blocks_and_pad_the_vocabulary(mixed):
    check(*mixed, tensor_parallel_size=2)
