"""Rebuilding tokenizer.json and its config from a GGUF file's vocabulary."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import marshal
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from core.loader.gguf.metadata import Vocabulary, read_keys
from core.loader.tokenizer_cache import Origin
from core.weights import digests
from core.weights.gguf import Contents

Json = dict[str, Any]
SPACE = "\u2581"
REMEDY = "pass the original model's name as tokenizer="

KNOWN_EOS_TOKENS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|eot|>", "<eos>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>", "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
    # Tokens that end an infill: padding, the next repository and the next file.
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>",
}  # fmt: skip
"""A file names one EOS token where a model may have several. llama.cpp knows these by name, and
takes them for special tokens whatever type the converter gave them."""

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _ENDINGS, _LEAD + r"\p{L}+"
_MARKED = r"\p{L}\p{M}"
_MARKED_WORDS = _ENDINGS, f"{_LEAD}[{_MARKED}]+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


def _pattern(
    words: tuple[str, ...], digits: int, after_signs: str = r"\r\n", letters: str = r"\p{L}"
) -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class PreTokenizer(NamedTuple):
    """How a byte-level tokenizer splits text before BPE. A GGUF file records only a name for it."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is taken without merging."""
    nfc: bool = False
    adds_bos: bool = False
    """The default, for a file without `add_bos_token`."""


PRE_TOKENIZERS = {
    name: pre
    for names, pre in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
        "smollm starcoder refact minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
            (_pattern(_WORDS, 3),), True, adds_bos=True
        ),
        "smaug-bpe": PreTokenizer((_pattern(_WORDS, 3),), True),
        "dbrx": PreTokenizer((_pattern(_WORDS, 3),)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_pattern(_WORDS, 1),), nfc=True),
        "qwen35": PreTokenizer((_pattern(_MARKED_WORDS, 1, letters=_MARKED),), nfc=True),
        "kormo megrez": PreTokenizer((_pattern(_WORDS, 1),)),
        "tekken pixtral": PreTokenizer((_pattern(_CASED_WORDS, 1, r"\r\n/"),), True, adds_bos=True),
        "gpt-4o llama4 kanana2": PreTokenizer(
            (_pattern(tuple(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), 3, r"\r\n/"),)
        ),
    }.items()
    for name in names.split()
}


def eos_token_ids(vocab: Vocabulary) -> list[int]:
    named = [vocab.eos_token_id, vocab.eot_token_id, vocab.eom_token_id]
    named += [vocab.fim_pad_token_id, vocab.fim_rep_token_id, vocab.fim_sep_token_id]
    enders = KNOWN_EOS_TOKENS
    if "<|return|>" in vocab.tokens and "<|call|>" in vocab.tokens:
        enders = enders - {"<|end|>"}  # In harmony, it ends one message of a reply.
    found = map((enders | {"</s>"}).__contains__, vocab.tokens)
    known = [
        index
        for index in itertools.compress(itertools.count(), found)
        # In some vocabularies "</s>" is only the HTML tag.
        if vocab.tokens[index] in enders or TokenType.CONTROL in vocab.token_type[index : index + 1]
    ]
    return [token for token in named if token is not None] + known


def tokenizer_origin(file: Contents) -> Origin:
    """The tokenizer's metadata and this module's code, which together decide its files."""
    prefixes = "tokenizer.", "general.architecture"
    keys = {name: value for name, value in file.metadata.items() if name.startswith(prefixes)}
    data = marshal.dumps(keys, 2)  # In later versions, the bytes depend on reference counts.
    digest = hashlib.sha256(data).hexdigest(), digests.digest(Path(__file__))
    return Origin(digest, functools.partial(_files_from, file.path, data))


def _files_from(path: Path, data: bytes) -> dict[str, bytes]:
    file = Contents(path, marshal.loads(data), {})
    return tokenizer_files(file, read_keys(Vocabulary, file, "tokenizer.ggml"))


