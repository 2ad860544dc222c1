"""The `vllm` command: those of core's commands that take the same flags as vLLM's."""

import runpy
import sys

from vllm import __version__

COMMANDS = ["serve"], ["run-batch"], ["bench", "serve"]
USAGE = (
    "This `vllm` is core's compatibility package. It has `vllm serve`, `vllm run-batch` and "
    "`vllm bench serve`; `core --help` lists core's other commands."
)


def main() -> None:
    words = sys.argv[1:]
    if words in (["--version"], ["-v"]):
        print(__version__)
    elif words in (["--help"], ["-h"]):
        print(USAGE)
    elif any(words[: len(command)] == command for command in COMMANDS):
        runpy.run_module("core", run_name="__main__")
    else:
        sys.exit(USAGE)
