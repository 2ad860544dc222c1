"""The `core` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from core.cli.messages import FlagFormatter, flag_suggestion
from core.errors import BackendError
from core.utils.collector import import_uncollected
from core.version import __version__

if TYPE_CHECKING:
    from core.utils.arg_parser import FlexibleArgumentParser

COMMANDS = {
    "generate": ("MODEL [PROMPT ...] [flags]", "complete prompts"),
    "chat": ("MODEL [flags]", "talk to a model"),
    "serve": ("MODEL [flags]", "serve a model over OpenAI's API"),
    "run-batch": ("MODEL -i FILE -o FILE [flags]", "answer a file in OpenAI's batch format"),
    "bench": ("MODEL [flags]", "time a model on the standard workloads"),
    "bench serve": ("[flags]", "load a running server, and report its speed"),
    "doctor": ("[flags]", "show versions, plugins, and what is wrong with them"),
    "verify": ("MODEL [flags]", "check that a model is right on a device"),
    "conformance": ("DEVICE [flags]", "test a backend against the contract"),
    "new-plugin": ("NAME [flags]", "write a complete backend to start from"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name, rest = split_command(words)
    parser = parser_of(name)
    arguments = _parse(parser, rest)

    typed = [word.partition("=")[2] if word.startswith("--") else word for word in words]
    formatter = FlagFormatter(parser._option_string_actions, typed)
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("core").setLevel(logging.INFO if arguments.verbose else logging.WARNING)
    try:
        for path in reversed(getattr(arguments, "config", None) or []):
            _fill_in_from_file(parser, arguments, Path(path))
        return int(_module(name).run(arguments) or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, BackendError) as error:
        if arguments.verbose:
            raise
        print(f"core {name}: {formatter.translate(str(error))}", file=sys.stderr)
        return 1


def split_command(words: list[str]) -> tuple[str, list[str]]:
    """The command's name, which may be two words, and the words after it."""
    if (name := " ".join(words[:2])) in COMMANDS:
        return name, words[2:]
    return top_parser().parse_args(words[:1]).command, words[1:]


def top_parser() -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:13}{summary}" for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "core", epilog=f"commands:{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"core {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    return parser


def parser_of(name: str) -> FlexibleArgumentParser:
    from core.utils.arg_parser import FlexibleArgumentParser  # `core --help` needs none.

    operands, summary = COMMANDS[name]
    usage = f"core {name} {operands}"  # argparse's own would list every flag, before each error.
    parser = FlexibleArgumentParser(f"core {name}", usage, summary, allow_abbrev=False)
    parser.add_argument("-v", "--verbose", action="store_true", help="log choices and tracebacks")
    _module(name).configure(parser)
    return parser


def _module(name: str) -> ModuleType:
    """Only the command in use is imported, so that `doctor` works when little else does."""
    return import_uncollected("core.cli." + name.replace("-", "_").replace(" ", "_"))


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flag = unknown[0].partition("=")[0]
        flag = flag.partition(".")[0] if flag.startswith("-") else flag
        hint = flag_suggestion(flag, _listed_flags(parser))
        parser.error(f"unknown argument {flag}{hint}; see `{parser.prog} --help`")
    return arguments


def _listed_flags(parser: argparse.ArgumentParser) -> list[str]:
    """The flags that --help shows: not those that are refused or have no effect."""
    actions = parser._option_string_actions
    return [flag for flag, action in actions.items() if action.help != argparse.SUPPRESS]


def _fill_in_from_file(
    parser: FlexibleArgumentParser, arguments: argparse.Namespace, path: Path
) -> None:
    from core.cli.config_file import words_from

    words = words_from(path, parser, _listed_flags(parser))
    for name, value in vars(_parse(parser, words)).items():
        if getattr(arguments, name, None) is None:
            setattr(arguments, name, value)
