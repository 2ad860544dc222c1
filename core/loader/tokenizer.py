"""The tokenizer of transformers, behind the few calls that the engine makes."""

from __future__ import annotations

import codecs
import contextlib
import io
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from core.utils.json_files import MAX_BYTES, read_limited, read_object
from core.utils.locks import TRANSFORMERS

log = logging.getLogger(__name__)

TEXT_FILES = [
    "tokenizer_config.json", "special_tokens_map.json", "tokenizer.json", "vocab.json",
    "added_tokens.json", "merges.txt", "config.json",
]  # fmt: skip
VOCABULARY_FILES = [
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
]
MAX_TEMPLATE_BYTES = 1 << 20
SPACED_TEXT = "two words\nand more"
PROBE_TEXT = "a two words  and \ufb01ve more\nwordy, caf\xe9 1234"
SEAM = "core7c1f0e9aSeam"
"""Marks a place in a prompt that no token may span, so that a special token's name stays text."""
SCRATCH_PLACES = (None, "/dev/shm")
"""The usual temporary folder, and then memory, for when the disk is full or read-only."""

# Byte-level vocabularies write a byte as itself if it is visible, and the rest from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES)


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The text has a lone surrogate at index {error.start}; pass valid Unicode"
        ) from None


def decode_text_file(data: bytes) -> str:
    """UTF-8, with or without a byte-order mark, and with any line ending."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def read_template_file(path: Path) -> str:
    try:
        return decode_text_file(read_limited(path, MAX_TEMPLATE_BYTES))
    except UnicodeDecodeError as error:
        raise ValueError(f"Save the chat template {path} as UTF-8: {error}") from None


def check_sizes(folder: Path) -> None:
    """transformers would read these whole, however large."""
    limits = dict.fromkeys(TEXT_FILES, MAX_BYTES) | {"chat_template.jinja": MAX_TEMPLATE_BYTES}
    for name, limit in limits.items():
        if (path := folder / name).is_file() and path.stat().st_size > limit:
            raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")


@contextlib.contextmanager
def scratch_folder(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A temporary folder that holds `files`."""
    for place in SCRATCH_PLACES:
        with contextlib.ExitStack() as stack:
            try:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
                for name, content in files.items():
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(content)
            except OSError as error:
                log.info("No room for a tokenizer's files in %s: %s", place or "TMPDIR", error)
                cause = error
                continue
            yield folder
            return
    raise OSError(f"A tokenizer needs temporary files ({cause}); set TMPDIR to a folder with room")


def _name_unreadable_file(folder: Path) -> None:
    """Raise if a file is broken or wrongly encoded, since transformers does not say which."""
    for path in filter(Path.is_file, map(folder.joinpath, TEXT_FILES)):
        if path.suffix == ".json":
            read_object(path)
        data = read_limited(path)
        if data.decode("utf-8-sig", "replace").encode() != data:
            raise ValueError(
                f"transformers cannot read {path}; save it as UTF-8 without a byte-order mark"
            )


def _unless_mislabelled(hf_tokenizer: Any, folder: Path) -> Any:
    """Reload a tokenizer for which transformers has chosen a class that does not fit it."""
    from transformers import PreTrainedTokenizerFast

    if type(hf_tokenizer).__name__ == "MistralCommonBackend":  # It has no template or added tokens.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    if not (folder / "tokenizer.json").is_file():
        is_llama = type(hf_tokenizer).__name__.startswith("LlamaTokenizer")
        has_model = (folder / "tokenizer.model").is_file()
        return _like_sentencepiece(hf_tokenizer, folder) if is_llama and has_model else hf_tokenizer

    def keeps_text(tokenizer: Any) -> bool:
        ids = tokenizer.encode(SPACED_TEXT, add_special_tokens=False)
        return bool(tokenizer.decode(ids).strip() == SPACED_TEXT)

    if keeps_text(hf_tokenizer):
        return hf_tokenizer
    as_saved = PreTrainedTokenizerFast.from_pretrained(folder)
    return as_saved if keeps_text(as_saved) else hf_tokenizer


def _like_sentencepiece(hf_tokenizer: Any, folder: Path) -> Any:
    """Reload a SentencePiece model that borrows Llama's class, if Llama's settings do not fit."""
    import sentencepiece
    import transformers

    original = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    expected = original.encode(PROBE_TEXT)
    # The first word may differ, since a config can choose whether it gets a space.
    rest = expected[len(original.encode("a")) :]
    agrees = hf_tokenizer.encode(PROBE_TEXT, add_special_tokens=False)[-len(rest) :] == rest
    if agrees or any(token in PROBE_TEXT for token in hf_tokenizer.get_added_vocab()):
        return hf_tokenizer
    if transformers.__version__.startswith("4."):
        generic = transformers.AutoTokenizer.from_pretrained(folder, use_fast=False)
    else:
        generic = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if generic.encode(PROBE_TEXT, add_special_tokens=False) != expected:
        raise ValueError("it would split text otherwise than SentencePiece does")
    return generic


