"""An adapter that cannot be applied is refused at admission, by name, and harms nothing."""

import json

import pytest
import torch

from core import LoRARequest
from core.testing import tiny_model
from tests.lora.adapters import (
    TENSORS,
    assert_matches,
    change_tensors,
    engine,
    request,
    scored,
    write_adapter,
)

Q = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head.base_layer.weight"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"use_next_years_trick": True}, "use_next_years_trick"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"r": 5}, "gives it rank 5"),
        ({"r": 0}, "r=0"),
        ({"lora_alpha": 1e300}, "overflows"),
        ({"rank_pattern": {"(": 4}}, r"the pattern '\('"),
    ],
)
def test_settings(llama, slotted, tmp_path, settings, message):
    write_adapter(llama.model, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(ValueError, match=f"The adapter 'a' cannot be used: .*{message}"):
        scored(slotted, request(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan), "NaN or infinity"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "q_proj has no lora_B"),
        (lambda t: t.update({f"{Q}.lora_E": torch.ones(4, 1)}), "lora_E is no part"),
        (lambda t: t.update({f"{Q}.lora_B.bias": torch.ones(96)}), "lora_bias.*as the model"),
        (lambda t: t.update({f"{Q}.base_layer.bias": torch.ones(96)}), "a trained bias"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 96).int()}), "is int32"),
        (lambda t: t.update({HEAD: torch.ones(333, 96)}), "lm_head.*save_embedding_layers"),
        (lambda t: t.update({"v_head.weight": torch.ones(1, 96)}), "replaces v_head.weight"),
        (lambda t: t.clear(), "holds no tensors"),
    ],
)
def test_tensors(llama, slotted, tmp_path, change, message):
    write_adapter(llama.model, tmp_path)
    change_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        scored(slotted, request(tmp_path))


@pytest.mark.parametrize(
    "sizes", [{"hidden_size": 48}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}]
)
def test_an_adapter_for_another_base(llama, slotted, tmp_path, sizes):
    other = tiny_model("llama", tmp_path / "other", **sizes)
    write_adapter(other, tmp_path, only="q_proj", base=llama.folder, target_modules=["q_proj"])
    with pytest.raises(ValueError, match="for another base model"):
        scored(slotted, request(tmp_path))
    with pytest.raises(ValueError, match="for another base model"):
        engine(tmp_path)


def test_files_and_ranks_and_the_engine_goes_on(llama, slotted, tmp_path):
    def refused(path, message):
        with pytest.raises(ValueError, match=message):
            scored(slotted, [*llama.requests[:3], request(path)])

    refused(tmp_path / "absent", "does not exist")
    refused(llama.folder, "there is no adapter_config.json; pass a folder that peft saved$")
    write_adapter(llama.model, tmp_path / "checkpoint-5")
    refused(tmp_path, "no adapter_config.json.*such as .*checkpoint-5")
    (tmp_path / "checkpoint-5" / TENSORS).unlink()
    refused(tmp_path / "checkpoint-5", "there is no adapter_model.safetensors")
    write_adapter(llama.model, tmp_path, r=9)
    refused(tmp_path, "rank 9, above max_lora_rank=8")
    refused(tmp_path / TENSORS, "is a file")
    (tmp_path / TENSORS).write_bytes((tmp_path / TENSORS).read_bytes()[:-1])
    refused(tmp_path, "truncated")
    assert_matches(scored(slotted, llama.requests), llama.models)


def test_the_rank_to_ask_for_is_the_highest_of_any_layer(llama, slotted, tmp_path):
    write_adapter(llama.model, tmp_path, r=9, rank_pattern={"layers.0.self_attn.q_proj": 12})
    wider = {f"{Q}.lora_A.weight": torch.ones(12, 96), f"{Q}.lora_B.weight": torch.ones(96, 12)}
    change_tensors(tmp_path, lambda tensors: tensors.update(wider))
    with pytest.raises(ValueError, match="raise that to 12"):
        scored(slotted, request(tmp_path))


def test_only_the_target_modules_have_slots(llama):
    llm = engine(llama.folder, enable_lora=True, lora_target_modules=["down_proj"])
    assert_matches(scored(llm, llama.requests[2]), [llama.models[2]] * 4)
    with pytest.raises(ValueError, match="add that to lora_target_modules"):
        scored(llm, llama.requests[1])
    with pytest.raises(ValueError, match="did you mean 'q_proj'"):
        engine(llama.folder, enable_lora=True, lora_target_modules=["qproj"])


@pytest.mark.parametrize("arguments", [("a", 0, "p"), ("a", "p", 1), ("a", 1)])
def test_a_request_checks_its_arguments(arguments):
    with pytest.raises(ValueError, match=r"lora_int_id|lora_path"):
        LoRARequest(*arguments)
