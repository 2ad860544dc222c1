"""`core generate MODEL PROMPT...`"""

from __future__ import annotations

import argparse
import sys

from core.cli import flags
from core.cli.terminal import NOT_UTF8, show
from core.loader.tokenizer import decode_text_file

MAX_INPUT_BYTES = 64 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    parser.add_argument("prompts", nargs="*", default=[], help="standard input, if none")
    flags.add_sampling_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    prompts = arguments.prompts or [_standard_input()]
    llm, params = flags.open_with_params(arguments, max_tokens=128)
    if len(prompts) > 1:
        for output in llm.generate(prompts, params):
            show(f"{output.prompt}{output.outputs[0].text}\n")
        return
    stream = llm.stream(prompts, params)
    show(prompts[0])
    for output in stream:
        show(output.outputs[0].text)
    show("\n")


def _standard_input() -> str:
    if sys.stdin.isatty():
        raise ValueError("Give a prompt after the model, or pipe one in")
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise ValueError(f"Standard input is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        return decode_text_file(data).removesuffix("\n")  # That newline is the editor's or echo's.
    except UnicodeDecodeError as error:
        raise ValueError(NOT_UTF8.format(error)) from None