def _template_files(folder: Path) -> dict[str, str]:
    """The chat templates in *.jinja files, which not every version of transformers looks for."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    paths["default"] = folder / "chat_template.jinja"
    return {name: read_template_file(path) for name, path in paths.items() if path.is_file()}


def _chat_templates(folder: Path, hf_tokenizer: Any, from_files: dict[str, str]) -> Any:
    """The only template, or several by name, as transformers holds them."""
    loaded = hf_tokenizer.chat_template
    templates = (loaded if isinstance(loaded, dict) else {"default": loaded}) | from_files
    if not templates.get("default") and (folder / "chat_template.json").is_file():
        templates["default"] = read_object(folder / "chat_template.json").get("chat_template")
    templates = {name: text for name, text in templates.items() if text}
    return templates.get("default") if templates.keys() <= {"default"} else templates


class Tokenizer:
    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        added = hf_tokenizer.added_tokens_decoder
        self.added_tokens: dict[int, str] = {token: added[token].content for token in added}
        self.special_ids = frozenset(hf_tokenizer.all_special_ids).union(
            token for token in added if added[token].special
        )
        self.eos_token: int | None = hf_tokenizer.eos_token_id
        self._set_backend(getattr(hf_tokenizer, "backend_tokenizer", None))

    def _set_backend(self, backend: Any) -> None:
        self._backend = backend
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self._anchor)
        self._token_texts: dict[int, str] = {}

    @property
    def hf_tokenizer(self) -> Any:
        """The transformers tokenizer. The first access may take seconds; see `CachedTokenizer`."""
        return self._hf_tokenizer

    @property
    def chat_template(self) -> Any:
        return self.hf_tokenizer.chat_template

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The tokens that a chat template knows by name, such as `eos_token`."""
        return dict(self.hf_tokenizer.special_tokens_map)

    @property
    def response_template(self) -> Any:
        """How tokenizer_config.json describes a reply. An older transformers only passes it on."""
        given = getattr(self.hf_tokenizer, "init_kwargs", {}).get("response_template")
        return getattr(self.hf_tokenizer, "response_template", None) or given

    def apply_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        return str(self.hf_tokenizer.apply_chat_template(messages, tokenize=False, **options))

    @classmethod
    @TRANSFORMERS.held()
    def load(
        cls, folder: Path, *, slow: bool = False, trust_remote_code: bool = False
    ) -> Tokenizer:
        check_sizes(folder)
        if [name for name in VOCABULARY_FILES if any(folder.glob(name))] == ["tekken.json"]:
            raise ValueError(  # transformers would convert it, but lose its BOS and EOS tokens.
                f"{folder} has only Mistral's tekken.json; pass a tokenizer in the format of "
                "transformers as tokenizer="
            )
        templates = _template_files(folder)
        from transformers import AutoTokenizer

        try:
            hf_tokenizer = AutoTokenizer.from_pretrained(
                folder, use_fast=not slow, trust_remote_code=trust_remote_code
            )
            hf_tokenizer = _unless_mislabelled(hf_tokenizer, folder)
            hf_tokenizer.chat_template = _chat_templates(folder, hf_tokenizer, templates)
            return cls(hf_tokenizer)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The tokenizers library may even panic.
            _name_unreadable_file(folder)
            raise ValueError(
                f"transformers cannot load the tokenizer in {folder} ({error}); upgrade "
                "transformers and tokenizers, download it again, or pass another as tokenizer="
            ) from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        return self._encode(text, add_special_tokens)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens. The texts must have passed `check_unicode`."""
        unwanted = dict.fromkeys(["return_attention_mask", "return_token_type_ids"], False)
        encoded = texts and self.hf_tokenizer(
            texts, add_special_tokens=False, verbose=False, **unwanted
        )
        return list(encoded["input_ids"]) if encoded else []

    def encode_pair(self, first: str, second: str, special: bool) -> tuple[list[int], list[int]]:
        """The tokens of two texts as one input, and the type of each."""
        encoded = self.hf_tokenizer(
            first, second, add_special_tokens=special, return_token_type_ids=True
        )
        return encoded["input_ids"], encoded["token_type_ids"]

    def token_id(self, name: str) -> int | None:
        found = (
            self._backend.token_to_id(name)
            if self._backend
            else self.hf_tokenizer.get_vocab().get(name)
        )
        return None if found is None else int(found)

    def specials_around(self) -> tuple[list[int], list[int]]:
        """The tokens, such as BOS and EOS, that `add_special_tokens` puts before and after text."""
        whole, size = self.encode("a", add_special_tokens=True), len(self._anchor)
        at = next((i for i in range(len(whole)) if whole[i : i + size] == self._anchor), None)
        return ([], []) if at is None else (whole[:at], whole[at + size :])

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoded = self.hf_tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def decode(self, tokens: list[int]) -> str:
        """The exact text: special tokens are kept, and no space is tidied away."""
        if self._backend is not None:  # Several times quicker than going through transformers.
            return str(self._backend.decode(tokens, False))
        known = [token for token in tokens if token < len(self.hf_tokenizer)]
        return str(self.hf_tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def token_text(self, token: int) -> str:
        """A token as it reads in mid-text; decoded alone, it may lose its leading space."""
        if token not in self._token_texts:
            self._token_texts[token] = self._in_mid_text(token)
        return self._token_texts[token]

    def piece(self, token: int, before: Sequence[int]) -> str:
        """The text that `token` adds to `before`. A split character goes to its last token."""
        text = self.token_text(token)
        if "\ufffd" not in text and not (before and "\ufffd" in self.token_text(before[-1])):
            return text
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(map(self.token_bytes, before[-3:])))
        return decoder.decode(self.token_bytes(token))

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 of `token_text`, exact even for a token that holds part of a character."""
        text = self._in_mid_text(token)
        if "\ufffd" in text:
            if self._backend is not None:
                name = self._backend.id_to_token(token)
            else:
                name = self.hf_tokenizer.convert_ids_to_tokens(token)
            if isinstance(name, bytes):  # As tokenizers built on tiktoken give it.
                return name
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(letter in BYTE_OF for letter in name):
                return bytes(BYTE_OF[letter] for letter in name)
        return text.encode()

    def _in_mid_text(self, token: int) -> str:
        return self.decode([*self._anchor, token]).removeprefix(self._anchor_text)
