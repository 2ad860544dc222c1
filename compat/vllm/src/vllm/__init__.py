"""Not vLLM: its public names and module paths, mapped onto core. `_names.py` lists them."""

import importlib.util
import sys

from vllm._modules import Finder, provide

if importlib.util.find_spec("core") is None:  # Python's own error would have users ask PyPI for it.
    raise ImportError(
        "This `vllm` is core's compatibility package, and core is not installed. In a clone of "
        "core's repository, run `pip install . ./plugins/cpu`; the name on PyPI is someone else's"
    )

__version__ = "0.33.0+core"
__version_tuple__ = (0, 33, 0, "core")

provide(sys.modules[__name__])
sys.meta_path.insert(0, Finder())
