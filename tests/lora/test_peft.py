"""Adapters that peft writes, against what peft computes with them."""

import copy

import numpy as np
import pytest
import torch
import transformers

from core.testing import tiny_model
from tests.lora.adapters import PROMPTS, assert_matches, bits, engine, request, scored
from tests.server.pooling_models import tiny_bert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

QV = ["q_proj", "v_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
IN_SLOTS = {
    "all-linear": {"target_modules": "all-linear", "lora_dropout": 0.1},
    "patterns": {
        "target_modules": r".*\.(q_proj|up_proj|down_proj)",
        "rank_pattern": {"up_proj": 8, r"^model\.layers\.1\.self_attn\.q_proj": 2},
        "alpha_pattern": {"1.mlp.down_proj": 1, "proj": 99},
        "use_rslora": True,
    },
    "some layers": {"target_modules": QV, "layers_to_transform": [0]},
    "head": {"target_modules": ["lm_head", "o_proj"]},
    "parameter": {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]},
    "mica": {"target_modules": QV, "init_lora_weights": "mica"},
    "velora": {"target_modules": QV, "velora_config": {"num_groups": 4}},
}
MERGED_ONLY = {
    "use_dora": {"target_modules": [*QV, "down_proj", "embed_tokens"], "use_dora": True},
    "lora_bias": {"target_modules": QV, "lora_bias": True},
    "a trained bias": {"target_modules": QV, "bias": "all"},
    "modules_to_save": {"target_modules": QV, "modules_to_save": ["lm_head", "input_layernorm"]},
    r"embed_tokens.weight \(modules": {"target_modules": QV, "modules_to_save": ["embed_tokens"]},
    "replaces": {
        "target_modules": QV,
        "modules_to_save": ["embed_tokens"],
        "ensure_weight_tying": True,
    },
    "an embedding": {"target_modules": ["embed_tokens", "lm_head"]},
    "on an embedding": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "trainable_token_indices": {"target_modules": QV, "trainable_token_indices": [300, 4, 17]},
}


def trained(model, base, folder, seed=0, **settings):
    """As if training had moved everything that peft lets it move."""
    import peft

    model = copy.deepcopy(model)
    model.name_or_path = str(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    rng = torch.Generator().manual_seed(seed)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.08 * torch.randn(parameter.shape, generator=rng)
    adapted.save_pretrained(folder)
    return adapted.eval()


def test_in_slots_beside_the_base_model_and_as_alone(llama, slotted, tmp_path):
    models, requests = [llama.model], [None]
    for seed, (name, settings) in enumerate(IN_SLOTS.items()):
        models.append(trained(llama.model, llama.folder, tmp_path / name, seed, **settings))
        requests.append(request(tmp_path / name, name))
    prompts = (PROMPTS * 3)[: len(requests)]
    together = scored(slotted, requests, prompts)
    assert_matches(together, models)
    alone = [scored(slotted, a, [p])[0] for a, p in zip(requests, prompts, strict=True)]
    assert bits(alone) == bits(together)


@pytest.mark.parametrize("feature", MERGED_ONLY)
def test_what_slots_refuse_is_merged(llama, slotted, tmp_path, feature):
    model = trained(llama.model, llama.folder, tmp_path, **MERGED_ONLY[feature])
    with pytest.raises(ValueError, match=f"{feature}.*pass the adapter itself as the model"):
        scored(slotted, request(tmp_path))
    assert_matches(scored(engine(tmp_path)), [model] * 4)


def test_a_vocabulary_that_was_resized(llama, tmp_path):
    grown = copy.deepcopy(llama.model)
    grown.resize_token_embeddings(340)
    model = trained(grown, llama.folder, tmp_path, trainable_token_indices=[335, 339])
    assert_matches(scored(engine(tmp_path), prompts=[[5, 335, 339, 336]]), [model])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "q_proj", "shared_expert_gate"]),
        ("gemma4_text", ["per_layer_model_projection", "k_proj", "per_layer_input_gate"]),
        ("llama4_text", ["q_proj", "k_proj"]),
        ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa"]),
        ("nemotron_h", ["in_proj", "q_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_projections_that_core_cuts_apart(tmp_path, family, targets):
    base = tiny_model(family, tmp_path / "base")
    model = trained(base, tmp_path / "base", tmp_path / "adapter", target_modules=targets)
    llm = engine(tmp_path / "base", enable_lora=True, max_loras=1)
    assert_matches(scored(llm, request(tmp_path / "adapter"), PROMPTS[:1]), [model])


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("gpt2", {}, {"target_modules": "all-linear", "use_dora": True}),
        ("mixtral", {}, {"target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("qwen3_moe", {}, {"target_parameters": EXPERTS[1:], "rank_pattern": {EXPERTS[1]: 2}}),
        ("gpt_oss", {"intermediate_size": 96}, {"target_parameters": EXPERTS}),
        ("llama4_text", {}, {"target_parameters": EXPERTS}),
        ("granitemoehybrid", {}, {"target_parameters": EXPERTS}),
        ("deepseek_v3", {}, {"target_modules": ["kv_b_proj"]}),
        ("gpt_neox", {}, {"target_modules": "all-linear"}),
    ],
)
def test_merging_into_other_families(tmp_path, family, sizes, settings, frozen):
    base = tiny_model(family, tmp_path / "base", **sizes)
    model = trained(base, tmp_path / "base", tmp_path / "a", **{"target_modules": []} | settings)
    llm = engine(tmp_path / "a", "frozen" if family == "gpt_neox" else "cpu")
    assert_matches(scored(llm, prompts=PROMPTS[2:3]), [model])


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_whose_head_is_in_the_adapter(llama, tmp_path, family):
    base = llama.folder if family == "llama" else tiny_bert(tmp_path)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = trained(loaded, base, tmp_path / "adapter", task_type="SEQ_CLS")
    tokens = [2, 6, 7, 8, 3]
    (found,) = engine(tmp_path / "adapter", max_model_len=8).classify([tokens], use_tqdm=False)
    expected = model(input_ids=torch.tensor([tokens])).logits[0].softmax(-1).detach()
    np.testing.assert_allclose(found.outputs.probs, expected, atol=1e-4)


def test_an_embedding_model(tmp_path):
    base = transformers.AutoModel.from_pretrained(tiny_bert(tmp_path))
    model = trained(base, tmp_path, tmp_path / "adapter", target_modules="all-linear")
    tokens = [2, 6, 7, 8, 3]
    (found,) = engine(tmp_path / "adapter", max_model_len=8).embed([tokens], use_tqdm=False)
    mean = model(input_ids=torch.tensor([tokens])).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(found.outputs.embedding, mean / mean.norm(), atol=1e-4)


def test_a_real_model(smol_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    model = trained(base, smol_folder, tmp_path, target_modules="all-linear", lora_alpha=1)
    llm, prompts = engine(smol_folder, enable_lora=True), ["The capital of France is"] * 2
    assert_matches(scored(llm, [request(tmp_path), None], prompts), [model, base])
