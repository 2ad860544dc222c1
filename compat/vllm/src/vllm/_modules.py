"""Makes the modules in `MODULES` as they are imported, and explains any that is missing."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm._names import MODULES

LACKS = (
    "{} is not provided: this `vllm` is core's compatibility package, which has only a part of "
    "vLLM's public names. core's docs/from-vllm.md lists them"
)
PACKAGES = {name.rsplit(".", cut)[0] for name in MODULES for cut in range(name.count(".") + 1)}
API_SERVER = "vllm.entrypoints.openai.api_server"


def provide(module: ModuleType) -> None:
    """Names are fetched on first use, so that a library that only probes for vLLM pays nothing."""
    table = MODULES.get(module.__name__, {})
    sources = {name: source for source, names in table.items() for name in names.split()}

    def get(name: str) -> Any:
        if name in sources:
            return getattr(importlib.import_module(sources[name]), name)
        whole = f"{module.__name__}.{name}"
        if whole in PACKAGES:
            return importlib.import_module(whole)
        raise AttributeError(LACKS.format(whole))

    vars(module).update(
        __all__=sorted(sources), __getattr__=get, __dir__=lambda: [*vars(module), *sources]
    )


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("vllm.") or PathFinder.find_spec(name, path):
            return None
        if name in PACKAGES:
            # As a package, it has `from package import missing` come here for its message too.
            return ModuleSpec(name, self, is_package=True)
        if name == API_SERVER:
            return importlib.util.spec_from_file_location(
                name, Path(__file__).with_name("_api_server.py")
            )
        # importlib.util.find_spec must get None, and only an import the error.
        if sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":
            return None
        # With its `name` set, `from ... import` would swap this for an error that says less.
        raise ModuleNotFoundError(LACKS.format(name))

    def exec_module(self, module: ModuleType) -> None:
        provide(module)
