"""`--config FILE`: flags written as YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Container
from pathlib import Path
from typing import Any

import yaml

from core.cli.messages import flag_suggestion
from core.utils.json_files import read_limited

MAX_BYTES = 1 << 20
MAX_VALUES = 10_000
MAX_NESTING = 20
OPPOSITES = {"enable-": "disable-", "disable-": "enable-"}
REMEDY = "write it like `port: 8000`, with any odd text in quotes"


def words_from(path: Path, known: Container[str], listed: Collection[str] = ()) -> list[str]:
    """The file as command-line words. `known` flags are accepted, and `listed` ones suggested."""
    data = read_limited(path, MAX_BYTES)
    try:
        _check_limits(data)
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # Its message quotes the line, perhaps an API key.
        line = (mark.line + 1) if (mark := error.problem_mark or error.context_mark) else 1
        raise ValueError(f"{path} cannot be read as YAML at line {line}; {REMEDY}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # The last two: a bad escape.
        raise ValueError(f"{path} cannot be read as YAML: {error}") from None
    if root is None or not root.value:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines such as `port: 8000`")
    words = []
    for key, node in root.value:
        try:
            name, dot, keys = key.value.strip().partition(".")
            name = name.lower().lstrip("-").replace("_", "-")
            words += _words(name + dot + keys, node, known)
        except Exception as error:  # PyYAML raises many kinds for a value that defies its tag.
            raise ValueError(
                f"Line {key.start_mark.line + 1} of {path} is not a flag and its value "
                f"({type(error).__name__}); {REMEDY}"
            ) from None
        if f"--{name}" not in known:  # argparse would take one with a space for the model's name.
            flag = "--" + re.split("[^a-z-]", name)[0]  # The rest may be an API key.
            raise ValueError(
                f"Line {key.start_mark.line + 1} of {path} has the unknown flag "
                f"{flag}{flag_suggestion(flag, listed)}; {REMEDY}"
            )
        if name == "config":
            raise ValueError(f"{path} names another config; give --config once for each file")
    return words


def _check_limits(data: bytes) -> None:
    values = depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.AliasEvent):  # A few aliases can expand to gigabytes.
            raise yaml.YAMLError("it has an alias; write the value out")
        if values > MAX_VALUES:
            raise yaml.YAMLError(f"it has more than the limit of {MAX_VALUES:,} keys and values")
        if depth > MAX_NESTING:
            raise yaml.YAMLError(f"it is nested deeper than the limit of {MAX_NESTING} levels")


def _words(name: str, node: yaml.Node, known: Container[str]) -> list[str]:
    if node.tag.endswith(":null"):
        # A template that was not filled in must not leave the server without a key.
        return ["--api-key="] if name == "api-key" else []
    if node.tag.endswith(":bool"):
        other_side = re.sub("^(en|dis)able-", lambda match: OPPOSITES[match[0]], name)
        for opposite in f"no-{name}", name.removeprefix("no-"), other_side:
            if opposite != name and f"--{opposite}" in known:
                return [f"--{name if _typed(node) else opposite}"]
    if isinstance(node, yaml.MappingNode) or "." in name:
        return [f"--{name}={json.dumps(_typed(node), default=str)}"]
    written = yaml.BaseLoader("").construct_document(node)  # As text, to keep 0123 and 3.10.
    return [f"--{name}={json.dumps(written) if isinstance(written, list) else written}"]


def _typed(node: yaml.Node) -> Any:
    return yaml.SafeLoader("").construct_document(node)
