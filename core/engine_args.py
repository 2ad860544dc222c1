"""`EngineArgs`: the options of `LLM` as an object, and as the flags of a script."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from core import vllm_options
from core.config import EngineConfig
from core.errors import suggestion
from core.utils.arg_parser import FlexibleArgumentParser, any_value
from core.utils.field_flags import Gather, add_field, add_flag

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)

DEFAULTS: dict[str, Any] = {
    **{name: field.default for name, field in EngineConfig.model_fields.items()},
    **dict.fromkeys(["model", *sorted(vllm_options.ENGINE_OPTIONS)]),
}
ROUNDINGS = ("int8", "int4")
"""The values of `quantization` that --help shows, since the others change nothing."""
NUMBERS = {"N": any_value, "FLOAT": float}


def add_unlisted(
    parser: argparse.ArgumentParser, names: Iterable[str], lacking: vllm_options.Lacking
) -> None:
    """Add those of vLLM's flags that core only warns about or refuses. --help leaves them out."""
    off = {name: values for options in lacking.values() for name, values in options.items()}
    for name in names:
        kind: dict[str, Any] = {"type": any_value}
        if name in vllm_options.LISTS:
            kind = {"action": Gather, "nargs": "+"}
        elif (
            name.startswith(("enable_", "disable_", "use_"))
            or name in vllm_options.SWITCHES
            or any(value is False for value in off.get(name, ()))
        ):
            kind = {"action": argparse.BooleanOptionalAction}
        add_flag(parser, name, argparse.SUPPRESS, **kind)


def add_engine_flags(
    parser: argparse.ArgumentParser, own: Iterable[str] = ()
) -> list[argparse.Action]:
    """Add every option but the model, less the parser's `own`. Returns those that core has."""
    group, own = parser.add_argument_group("model and device"), {"model", *own}
    add_unlisted(parser, sorted(vllm_options.ENGINE_OPTIONS - own), vllm_options.LACKING)
    if isinstance(parser, FlexibleArgumentParser):
        parser.more_switches = vllm_options.LIBRARY_SWITCHES
    return [
        add_field(group, name, field, choices=ROUNDINGS if name == "quantization" else ())
        for name, field in EngineConfig.model_fields.items()
        if name not in own
    ]


def is_option(name: str) -> bool:
    return name in DEFAULTS or bool(vllm_options.LIBRARY_SWITCHES.fullmatch(name))


def _with_fields(cls: type[EngineArgs]) -> type[EngineArgs]:
    cls.__annotations__ = dict.fromkeys(DEFAULTS, Any)
    return dataclasses.dataclass(init=False, repr=False)(cls)


@_with_fields
class EngineArgs:
    """A dataclass with a field for each option of `LLM`. Values are checked as a model loads."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        for name in options:
            if not is_option(name):
                hint = suggestion(name, EngineConfig.model_fields)
                raise ValueError(f"EngineArgs: unknown argument {name!r}{hint}")
        vars(self).update(copy.deepcopy(DEFAULTS), model=model, **options)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        given = {k: v for k, v in vars(self).items() if v != DEFAULTS.get(k) and k != "hf_token"}
        return f"EngineArgs({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Add `--model` and a flag for each option. A flag of the script's own takes precedence."""
        own = {action.dest for action in parser._actions}
        if "model" not in own:
            add_field(parser, "model", EngineConfig.model_fields["model"])
        for action in add_engine_flags(parser, own):
            action.type = NUMBERS.get(str(action.metavar), action.type)
            if action.default is None:
                action.default = copy.deepcopy(DEFAULTS[action.dest])
        # core has flags that vLLM lacks, such as --device, and a script may go on to add the same.
        parser.conflict_handler = parser._optionals.conflict_handler = "resolve"
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> EngineArgs:
        """Takes the options among `args`, and leaves the script's other flags."""
        return cls(**{name: value for name, value in vars(args).items() if is_option(name)})

    def create_model_config(self) -> EngineConfig:
        """The options, checked, without loading anything."""
        return EngineConfig(**vars(self))


AsyncEngineArgs = EngineArgs
"""vLLM's other name for `EngineArgs`."""