def tokenizer_files(file: Contents, vocab: Vocabulary) -> dict[str, bytes]:
    """tokenizer.json and its config, or nothing if the file has no vocabulary."""
    if vocab.model in ("none", "no_vocab") or not vocab.tokens:
        return {}
    if vocab.model not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"{file.path} has a tokenizer of the kind {vocab.model!r:.40}; {REMEDY}")
    if any(len(each) not in (0, len(vocab.tokens)) for each in (vocab.token_type, vocab.scores)):
        raise ValueError(f"The vocabulary of {file.path} is damaged; download it again")

    tokens = list(vocab.tokens)
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":  # Padding to the embedding's size.
        tokens.pop()
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    roles = {
        "bos_token": vocab.bos_token_id,
        "eos_token": vocab.eos_token_id,
        "unk_token": vocab.unknown_token_id,
        "pad_token": vocab.padding_token_id,
    }
    named = {role: tokens[n] for role, n in roles.items() if n is not None and 0 <= n < len(tokens)}

    if vocab.model == "gpt2":
        pre = _pre_tokenizer(file, vocab)
        parts, adds_bos = _byte_level(vocab, pre), pre.adds_bos
    else:
        parts, adds_bos = _sentencepiece(vocab, ids, named.get("unk_token")), True
    # Gemma 4 needs its BOS token, though its first files say otherwise.
    if vocab.add_bos_token is not None and vocab.model != "gemma4":
        adds_bos = vocab.add_bos_token
    before = named.get("bos_token") if adds_bos else None
    after = named.get("eos_token") if vocab.add_eos_token else None

    parts["model"] |= {"type": "BPE", "vocab": ids}
    rstrip = file.architecture == "phi3" and vocab.model == "llama"
    parts["added_tokens"] = _added_tokens(vocab, ids, set(named.values()), rstrip)
    parts["post_processor"] = _post_processor(before, after, ids)
    config = named | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": _chat_templates(file),
    }
    return {
        "tokenizer.json": json.dumps({"version": "1.0"} | parts).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def _pre_tokenizer(file: Contents, vocab: Vocabulary) -> PreTokenizer:
    name = vocab.pre
    if name == "default":  # The file predates llama.cpp's recording of pre-tokenizers.
        if file.architecture.startswith("qwen") or file.architecture == "gpt2":
            name = "gpt-2" if file.architecture == "gpt2" else "qwen2"
        elif "<|begin_of_text|>" in vocab.tokens:
            name = "llama3"
        else:
            raise ValueError(f"{file.path} does not say how its tokenizer splits text; {REMEDY}")
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"{file.path} has the pre-tokenizer {name!r:.40}, unknown here; {REMEDY}")
    return PRE_TOKENIZERS[name]


def _byte_level(vocab: Vocabulary, pre: PreTokenizer) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "normalizer": {"type": "NFC"} if pre.nfc else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, byte_level | {"use_regex": False}],
        },
        "model": {"merges": vocab.merges, "ignore_merges": pre.ignore_merges},
        "decoder": byte_level,
    }


def _sentencepiece(vocab: Vocabulary, ids: dict[str, int], unknown: str | None) -> Json:
    """Gemma 4's differs in that it lists its merges, and never adds a space."""
    is_gemma4 = vocab.model == "gemma4"
    encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decode: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if vocab.add_space_prefix and not is_gemma4:
        encode.insert(0, {"type": "Prepend", "prepend": SPACE})
        decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": encode},
        "model": model | {"merges": vocab.merges if is_gemma4 else _merges(vocab, ids)},
        "decoder": {"type": "Sequence", "decoders": decode},
    }


def _merges(vocab: Vocabulary, ids: dict[str, int]) -> list[str]:
    """BPE merges that act as SentencePiece does: the pair whose piece scores best merges first."""
    kinds, scores = vocab.token_type, vocab.scores
    pieces = sorted(
        (-scores[index] if scores else 0, index, token)
        for token, index in ids.items()
        if " " not in token and (not kinds or kinds[index] == TokenType.NORMAL or SPACE in token)
    )
    longest = 256  # Far beyond any real piece. It bounds the time that a damaged one can take.
    return [
        f"{token[:cut]} {token[cut:]}"
        for _, _, token in pieces
        for cut in range(min(len(token), longest) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _added_tokens(
    vocab: Vocabulary, ids: dict[str, int], named: set[str], rstrip: bool
) -> list[Json]:
    """With `rstrip`, as in Phi-3, chat control tokens swallow the whitespace after them."""
    marked = {
        token: kind
        for token, kind in zip(vocab.tokens, vocab.token_type, strict=False)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    marked |= dict.fromkeys(named | KNOWN_EOS_TOKENS, TokenType.CONTROL)
    return [
        {
            "id": ids[token],
            "content": token,
            "special": marked[token] != TokenType.USER_DEFINED,
            "rstrip": rstrip and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
            "normalized": False,
        }
        for token in sorted(filter(None, marked.keys() & ids.keys()), key=ids.__getitem__)
    ]


def _post_processor(before: str | None, after: str | None, ids: dict[str, int]) -> Json:
    def text(name: str) -> list[Json]:
        start, end = (
            [{"SpecialToken": {"id": token, "type_id": 0}}] if token else []
            for token in (before, after)
        )
        return [*start, {"Sequence": {"id": name, "type_id": 0}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": text("A"),
        "pair": text("A") + text("B"),
        "special_tokens": {
            token: {"id": token, "ids": [ids[token]], "tokens": [token]}
            for token in (before, after)
            if token
        },
    }


def _chat_templates(file: Contents) -> str | list[Json] | None:
    key = "tokenizer.chat_template"
    found = {
        name.removeprefix(key).removeprefix(".") or "default": text
        for name, text in file.metadata.items()
        if (name == key or name.startswith(f"{key}.")) and isinstance(text, str)
    }
    if found.keys() <= {"default"}:
        return found.get("default")
    return [{"name": name, "template": text} for name, text in found.items()]
