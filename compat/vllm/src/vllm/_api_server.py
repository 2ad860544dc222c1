"""`python -m vllm.entrypoints.openai.api_server`"""

import runpy

if __name__ == "__main__":
    runpy.run_module("core.entrypoints.openai.api_server", run_name="__main__")
