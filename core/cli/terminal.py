"""Standard input and output."""

from __future__ import annotations

import re
import sys

NOT_UTF8 = "Standard input is not UTF-8 ({}); convert it to UTF-8"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str) -> None:
    """Print at once. On a terminal, control characters are escaped, so that they do nothing."""
    if sys.stdout.isatty():
        text = CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
