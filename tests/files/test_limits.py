"""A huge or deeply nested file is refused under a memory cap, with the limit that it broke."""

import json
import os
import pickle

import pytest

from core import LLM
from core.cli import main
from core.cli.config_file import words_from
from core.config import EngineConfig
from core.loader import chat_template
from core.loader.model_info import load_model_info
from core.weights import torch_bin, unpickler
from core.weights.checkpoint import Checkpoint
from tests.files.fuzzing import memory_cap
from tests.weights.gguf_files import smallest_llama


def refused(message, function, *arguments, **options):
    with memory_cap(), pytest.raises(ValueError, match=message):
        function(*arguments, **options)


def opened(path):
    return load_model_info(EngineConfig(model=path))


def nested(levels):
    return b'{"a":' * levels + b"1" + b"}" * levels


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "merges.txt",
        "chat_template.jinja",
    ],
)
def test_a_huge_file_in_a_models_folder(name, tiny_folder, edited):
    folder = edited(tiny_folder)
    for each in "tokenizer.json", name:
        (folder / each).touch()
    if name == "generation_config.json":
        (folder / "tokenizer.json").unlink()
    os.truncate(folder / name, 1 << 30)
    refused(rf"{name} is larger than the limit of \d+ MiB", opened, folder)


def test_a_huge_template_or_file_of_flags(tmp_path):
    (path := tmp_path / "huge").touch()
    os.truncate(path, 1 << 30)
    refused("limit of 1 MiB", chat_template.read_template, path)
    refused("limit of 1 MiB", words_from, path, [])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(101), "limit of 100 levels"),
        (lambda: nested(100_000), "limit of 100 levels"),
        (lambda: b'{"a":[' + b"[]," * 10_000_000 + b"0]}", "limit of 4,000,000"),
    ],
)
def test_json_that_would_take_far_more_than_its_size(make, message, tmp_path):
    (tmp_path / "config.json").write_bytes(data := make())
    refused(message, opened, tmp_path)
    (path := tmp_path / "m.safetensors").write_bytes(len(data).to_bytes(8, "little") + data)
    refused(message, Checkpoint.open, [path])


def test_a_config_at_the_limit_of_nesting_loads(tiny_folder, edited):
    assert opened(edited(tiny_folder, config=json.loads(nested(100)))).vocab_size == 333


@pytest.mark.parametrize("huge", [10**10, 1e10, "10000000000"])
@pytest.mark.parametrize("key", ["num_hidden_layers", "head_dim", "num_labels"])
def test_a_huge_number_in_a_config(key, huge, tiny_folder, edited):
    folder = edited(tiny_folder, config={"model_type": "qwen2", key: huge})
    refused(f"{key} of .* beyond the limit", opened, folder)
    refused(f"{key} of .* beyond the limit", LLM, tiny_folder, hf_overrides={key: huge})


def test_a_tensor_with_very_many_axes(tmp_path):
    data = json.dumps({"a": {"dtype": "I8", "shape": [9] * 50_000, "data_offsets": [0, 0]}})
    (path := tmp_path / "m.safetensors").write_bytes(
        len(data).to_bytes(8, "little") + data.encode()
    )
    refused("at most 16", Checkpoint.open, [path])


def test_a_vocabulary_of_the_wrong_type_is_refused_at_its_first_item(tmp_path):
    path = smallest_llama(tmp_path / "m.gguf", {"tokenizer.ggml.tokens": [1, 2, 3]})
    refused(r"tokens\.0=1: [^;]*$", opened, path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"Nr\xff\xff\xff\x7f.", "not written by torch"),  # None, stored far into the memo.
        (b"})" + b"\x85" * 150_000 + b"Ns.", "not written by torch"),  # A deep tuple as a key.
        (b"})" + b"q\0h\0\x86" * 99 + b"Ns.", "not written by torch"),  # One with 2**99 leaves.
        (b"\x8e" + bytes([0, 0, 0, 0, 9, 0, 0, 0]), "expected .* bytes"),
    ],
    ids=["memo", "deep", "wide", "long"],
)
def test_pickles_that_pythons_own_reader_does_not_survive(data, message, tmp_path):
    (path := tmp_path / "m.bin").write_bytes(data)
    refused(message, torch_bin.read_contents, path)


def test_a_pickle_that_goes_on_and_on(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_STEPS", 1000)
    (path := tmp_path / "m.bin").write_bytes(pickle.dumps([0] * 1000))
    refused("limit of 1,000 instructions", torch_bin.read_contents, path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 500_000, "limit of 20 levels"),
        ("a: [" + "1," * 400_000, "limit of 10,000"),
        ("port: 1\nhf-overrides: {a: 2020-13-45}", "Line 2 of .*c.yaml"),
        ("[a]: 1", "Line 1 of .*c.yaml"),
    ],
    ids=["deep", "wide", "date", "key"],
)
def test_a_file_of_flags(text, message, tmp_path):
    (path := tmp_path / "c.yaml").write_text(text)
    refused(message, words_from, path, ["--port", "--hf-overrides"])


def test_each_flag_in_a_file_keeps_its_own_value(tmp_path):
    (path := tmp_path / "c.yaml").write_text("revision: 2020-13-45\nseed: 1\nseed: 2\nx: no")
    known = ["--revision", "--seed", "--x"]
    assert words_from(path, known) == ["--revision=2020-13-45", "--seed=1", "--seed=2", "--x=no"]


def test_deep_json_in_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "M", "--hf-overrides", nested(5000).decode()])
    assert "limit of 100 levels" in capsys.readouterr().err


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_template_with_other_line_endings_or_nothing_else(ending, tmp_path):
    (path := tmp_path / "t.jinja").write_bytes(f"a{ending}{ending}b".encode())
    assert chat_template.read_template(path) == "a\n\nb"
    path.write_bytes(ending.encode())
    refused("t.jinja is empty", chat_template.read_template, path)
