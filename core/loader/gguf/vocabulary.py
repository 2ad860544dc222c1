"""The tokenizer files that a GGUF file's vocabulary stands for."""

from __future__ import annotations

import hashlib
import itertools
import json
from typing import Any, NamedTuple

from gguf import TokenType

from core.loader.gguf.metadata import Vocabulary
from core.utils import disk_cache
from core.weights.gguf import Contents

Json = dict[str, Any]
SPACE = "\u2581"
REMEDY = "pass the original model's name as tokenizer="

ENDS_OF_TURNS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|eot|>", "<eos>", "<turn|>",
    "<end_of_utterance>", "<｜end▁of▁sentence｜>",  # noqa: RUF001
    # Those that end an infill: padding, the next repository and the next file.
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>",
}  # fmt: skip
"""A file names one end token where a model may have several. llama.cpp knows these by name, and
takes them for special tokens whatever type the converter gave them."""

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _ENDINGS, _LEAD + r"\p{L}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"


def _pattern(words: tuple[str, ...], digits: int, after_signs: str = r"\r\n") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class Splitting(NamedTuple):
    """What a byte-level tokenizer does before it merges, which a file gives only a name for."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken without merging."""
    composes: bool = False
    adds_bos: bool = False
    """Unless the file says."""


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4": Splitting((_GPT2,)),
        "smollm starcoder refact minerva-7b": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting(
            (_pattern(_WORDS, 3),), True, adds_bos=True
        ),
        "smaug-bpe": Splitting((_pattern(_WORDS, 3),), True),
        "dbrx": Splitting((_pattern(_WORDS, 3),)),
        "qwen2 deepseek-r1-qwen": Splitting((_pattern(_WORDS, 1),), composes=True),
        "kormo megrez": Splitting((_pattern(_WORDS, 1),)),
        "tekken pixtral": Splitting((_pattern(_CASED_WORDS, 1, r"\r\n/"),), True, adds_bos=True),
        "gpt-4o llama4 kanana2": Splitting(
            (_pattern(tuple(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), 3, r"\r\n/"),)
        ),
    }.items()
    for name in names.split()
}


def end_tokens(words: Vocabulary) -> list[int]:
    named = [words.eos_token_id, words.eot_token_id, words.eom_token_id]
    named += [words.fim_pad_token_id, words.fim_rep_token_id, words.fim_sep_token_id]
    known = [
        index
        for index, (token, kind) in enumerate(itertools.zip_longest(words.tokens, words.token_type))
        # In some vocabularies the second is the tag of HTML.
        if token in ENDS_OF_TURNS or (token == "</s>" and kind == TokenType.CONTROL)
    ]
    return [token for token in named if token is not None] + known


def tokenizer_files(file: Contents, words: Vocabulary) -> dict[str, bytes]:
    """tokenizer.json and its config, or nothing if the file has no vocabulary."""
    if words.model in ("none", "no_vocab") or not words.tokens:
        return {}
    if words.model not in ("gpt2", "llama"):
        raise ValueError(f"{file.path} has a tokenizer of the kind {words.model!r:.40}; {REMEDY}")
    if any(len(each) not in (0, len(words.tokens)) for each in (words.token_type, words.scores)):
        raise ValueError(f"The vocabulary of {file.path} is damaged; download it again")

    tokens = list(words.tokens)
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":  # Up to the embedding's size.
        tokens.pop()
    ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    roles = {
        "bos_token": words.bos_token_id,
        "eos_token": words.eos_token_id,
        "unk_token": words.unknown_token_id,
        "pad_token": words.padding_token_id,
    }
    named = {role: tokens[n] for role, n in roles.items() if n is not None and 0 <= n < len(tokens)}

    if words.model == "llama":
        parts, adds_bos = _sentencepiece(words, ids, named.get("unk_token")), True
    else:
        splitting = _splitting(file, words)
        parts, adds_bos = _byte_level(words, splitting), splitting.adds_bos
    adds_bos = adds_bos if words.add_bos_token is None else words.add_bos_token
    before = named.get("bos_token") if adds_bos else None
    after = named.get("eos_token") if words.add_eos_token else None

    parts["model"] |= {"type": "BPE", "vocab": ids}
    trims = file.architecture == "phi3" and words.model == "llama"
    parts["added_tokens"] = _added_tokens(words, ids, set(named.values()), trims)
    parts["post_processor"] = _surround(before, after, ids)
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


def _splitting(file: Contents, words: Vocabulary) -> Splitting:
    name = words.pre
    if name == "default":  # From before llama.cpp recorded it.
        if file.architecture.startswith("qwen") or file.architecture == "gpt2":
            name = "gpt-2" if file.architecture == "gpt2" else "qwen2"
        elif "<|begin_of_text|>" in words.tokens:
            name = "llama3"
        else:
            raise ValueError(f"{file.path} does not say how its tokenizer splits text; {REMEDY}")
    if name not in SPLITTINGS:
        raise ValueError(f"{file.path} has the pre-tokenizer {name!r:.40}, unknown here; {REMEDY}")
    return SPLITTINGS[name]


def _byte_level(words: Vocabulary, splitting: Splitting) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*splits, spell | {"use_regex": False}],
        },
        "model": {"merges": words.merges, "ignore_merges": splitting.whole_words},
        "decoder": spell,
    }


def _sentencepiece(words: Vocabulary, ids: dict[str, int], unknown: str | None) -> Json:
    encode: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decode: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if words.add_space_prefix:
        encode.insert(0, {"type": "Prepend", "prepend": SPACE})
        decode.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": encode},
        "model": model | {"merges": _merges(words, ids)},
        "decoder": {"type": "Sequence", "decoders": decode},
    }


def _merges(words: Vocabulary, ids: dict[str, int]) -> list[str]:
    """SentencePiece joins the neighbours that make the piece with the best score."""
    key = hashlib.sha256(json.dumps([words.tokens, words.scores, words.token_type]).encode())
    if isinstance(kept := disk_cache.get("merges", key.hexdigest()).get("merges"), list):
        return kept
    kinds, scores = words.token_type, words.scores
    pieces = sorted(
        (-scores[index] if scores else 0, index, token)
        for token, index in ids.items()
        if " " not in token and (not kinds or kinds[index] == TokenType.NORMAL or SPACE in token)
    )
    longest = 256  # Far beyond any real piece. It bounds the time that a damaged one can take.
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for _, _, token in pieces
        for cut in range(min(len(token), longest) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    disk_cache.put("merges", key.hexdigest(), {"merges": merges})
    return merges


def _added_tokens(
    words: Vocabulary, ids: dict[str, int], named: set[str], trims: bool
) -> list[Json]:
    """With `trims`, as in Phi-3, the marks of a chat swallow the white space after them."""
    marked = {
        token: kind
        for token, kind in zip(words.tokens, words.token_type, strict=False)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    marked |= dict.fromkeys(named | ENDS_OF_TURNS, TokenType.CONTROL)
    return [
        {
            "id": ids[token],
            "content": token,
            "special": marked[token] != TokenType.USER_DEFINED,
            "rstrip": trims and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
            "normalized": False,
        }
        for token in sorted(filter(None, marked.keys() & ids.keys()), key=ids.__getitem__)
    ]


def _surround(before: str | None, after: str | None, ids: dict[str, int]) -> Json:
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
