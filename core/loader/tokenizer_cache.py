"""A tokenizer out of the cache, which spares a start the seconds that transformers takes to import.

transformers stays the authority. What it built from a folder's files is kept only if that gives
the same results without it, and it is loaded after all for anything but plain text and plain chat.
"""

from __future__ import annotations

import functools
import hashlib
import json
import logging
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from core.loader.hf_config import transformers_version
from core.loader.tokenizer import Tokenizer, check_sizes, scratch_folder
from core.utils import disk_cache
from core.utils.json_files import MAX_BYTES
from core.utils.locks import TRANSFORMERS, ProcessLock

log = logging.getLogger(__name__)

FILES = [
    "config.json", "added_tokens.json", "special_tokens_map.json", "tokenizer*", "vocab*",
    "merges.txt", "tekken.json", "chat_template.*", "additional_chat_templates/*", "*.model",
    "*.tiktoken",
]  # fmt: skip
"""All that transformers reads to make a tokenizer."""

# A class with its own version of one of these may do more than its backend does. GPT-2's once had
# some that only checked their arguments.
ENTRANCES = {
    "__call__", "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode",
    "apply_chat_template", "get_chat_template",
}  # fmt: skip
CHECKS_ONLY = "GPT2TokenizerFast"

SAMPLE = " Héllo,  wörld 12345!\n\t🍕 你好 <a> "
SAMPLE_CHATS = [
    [{"role": role, "content": SAMPLE + role} for role in roles]
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"])
]


def open_tokenizer(folder: Path, *, slow: bool, trust_remote_code: bool) -> Tokenizer:
    check_sizes(folder)
    # A huge file that only has such a name, as a data set may, is not worth reading for a key.
    if slow or any(path.stat().st_size > MAX_BYTES for path in tokenizer_paths(folder)):
        return Tokenizer.load(folder, slow=slow, trust_remote_code=trust_remote_code)
    return _open(folder, _read_files(folder), trust_remote_code)


def tokenizer_from_files(files: dict[str, bytes]) -> Tokenizer:
    """For files that are in no folder."""
    return _open(None, files, trust_remote_code=False)


def _open(folder: Path | None, files: dict[str, bytes], trust_remote_code: bool) -> Tokenizer:
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    key = transformers_version(), tokenizers.__version__, trust_remote_code, digests
    if entry := disk_cache.get("tokenizers", key):
        try:
            return CachedTokenizer(entry, folder, files, trust_remote_code)
        except Exception as error:  # The tokenizers library raises a bare Exception.
            log.info("Ignoring the cached tokenizer of %s: %r", folder, error)
    tokenizer = _load(folder, files, trust_remote_code)
    if _is_plain(tokenizer.pretrained):
        entry = _describe(tokenizer)
        recalled = CachedTokenizer(entry, folder, files, trust_remote_code)
        if _same_tokens(recalled, tokenizer):
            entry["renders"] = _same_chats(recalled, tokenizer)
            disk_cache.put("tokenizers", key, entry)
    return tokenizer


class CachedTokenizer(Tokenizer):
    """Once `pretrained` has been asked for, it serves every call: its user may have changed it."""

    def __init__(
        self, entry: dict[str, Any], folder: Path | None, files: dict[str, bytes], trusted: bool
    ) -> None:
        self._folder, self._files, self._trusted = folder, files, trusted
        self._pretrained, self._loading = None, ProcessLock()
        self._template, self._renders = entry["chat_template"], entry["renders"]
        self._special_tokens = dict(entry["special_tokens"])
        self.eos_token = entry["eos_token"]
        self.special_ids = frozenset(entry["special_ids"])
        self.added_tokens = dict(entry["added_tokens"])
        self._start(tokenizers.Tokenizer.from_str(entry["backend"]))

    @property
    def pretrained(self) -> Any:
        with self._loading.held():
            if self._pretrained is None:
                self._pretrained = _load(self._folder, self._files, self._trusted).pretrained
                self._backend, self._files = self._pretrained.backend_tokenizer, {}
        return self._pretrained

    @property
    def chat_template(self) -> Any:
        return self._template if self._pretrained is None else self._pretrained.chat_template

    def apply_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        if self._pretrained is None and self._renders and _is_plain_chat(messages, options):
            try:
                return self.render(messages, **options)
            except Exception as error:  # A template can raise anything. transformers will tell.
                log.debug("Leaving the chat template to transformers, after %s", type(error))
        return super().apply_template(messages, **options)

    def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        template = _compile(options.pop("chat_template", None) or self._template)
        variables = {"tools": None, "documents": None} | self._special_tokens | options
        return str(template.render(messages=messages, **variables))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._pretrained is not None:
            return super()._encode(text, add_special_tokens)
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)


def _load(folder: Path | None, files: dict[str, bytes], trusted: bool) -> Tokenizer:
    if folder and _read_files(folder) == files:
        return Tokenizer.load(folder, trust_remote_code=trusted)
    with scratch_folder(files) as copy:  # The folder may have changed since, or be gone.
        return Tokenizer.load(copy, trust_remote_code=trusted)


def tokenizer_paths(folder: Path) -> list[Path]:
    return sorted({path for pattern in FILES for path in folder.glob(pattern) if path.is_file()})


def _read_files(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in tokenizer_paths(folder)}


@TRANSFORMERS.held()
def _is_plain(pretrained: Any) -> bool:
    from transformers import PreTrainedTokenizerFast

    if not isinstance(pretrained, PreTrainedTokenizerFast) or pretrained.split_special_tokens:
        return False
    return all(
        kind.__module__.startswith("transformers.")
        and (kind.__name__ == CHECKS_ONLY or ENTRANCES.isdisjoint(vars(kind)))
        for kind in type(pretrained).__mro__
        if kind not in PreTrainedTokenizerFast.__mro__
    )


def _describe(tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "backend": tokenizer.pretrained.backend_tokenizer.to_str(),
        "eos_token": tokenizer.eos_token,
        "special_ids": sorted(tokenizer.special_ids),
        "added_tokens": list(tokenizer.added_tokens.items()),
        "special_tokens": tokenizer.pretrained.special_tokens_map,
        "chat_template": tokenizer.chat_template,
        "renders": False,
    }


def _same_tokens(recalled: CachedTokenizer, original: Tokenizer) -> bool:
    text = SAMPLE.join(["", *list(original.added_tokens.values())[:8], ""])
    return all(
        recalled.encode(text, add_special_tokens=special)
        == (tokens := original.encode(text, add_special_tokens=special))
        and recalled.decode(tokens) == original.decode(tokens)
        for special in (False, True)
    )


def _same_chats(recalled: CachedTokenizer, original: Tokenizer) -> bool:
    def outcomes(render: Any) -> list[str | None]:
        texts: list[str | None] = []
        for messages in SAMPLE_CHATS:
            try:
                texts.append(render(messages, add_generation_prompt=True))
            except Exception:  # As templates do for a role that they lack.
                texts.append(None)
        return texts

    is_one = isinstance(original.chat_template, str)
    return is_one and outcomes(recalled.render) == outcomes(original.apply_template)


def _is_plain_chat(messages: list[dict[str, Any]], options: dict[str, Any]) -> bool:
    """Each version of transformers prepares anything richer in its own way."""
    switches = (name for name in options if options[name] is not None)
    is_text = all(each.keys() == {"role", "content"} for each in messages) and all(
        isinstance(each["content"], str) for each in messages
    )
    return is_text and all(
        name in ("add_generation_prompt", "enable_thinking") for name in switches
    )


@functools.lru_cache(8)
def _compile(template: str) -> Any:
    """With the settings and the names that transformers documents for chat templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
