"""An adapter as the model, merged as it loads."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from core.config import EngineConfig
from core.loader.model_info import load_model_info, load_tokenizer
from core.testing import tiny_model
from core.weights.merged import Merged
from core.weights.weight import Weight, cut
from tests.lora.adapters import (
    assert_matches,
    change_tensors,
    engine,
    request,
    scored,
    write_adapter,
)


def test_the_head_is_adapted_and_the_embedding_tied_to_it_is_not(llama):
    assert_matches(scored(engine(llama.requests[0].path)), llama.models[:1] * 4)


def test_transposed_layers(tmp_path):
    merged = write_adapter(tiny_model("gpt2", tmp_path), tmp_path / "adapter", base=tmp_path)
    assert_matches(scored(engine(tmp_path / "adapter")), [merged] * 4)


def test_an_adapter_beside_a_model_that_is_not_its_base_is_ambiguous(llama, tmp_path):
    shutil.copytree(llama.requests[0].path, tmp_path, dirs_exist_ok=True)
    tiny_model("llama", tmp_path)
    with pytest.raises(ValueError, match="also holds a whole model"):
        load_model_info(EngineConfig(model=tmp_path))


def test_experts_that_were_adapted_one_by_one(tmp_path):
    """transformers 4 has a module for each, under the checkpoint's names."""
    model = tiny_model("mixtral", tmp_path / "base")
    write_adapter(model, tmp_path / "adapter", only="none", base=tmp_path / "base")
    tensors = load_file(tmp_path / "base" / "model.safetensors")
    rng, factors = torch.Generator().manual_seed(0), {}
    for name in [name for name in tensors if ".experts." in name]:
        b, a = (torch.randn(n, 4, generator=rng) / 10 for n in tensors[name].shape)
        tensors[name] = tensors[name] + 1.5 * b @ a.T
        key = f"base_model.model.{name.removesuffix('weight')}lora_"
        factors |= {f"{key}A.weight": a.T.contiguous(), f"{key}B.weight": b}
    change_tensors(tmp_path / "adapter", lambda empty: empty.update(factors))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    shutil.copy(tmp_path / "base" / "config.json", tmp_path)
    merged = type(model).from_pretrained(tmp_path, config=model.config)
    assert_matches(scored(engine(tmp_path / "adapter")), [merged] * 4)
    with pytest.raises(ValueError, match=r"experts.*has no slots; pass the adapter itself"):
        scored(engine(tmp_path / "base", enable_lora=True), request(tmp_path / "adapter"))


def test_a_bfloat16_base_stays_so_unless_float32_is_wanted(tmp_path):
    model = tiny_model("llama", tmp_path).bfloat16()
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path).float()
    merged = write_adapter(model, tmp_path / "adapter", base=tmp_path)
    assert_matches(scored(engine(tmp_path / "adapter")), [merged] * 4)
    graph = load_model_info(EngineConfig(model=tmp_path / "adapter")).graph
    assert graph.stored_dtype == "bfloat16"
    head = next(weight for weight in graph.weights if weight.name == "lm_head.weight")
    assert (
        np.mean(head.read_float32() != merged.lm_head.weight.data.bfloat16().float().numpy()) < 1e-3
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_any_part_of_a_merged_matrix_has_the_values_of_the_whole(axis, monkeypatch):
    monkeypatch.setattr("core.weights.weight.STRIP_ELEMENTS", 1)
    rng = torch.Generator().manual_seed(0)
    shapes = (150, 9), (150, 2), (2, 9), (2, 9), ((150, 9)[axis],)
    tensors = base, left, right, rows, lengths = [torch.randn(s, generator=rng) for s in shapes]
    w = [Weight.from_array(str(i), each.numpy()) for i, each in enumerate(tensors)]
    source = Merged(w[0], "float32", ((70, 3), w[3]), (w[1], w[2]), (axis, w[4]))
    total = base.index_copy(0, torch.tensor([70, 3]), rows) + left @ right
    expected = torch.nn.functional.normalize(total, dim=1 - axis) * lengths.unsqueeze(1 - axis)
    part = cut(Weight("merged", "float32", source.stored()).rows(60, 140), 1, range(2, 7))
    np.testing.assert_allclose(part.read_float32(), expected[60:140, 2:7], atol=1e-6)


def test_its_own_tokenizer_and_generation_config_come_first(llama, smol_folder, tmp_path):
    shutil.copytree(llama.requests[2].path, tmp_path, dirs_exist_ok=True)
    for path in smol_folder.glob("*token*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 77}))
    model = load_model_info(EngineConfig(model=tmp_path))
    assert model.tokenizer.token_id("<|im_start|>") == 1 and 77 in model.eos_token_ids
    assert load_tokenizer(EngineConfig(model=tmp_path)).token_id("<|im_start|>") == 1


def test_its_base_must_be_a_whole_model_that_exists(llama, tmp_path):
    for base, message in [
        (None, "names no base model"),
        (tmp_path / "gone", "base_model_name_or_path.*does not exist"),
        (tmp_path, "holds an adapter, where a whole model is needed"),
    ]:
        write_adapter(llama.model, tmp_path, base=base)
        with pytest.raises(ValueError, match=message):
            engine(tmp_path)
