"""The `core` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from core.errors import BackendError, suggestion
from core.version import __version__

COMMANDS = {
    "generate": "complete prompts",
    "chat": "talk to a model",
    "serve": "serve a model over OpenAI's API",
    "run-batch": "answer a file of requests in OpenAI's batch format",
    "bench": "time a model on the standard workloads",
    "doctor": "show versions, plugins, and what is wrong with them",
    "conformance": "test a backend against the contract",
    "new-plugin": "write a complete backend to start from",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = top_parser().parse_args(words[:1]).command
    parser = parser_of(name)
    arguments = _parse(parser, words[1:])

    logging.basicConfig(format="%(message)s")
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
        print(f"core {name}: {error}", file=sys.stderr)
        return 1


def top_parser() -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:13}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "core", epilog=f"commands:{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"core {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    return parser


def parser_of(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"core {name}", description=COMMANDS[name], allow_abbrev=False)
    parser.add_argument("-v", "--verbose", action="store_true", help="log choices and tracebacks")
    _module(name).configure(parser)
    return parser


def _module(name: str) -> ModuleType:
    """Only the command in use is imported, so that `doctor` works when little else does."""
    return importlib.import_module(f"core.cli.{name.replace('-', '_')}")


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flag = unknown[0].partition("=")[0]
        parser.error(f"unknown argument {flag}{suggestion(flag, parser._option_string_actions)}")
    return arguments


def _fill_in_from_file(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, path: Path
) -> None:
    from core.cli.config_file import words_from

    words = words_from(path, parser._option_string_actions)
    for name, value in vars(_parse(parser, words)).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, value)
