"""Flags made from the fields of the options that they set, so the two cannot drift apart."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import os
import re
import sys
import types
import typing
from collections.abc import Iterable, Set
from decimal import Decimal
from typing import Any, TypeVar

from core.config import EngineConfig
from core.entrypoints.llm import LLM
from core.sampling_params import SamplingParams
from core.utils.json_files import parse_object
from core.utils.startup import startup_line
from core.utils.validation import Arguments
from core.vllm_options import UNSUPPORTED, WITHOUT_EFFECT

log = logging.getLogger(__name__)

SAMPLING_FLAGS = {
    "max_tokens": "the most tokens to generate (default: 128, or no limit in a chat)",
    "min_tokens": "the fewest tokens to generate",
    "temperature": "0 is greedy",
    "top_p": "keep the likeliest tokens up to this probability",
    "top_k": "keep this many of the likeliest tokens; 0 keeps all",
    "min_p": "drop tokens less likely than this share of the best",
    "repetition_penalty": "above 1 discourages repeating",
    "presence_penalty": "subtracted from tokens already generated",
    "frequency_penalty": "subtracted each time a token was generated",
    "stop": "end at this text; may be repeated",
    "ignore_eos": "keep generating after the EOS token",
}
SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "optimization_level": "-O",
}
SIZES = {"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"}
SWITCH_PREFIXES = ("enable_", "disable_", "use_", "async_", "language_model_only")

A = TypeVar("A", bound=Arguments)


class _Gather(argparse.Action):
    """Collects a list from several values, a repeated flag, or (as in vLLM) one JSON list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if len(values) == 1 and values[0].startswith("["):
            with contextlib.suppress(ValueError, RecursionError):  # Then it is one value.
                values = json.loads(values[0])
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *values])


def _json(text: str) -> dict[str, Any] | None:
    try:
        return None if text == "null" else parse_object(os.fsencode(text), "the value")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).partition("; fix")[0]) from None


def _size(text: str) -> int | str:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return text
    unit = (1000 if match[2].islower() else 1024) ** (1 + "kmg".index(match[2].lower()))
    return int(Decimal(match[1]) * unit)


def _flag(group: Any, name: str, help: str | None, **kind: Any) -> None:
    """Values stay text for pydantic to check. Both --max-tokens and --max_tokens are taken."""
    short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
    group.add_argument(f"--{name.replace('_', '-')}", *short, help=help, **kind)
    if "_" in name:
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **kind)
    if kind.get("action") is argparse.BooleanOptionalAction:
        group.add_argument(
            f"--no_{name}", dest=name, action="store_false", default=None, help=argparse.SUPPRESS
        )


def _add(
    group: Any, model: type[Arguments], name: str, help: str, choices: Iterable[str] = ()
) -> None:
    annotation, default = model.model_fields[name].annotation, model.model_fields[name].default
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is typing.Literal:
        choices = choices or typing.get_args(annotation)
    metavar = "{" + ",".join(choices) + "}" if choices else name.rpartition("_")[2].upper()
    if default not in (None, "", [], {}) and "(default:" not in help:
        shown = ("on" if default else "off") if annotation is bool else default
        help += f" (default: {shown})"
    several = {"action": "append"} if model is SamplingParams else {"action": _Gather, "nargs": "+"}
    kinds: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": _size if name in SIZES else str, "metavar": "N"},
        float: {"metavar": "FLOAT"},
        list: {**several, "metavar": metavar},
        dict: {"type": _json, "metavar": "JSON"},
    }
    kind = kinds.get(typing.get_origin(annotation) or annotation, {"metavar": metavar})
    _flag(group, name, help, **kind)


def _add_fields(group: Any, model: type[Arguments], **choices: Iterable[str]) -> None:
    for name, field in model.model_fields.items():
        if name != "model":
            _add(group, model, name, field.description or "", choices.get(name, ()))


def add_api_flags(group: Any, model: type[Arguments]) -> None:
    from core.entrypoints.parsers import REASONING_FORMATS, TOOL_FORMATS  # Slow to import.

    _add_fields(group, model, tool_call_parser=TOOL_FORMATS, reasoning_parser=REASONING_FORMATS)


def read_fields(model: type[A], arguments: argparse.Namespace) -> A:
    return model(**{name: getattr(arguments, name) for name in model.model_fields})


def add_unlisted(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """vLLM's flags that core only warns about or refuses."""
    for name in names:
        switch = {"action": argparse.BooleanOptionalAction}
        _flag(parser, name, argparse.SUPPRESS, **switch if name.startswith(SWITCH_PREFIXES) else {})


def add_model_flags(
    parser: argparse.ArgumentParser, *, also_as_flag: bool = False, own: Iterable[str] = ()
) -> None:
    """`own` names the command's other flags, of which some have no effect elsewhere."""
    help = EngineConfig.model_fields["model"].description
    parser.add_argument("model", nargs="?" if also_as_flag else None, help=help)
    if also_as_flag:
        parser.add_argument(
            "--model", dest="model_flag", metavar="MODEL", help="the model, as a flag"
        )
    group = parser.add_argument_group("model and device")
    _add_fields(group, EngineConfig, quantization=("int8", "int4"))  # The others change nothing.
    add_unlisted(parser, [*WITHOUT_EFFECT.difference(own), *UNSUPPORTED])


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (the model's own defaults come first)")
    for name, help in SAMPLING_FLAGS.items():
        _add(group, SamplingParams, name, help)


def engine_config(
    arguments: argparse.Namespace, idle_flags: Set[str] = WITHOUT_EFFECT
) -> EngineConfig:
    """`idle_flags` names those that have no effect in this command."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    if idle := sorted(given.keys() & idle_flags):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in idle)
        log.warning("These flags have no effect in core: %s", flags)
    if not given.setdefault("model", given.get("model_flag")):
        raise ValueError("Name the model: a Hugging Face name, or a folder")
    options = given.keys() & {*EngineConfig.model_fields, *UNSUPPORTED}
    return EngineConfig(**{name: given[name] for name in options})


def open_llm(arguments: argparse.Namespace) -> LLM:
    llm = LLM(**engine_config(arguments).model_dump(exclude_unset=True))
    settings, capacity = llm._engine.runner.settings, llm._processor.cache_tokens
    facts = arguments.model, llm.device, settings.dtype, settings.max_model_len, capacity
    print(startup_line(*facts), file=sys.stderr)
    llm._processor.check_generates()
    return llm


def open_with_params(
    arguments: argparse.Namespace, max_tokens: int | None
) -> tuple[LLM, SamplingParams]:
    """`max_tokens` applies unless a flag or the model says otherwise."""
    values = {name: getattr(arguments, name) for name in SAMPLING_FLAGS}
    SamplingParams(**values)  # A mistake should not have to wait for the model.
    given = {name: value for name, value in values.items() if value is not None}
    llm = open_llm(arguments)
    if llm._model.tokenizer is None:
        raise ValueError("No tokenizer was loaded, and text needs one; name it with --tokenizer")
    defaults = llm.get_default_sampling_params().model_dump(exclude_unset=True)
    return llm, SamplingParams(**{"max_tokens": max_tokens, **defaults, **given})
