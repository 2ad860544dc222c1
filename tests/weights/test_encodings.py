"""A file with a byte-order mark reads as a clean one, or is refused with its name and encoding."""

import json

import pytest
import tokenizers

from core.config import EngineConfig
from core.loader import hf_config
from core.loader.model_info import load_model_info
from core.loader.tokenizer import Tokenizer

ENCODINGS = ["utf-8-sig", "utf-16"]
TEMPLATE = "é:\n{{ messages[0].content }}"


def save_as(path, encoding):
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))


@pytest.fixture
def folder(tiny_folder, edited):
    """A model whose tokenizer is in vocab.json and merges.txt."""
    folder = edited(tiny_folder, generation_config={"temperature": 0.25})
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({letter: i for i, letter in enumerate(letters)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    (folder / "added_tokens.json").write_text('{"<new>": 258}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<new>"}')
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
    return folder


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_configs_that_core_reads(encoding, folder):
    clean = hf_config.read_config(folder), hf_config.read_generation_config(folder)
    for name in "config.json", "generation_config.json":
        save_as(folder / name, encoding)
    assert (hf_config.read_config(folder), hf_config.read_generation_config(folder)) == clean


def test_a_models_chat_template(folder):
    save_as(path := folder / "chat_template.jinja", "utf-8-sig")
    assert Tokenizer.load(folder).chat_template == TEMPLATE
    path.write_text(TEMPLATE, "utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja as UTF-8"):
        Tokenizer.load(folder)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "name",
    [
        "config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
        "vocab.json", "merges.txt",
    ],
)  # fmt: skip
def test_the_files_that_transformers_reads(name, encoding, folder):
    """Which of them it refuses depends on its version. None may silently change the tokenizer."""

    def loaded():
        tokenizer = load_model_info(EngineConfig(model=folder)).tokenizer
        return tokenizer.encode("ab<new>", add_special_tokens=True), tokenizer.eos_token

    assert loaded() == ([256, 258], 258)
    save_as(folder / name, encoding)
    try:
        assert loaded() == ([256, 258], 258)
    except ValueError as error:
        assert f"{folder / name}; save it as UTF-8 without a byte-order mark" in str(error)
