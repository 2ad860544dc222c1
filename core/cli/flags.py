"""The flags that the commands share, and the options and the `LLM` that they make."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from core import vllm_options
from core.config import EngineConfig
from core.engine_args import add_engine_flags, is_option
from core.entrypoints.llm import LLM
from core.sampling_params import SamplingParams
from core.utils.field_flags import add_field
from core.utils.startup import startup_line
from core.utils.validation import Arguments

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

A = TypeVar("A", bound=Arguments)


def add_api_flags(group: Any, model: type[Arguments]) -> None:
    from core.entrypoints.parsers import REASONING_FORMATS, TOOL_FORMATS  # Slow to import.

    choices = {"tool_call_parser": [*TOOL_FORMATS], "reasoning_parser": [*REASONING_FORMATS]}
    for name, field in model.model_fields.items():
        add_field(group, name, field, choices=choices.get(name, ()))


def read_fields(model: type[A], arguments: argparse.Namespace) -> A:
    return model(**{name: getattr(arguments, name) for name in model.model_fields})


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
    add_engine_flags(parser, own)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling (the model's own defaults come first)")
    for name, help in SAMPLING_FLAGS.items():
        add_field(group, name, SamplingParams.model_fields[name], help)


def engine_config(
    arguments: argparse.Namespace, own: Iterable[str] = (), also_idle: Iterable[str] = ()
) -> EngineConfig:
    """`own` is as for `add_model_flags`. The notice of idle flags also names `also_idle`."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    if not given.setdefault("model", given.get("model_flag")):
        raise ValueError("Name the model: a Hugging Face name, or a folder")
    options = {name: given[name] for name in given.keys() - own if is_option(name)}
    if idle := sorted([*vllm_options.translate(options), *also_idle]):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in idle)
        log.warning("These flags have no effect in core: %s", flags)
    return EngineConfig(**options)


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
