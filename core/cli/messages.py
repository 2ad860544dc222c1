"""The library's messages name Python arguments. Under the `core` command they name flags."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterable

from core.errors import suggestion

LABEL = re.compile(r"^(LLM|SamplingParams|flags): ")
QUOTED = r"""(?<!\w)(?:'[^']*'|"[^"]*")"""
# `name=value`, or a bare name that is no part of a path or of a file's name.
WORD = r"""(?<![^\s(])(?P<name>\w+)(?:=(?P<value>'[^']*'|"[^"]*"|[^\s,;:)]*)|(?![\w/\\-]|\.\S))"""
GENERATION_KEYS = re.compile(r"temperature|top_[kp]|min_p|\w+_penalty")


class FlagFormatter(logging.Formatter):
    """Respells the options that the command has flags for. The user's own text is left alone."""

    def __init__(self, flags: Collection[str], typed: Iterable[str]) -> None:
        super().__init__()
        self._flags = set(flags)
        own = [re.escape(text) for text in typed if "_" in text or "=" in text]
        self._pattern = re.compile("|".join([QUOTED, *sorted(own, key=len, reverse=True), WORD]))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return self.translate(record.message) if record.name.startswith("core") else record.message

    def translate(self, message: str) -> str:
        return self._pattern.sub(self._as_flag, LABEL.sub("", message))

    def _as_flag(self, match: re.Match[str]) -> str:
        name, value = match["name"] or "", match["value"]
        flag = "--" + name.replace("_", "-")
        is_prose = "_" not in name and value is None  # "device" is an option only in `device=`.
        is_file_key = "generation_config" in match.string and GENERATION_KEYS.fullmatch(name)
        if flag not in self._flags or is_prose or is_file_key:
            return match[0]
        if value == "False":
            return "--no-" + flag[2:]
        return f"{flag} {value}" if value and value != "True" else flag


def flag_suggestion(flag: str, listed: Iterable[str]) -> str:
    """Only for a slip of a few letters: vLLM has many unrelated flags that resemble core's."""
    return suggestion(flag.replace("_", "-"), listed, cutoff=max(0.8, 1 - 2 / max(len(flag), 1)))
