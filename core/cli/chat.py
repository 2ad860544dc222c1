"""`core chat MODEL`: one message per line, until the end of the input."""

from __future__ import annotations

import argparse
import contextlib
import sys

from core.cli import flags
from core.cli.terminal import show
from core.entrypoints.llm import LLM
from core.sampling_params import SamplingParams


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    flags.add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    llm, params = flags.open_with_params(arguments, max_tokens=None)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    llm.stream_chat([*opening, {"role": "user", "content": "Hi"}], params).close()  # Can it chat?
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ModuleNotFoundError):  # Line editing, where Python has it.
            import readline  # noqa: F401
        print("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves.", file=sys.stderr)

    history = list(opening)
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        if line == "/clear":
            history = list(opening)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _reply(llm, asked, params)}]
            except ValueError as error:
                if not interactive:
                    raise
                print(f"{error}. Type /clear to start afresh.", file=sys.stderr)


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
