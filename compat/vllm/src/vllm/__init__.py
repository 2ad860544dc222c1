"""Not vLLM: its public names and module paths, mapped onto core. `_names.py` lists them."""

import sys

from vllm._modules import Finder, provide

__version__ = "0.33.0+core"
__version_tuple__ = (0, 33, 0, "core")

provide(sys.modules[__name__])
sys.meta_path.insert(0, Finder())
