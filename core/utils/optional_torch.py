"""Core runs without torch. This says so where it is needed, and keeps quiet where it is not."""

from __future__ import annotations

import importlib.util
import logging
import re

INSTALL_TORCH = "run `pip install torch`, or install your device's build of it"

_ADVICE = re.compile(r"PyTorch was not found|None of PyTorch, ")


def has_torch() -> bool:
    """Without importing it."""
    return importlib.util.find_spec("torch") is not None


def require_torch(what: str) -> None:
    if not has_torch():
        message = f"{what} needs torch, which is not installed; {INSTALL_TORCH}"
        raise ModuleNotFoundError(message, name="torch")


def hide_advice_of_transformers() -> None:
    """As it is imported it warns that models need torch, though core may want only a tokenizer."""
    logging.getLogger("transformers").addFilter(_is_no_advice)


def _is_no_advice(record: logging.LogRecord) -> bool:
    return not _ADVICE.match(str(record.msg))
