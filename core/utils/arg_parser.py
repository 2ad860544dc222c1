"""An argument parser that takes each of the ways in which vLLM lets a flag be written."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from core.utils.json_files import MAX_NESTING

FLAG = re.compile(r"(?P<flag>-[\w-]+)(?:\.(?P<keys>[^=\s]*))?(?:=(?P<value>.*))?", re.DOTALL)
OPPOSITES = {"--enable-": "--no-disable-", "--disable-": "--no-enable-"}

Dotted = dict[argparse.Action, list[tuple[list[str], Any]]]
"""For each flag, the path and the value of every key that was given with a dot."""


def size(text: str) -> int | str:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. Other text stays as it is."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return text
    unit = (1000 if match[2].islower() else 1024) ** (1 + "kmg".index(match[2].lower()))
    return int(Decimal(match[1]) * unit)


def any_value(text: str) -> Any:
    """JSON, a size, or else the text itself."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return size(text)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `--a_b` for `--a-b`, `--disable-a` for `--no-enable-a`, and `--a.key 1` for JSON."""

    more_switches: re.Pattern[str] | None = None
    """Switches that have too many names to list. Each is added when it is first seen."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._respelled(super().parse_known_args, args, namespace)

    def parse_known_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        return self._respelled(super().parse_known_intermixed_args, args, namespace)

    def __contains__(self, flag: object) -> bool:
        return self._spelling(str(flag)) is not None

    def _spelling(self, given: str) -> str | None:
        """The name under which the parser has this flag, if it does."""
        known, dashed = self._option_string_actions, given.replace("_", "-")
        name = dashed.removeprefix("--").removeprefix("no-").replace("-", "_")
        if dashed not in known and self.more_switches and self.more_switches.fullmatch(name):
            switch = "--" + name.replace("_", "-")
            self.add_argument(switch, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        opposites = [re.sub(f"^{prefix}", other, dashed) for prefix, other in OPPOSITES.items()]
        return next((flag for flag in (given, dashed, *opposites) if flag in known), None)

    def _respelled(self, parse: Callable[..., Any], args: Any, namespace: Any) -> Any:
        words, dotted = self._read(sys.argv[1:] if args is None else args)
        namespace, unknown = parse(words, namespace)
        for action, entries in dotted.items():
            whole = getattr(namespace, action.dest, None)
            if not isinstance(whole, dict) or whole is action.default:
                whole = {}
            for keys, value in entries:
                _set(whole, keys, value)
            try:
                setattr(namespace, action.dest, self._get_value(action, json.dumps(whole)))
            except argparse.ArgumentError as error:
                self.error(str(error))
        return namespace, unknown

    def _read(self, given: Iterable[str]) -> tuple[list[str], Dotted]:
        """The words as argparse knows them, less the dotted flags."""
        words, rest = [], iter(given)
        dotted: Dotted = {}
        for word in rest:
            match = FLAG.fullmatch(word)
            if word == "--":
                words += [word, *rest]
            elif not match or not (flag := self._spelling(match["flag"])):
                words.append(word)
            elif match["keys"] is None:
                words.append(flag + word[match.end("flag") :])
            else:
                action, keys = self._option_string_actions[flag], match["keys"]
                text = next(rest, "--") if match["value"] is None else match["value"]
                path = keys.removesuffix("+").split(".")
                if action.nargs is not None:
                    self.error(f"argument {flag}: it takes no JSON, so it has no keys")
                if text.startswith("--") or not all(path) or len(path) > MAX_NESTING:
                    self.error(f"argument {flag}: write a key and its value, as in {flag}.KEY 1")
                value = tuple(text.split(",")) if keys.endswith("+") else any_value(text)
                dotted.setdefault(action, []).append((path, value))
        return words, dotted


def _set(tree: dict[str, Any], keys: list[str], value: Any) -> None:
    """A tuple holds items to add to the list that is there."""
    *parents, last = keys
    for key in parents:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    if isinstance(value, tuple) and isinstance(tree.get(last), list):
        tree[last] += value
    else:
        tree[last] = list(value) if isinstance(value, tuple) else value
