"""Tokenizers as they are published, against the libraries that made them."""

import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers

from core.config import EngineConfig
from core.loader.gguf import vocabulary
from core.loader.model_info import load_model_info
from core.loader.tokenizer import Tokenizer
from tests.weights.gguf_files import smallest_llama

TEXT = "two words\nand  é \ufb01ne story"


def opened(path):
    return load_model_info(EngineConfig(model=path))


def encoded(path, text=TEXT):
    return opened(path).tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("kind", "rule"), [("bpe", "identity"), ("bpe", "nmt_nfkc"), ("unigram", "identity")]
)
def test_a_folder_with_only_a_sentencepiece_model(tiny_folder, edited, kind, rule):
    folder, model = edited(tiny_folder), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["two words and two more words", "a wordy and handy story"] * 9),
        model_writer=model,
        model_type=kind,
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name=rule,
        remove_extra_whitespaces=rule != "identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXT)
    assert encoded(folder) == encoded(folder) == expected


def test_a_byte_level_tokenizer_under_llamas_name_with_its_template_apart(smol_folder, edited):
    mislabelled = {"tokenizer_class": "LlamaTokenizerFast", "chat_template": None}
    mislabelled["add_prefix_space"] = None  # With it, transformers 4 asks for a tokenizer.model.
    folder = edited(smol_folder, tokenizer_config=mislabelled)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 1 }}"}))
    assert (
        encoded(folder)
        == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    )
    assert opened(folder).tokenizer.chat_template == "{{ 1 }}"


def test_mistrals_own_backend_gives_way_to_the_files_of_transformers(smol_folder, monkeypatch):
    """transformers prefers it if mistral-common is installed, as it is beside vLLM."""
    backend = type("MistralCommonBackend", (), {})
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: backend())
    original = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(smol_folder)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == original.encode(TEXT).ids
    assert tokenizer.chat_template


def test_a_model_with_only_tekken_is_refused(tiny_folder, edited):
    ((folder := edited(tiny_folder)) / "tekken.json").write_text("{}")
    with pytest.raises(ValueError, match=r"only Mistral's tekken\.json"):
        opened(folder)


@pytest.mark.parametrize("pre", ["falcon3", "pixtral", "kormo"])
def test_a_gguf_file_ends_where_llama_cpp_does(tmp_path, pre):
    tokens = ["a", "b", "ab", "<|im_end|>", "<|file_sep|>", "<eos>", "</s>", "pad"]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": [1] * 8, "merges": ["a b"]}
    keys = {
        f"tokenizer.ggml.{key}": value for key, value in (keys | {"fim_pad_token_id": 7}).items()
    }
    path = smallest_llama(tmp_path / "m.gguf", keys)
    assert opened(path).eos_token_ids == {3, 4, 5, 7}
    assert encoded(path, "ab<|im_end|>") == [2, 3]


def test_a_gguf_tokenizer_is_cached_by_its_metadata(tmp_path, monkeypatch):
    def made(name, merges):
        keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "ba"], "merges": merges}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return smallest_llama(tmp_path / name, keys)

    assert encoded(made("first.gguf", ["a b", "b a"]), "aba") == [2, 0]
    assert encoded(made("other.gguf", ["b a", "a b"]), "aba") == [0, 3]
    with monkeypatch.context() as patch:
        patch.delattr(vocabulary, "tokenizer_files")
        tokenizer = opened(made("copy.gguf", ["a b", "b a"])).tokenizer
        assert tokenizer.encode("aba", add_special_tokens=False) == [2, 0]
    (tmp_path / "copy.gguf").unlink()
    assert tokenizer.hf_tokenizer.encode("aba") == [2, 0]
