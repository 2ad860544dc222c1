"""torch-neuronx 2.13 and later. It reads these settings as it first uses the device."""

from __future__ import annotations

import importlib
import os
from contextlib import AbstractContextManager
from typing import Any, cast

from core.plugin import cache_folder
from core_plugin_neuron import compiler, host

DEVICE = "neuron"
"""The name of the device, and of its backends for `torch.compile` and `torch.distributed`."""


class Runtime:
    """The calls of torch-neuronx that the plugin makes. Making this does not yet take a core."""

    def __init__(self) -> None:
        # No compiler flags: it sets the model type and turns casts off by itself.
        defaults = {
            "NEURON_RT_NUM_CORES": "1",  # Otherwise a lone rank would claim every core of the host.
            "TORCH_NEURONX_DISABLE_FALLBACK_EXECUTION": "1",  # Or a failed graph runs op by op.
            "TORCH_NEURONX_NEFF_CACHE_DIR": str(cache_folder() / "neuron/neff"),
            "TORCH_NEURONX_HLO_CACHE_DIR": str(cache_folder() / "neuron/hlo"),
        }
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        compiler.put_on_path()
        self._module: Any = importlib.import_module("torch_neuronx")

    @property
    def description(self) -> str:
        return f"{host.chip().name}, torch-neuronx {self._module.__version__}, {compiler.version()}"

    def scope(self) -> AbstractContextManager[Any]:
        """Selects the rank's core, whose index is its place on the host, for the calling thread."""
        return cast(AbstractContextManager[Any], self._module.device(self._module.current_device()))

    def synchronize(self) -> None:
        """Wait for all queued work, and raise if any of it failed to compile or to run."""
        self._module.synchronize()

    def compilations(self) -> int:
        """Graphs and lone ops alike. The public count sees only graphs, and waits for them."""
        return int(self._module._C._get_compilation_cache_stats()["total_entries"])
