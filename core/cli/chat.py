"""`core chat MODEL`: one message per line, until the end of the input."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import re
import sys
from typing import cast

from core.cli import flags
from core.cli.terminal import NOT_UTF8, show
from core.entrypoints.llm import LLM
from core.sampling_params import SamplingParams

log = logging.getLogger(__name__)

HELP = """/clear  forget the conversation so far
/exit   leave; so does Ctrl-D
/help   show this list
Ctrl-C  stop a reply"""


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    flags.add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    llm, params = flags.open_with_params(arguments, max_tokens=None)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    llm.stream_chat([*opening, {"role": "user", "content": "Hi"}], params).close()  # Fail early.
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ModuleNotFoundError):  # Line editing, where Python has it.
            import readline  # noqa: F401
        print("Type a message, /help or /exit.", file=sys.stderr)
    else:
        cast(io.TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig")

    history = list(opening)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise ValueError(NOT_UTF8.format(error)) from None
        if line == "/exit":
            return
        if re.fullmatch(r"/(?!clear$)[a-z?]+", line):  # /help, or a command that does not exist.
            print(HELP, file=sys.stderr)
        elif line == "/clear":
            history = list(opening)
        elif line:
            turn = [*history, {"role": "user", "content": line}]
            try:
                history = [*turn, {"role": "assistant", "content": _reply(llm, turn, params)}]
            except ValueError as error:
                if not interactive:
                    raise
                log.error("%s. Type /clear to start afresh.", error)


def _reply(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> str:
    reply = ""
    try:
        with contextlib.closing(llm.stream_chat(messages, params)) as stream:
            for output in stream:
                reply += output.outputs[0].text
                show(output.outputs[0].text)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    show("\n")
    return reply
