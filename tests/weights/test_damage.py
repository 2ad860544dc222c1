"""A checkpoint that is damaged, or is not the config's, is refused with the cause."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import LLM, BackendError
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight
from tests.weights.gguf_files import smallest_llama


@pytest.fixture
def folder(tiny_folder, edited):
    return edited(tiny_folder)


def take_state(folder):
    path = folder / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return state


@pytest.mark.parametrize("form", ["safetensors", "zip", "flat"])
def test_a_file_cut_anywhere(form, folder):
    path = folder / "model.safetensors"
    if form != "safetensors":
        path = folder / "pytorch_model.bin"
        torch.save(take_state(folder), path, _use_new_zipfile_serialization=form == "zip")
    size = path.stat().st_size
    for length in size - 1, size // 2, 3000, 100, 8, 1, 0:
        os.truncate(path, length)
        with pytest.raises(ValueError, match=f"{path.name} is truncated.*download it again"):
            LLM(folder, device="cpu")


@pytest.mark.parametrize("form", ["safetensors", "zip", "flat", "gguf"])
def test_a_download_that_was_resumed_too_early(form, folder):
    path = folder / "model.safetensors"
    if form == "gguf":
        folder = path = smallest_llama(folder / "m.gguf")
    elif form != "safetensors":
        path = folder / "pytorch_model.bin"
        torch.save(take_state(folder), path, _use_new_zipfile_serialization=form == "zip")
    data = path.read_bytes()
    for middle in len(data) // 2, len(data) - 5000:
        path.write_bytes(data[:middle] + data[middle - 4096 :])
        with pytest.raises(ValueError, match=f"{path.name} is .*download it again"):
            LLM(folder, device="cpu")


def test_a_changed_byte_in_a_format_with_checksums(folder):
    torch.save(take_state(folder), path := folder / "pytorch_model.bin")
    LLM(folder, device="cpu")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="fails its checksum"):
        LLM(folder, device="cpu")


def test_a_checkpoint_that_is_saved_over_while_it_loads(folder, monkeypatch):
    path, read = folder / "model.safetensors", Weight.read
    monkeypatch.setattr(Weight, "read", lambda weight: os.utime(path, (1, 1)) or read(weight))
    with pytest.raises(ValueError, match="changed while the model loaded"):
        LLM(folder, device="cpu")


def test_shards_that_disagree_on_a_tensor(folder):
    state = take_state(folder)
    save_file(state, folder / "a.safetensors")
    save_file({"model.norm.weight": state["model.norm.weight"] + 1}, folder / "b.safetensors")
    with pytest.raises(ValueError, match=r"different tensors named model\.norm"):
        Checkpoint.open(sorted(folder.glob("*.safetensors")))


def test_what_would_change_the_model_is_not_passed_over(folder):
    (adapter := folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="no adapter_model"):
        LLM(folder, device="cpu")
    adapter.unlink()
    harmless = {
        f"model.layers.0.{n}": torch.ones(1) for n in ("self_attn.kv_scale", "_extra_state")
    }
    save_file(take_state(folder) | harmless, folder / "model.safetensors")
    LLM(folder, device="cpu")
    extra = {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)}
    save_file(take_state(folder) | extra, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"q_norm\.weight, which this model would not use"):
        LLM(folder, device="cpu")


def test_a_float16_model_that_overflows_fails_and_says_so(folder):
    state = take_state(folder)
    state["model.layers.0.self_attn.v_proj.weight"] *= 6e4
    state["model.layers.0.input_layernorm.weight"] *= 2
    save_file({name: tensor.half() for name, tensor in state.items()}, folder / "model.safetensors")
    with pytest.raises(BackendError, match="overflows float16") as failure:
        LLM(folder, device="cpu").generate([[5, 6], [7]])
    assert [each.outputs[0].finish_reason for each in failure.value.outputs] == ["error"] * 2
    assert LLM(folder, device="cpu", dtype="float32").generate([5, 6])[0].outputs[0].token_ids
    with pytest.raises(BackendError, match="overflows its float16 KV cache"):
        LLM(folder, device="cpu", dtype="float32", kv_cache_dtype="float16").generate([5, 6])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_in_place_of_the_weights(name, folder):
    take_state(folder)
    (folder / name).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    )
    with pytest.raises(ValueError, match=f"{name} is truncated or is not"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_holds_code_is_not_run(zipped, folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    state = take_state(folder) | {"extra": Payload()}
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"more than weights \(\w+\.mkdir\)"):
        LLM(folder, device="cpu")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"no tensor model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place for, such as model\.layers\.1\."),
        ({"vocab_size": 334}, r"embed_tokens.weight has shape \[333, 96\].*\[334, 96\]"),
        ({"num_key_value_heads": 3}, "k_proj.weight has shape"),
        ({"mlp_bias": True}, "no tensor .*gate_proj.bias"),
    ],
    ids=str,
)
def test_weights_of_another_config(change, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, device="cpu", hf_overrides=change)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.mlp.up_proj.bias", torch.ones(136), "no place for"),
        ("model.norm.weight", torch.ones(96, dtype=torch.int8), "stored as int8"),
    ],
)
def test_a_tensor_that_cannot_be_used(name, tensor, message, folder):
    save_file(take_state(folder) | {name: tensor}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (["one.safetensors", "two.safetensors"], "lists two.safetensors, which is missing"),
        (["../one.safetensors"], "must name files beside it"),
        ([], "must name files beside it"),
        (None, "has no weights"),
    ],
)
def test_missing_files(shards, message, folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    (folder / "three.safetensors").touch()
    if shards is not None:
        index = {"weight_map": dict(enumerate(shards))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        LLM(folder, device="cpu")


def test_a_file_cut_after_it_was_opened(folder):
    path = folder / "model.safetensors"
    weight = (Checkpoint.open([path]) / "model" / "norm").weight(96)
    os.truncate(path, 100)
    with pytest.raises(ValueError, match=r"ends inside model\.norm\.weight"):
        weight.read()
