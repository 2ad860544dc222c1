"""`python -m core.entrypoints.openai.api_server` is `core serve`."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    runpy.run_module("core", run_name="__main__")
