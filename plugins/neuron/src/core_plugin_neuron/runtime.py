"""torch-xla, which reads its settings from the environment as it is imported and first used."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import torch

from core_plugin_neuron import compiler, host

DEFAULTS = {
    "PJRT_DEVICE": "NEURON",
    "TPU_SKIP_MDS_QUERY": "1",  # Never ask a cloud's metadata server for TPUs.
    "XLA_DISABLE_FUNCTIONALIZATION": "1",  # As torch-neuronx has it.
    "NEURON_RT_NUM_CORES": "1",  # Otherwise a lone rank would claim every core of the host.
    "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0",
}
DOWNCASTS = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


@functools.cache  # The kernel lasts as long as its library.
def _supply_alias() -> Any:
    """torch-xla 2.1 has no kernel for an index that takes a whole tensor, such as `x[..., :n]`."""
    library: Any = torch.library.Library("aten", "IMPL")
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::alias", "XLA"):
        library.impl("alias", lambda x: x.view(x.shape), "XLA")
    return library


class Xla:
    """The public calls of torch-xla that the plugin makes, in any version from 2.1."""

    def __init__(self) -> None:
        for name in DOWNCASTS:
            if os.environ.get(name, "").lower() not in ("", "0", "false"):
                raise ValueError(
                    f"{name} would round the norms, rotary tables and logits, which need "
                    'float32; unset it, and pass dtype="bfloat16"'
                )
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        compiler.configure()
        self.module: Any = importlib.import_module("torch_xla")
        self.model: Any = importlib.import_module("torch_xla.core.xla_model")
        self.runtime: Any = importlib.import_module("torch_xla.runtime")
        self._metrics = importlib.import_module("torch_xla.debug.metrics")
        _supply_alias()

    @property
    def version(self) -> str:
        return str(self.module.__version__)

    @property
    def description(self) -> str:
        if host.dry_run():
            return f"a dry run on the CPU device of torch-xla {self.version}"
        return f"{host.chip().name}, torch-xla {self.version}, {compiler.version()}"

    def launch(self) -> None:
        """Compile the recorded ops if need be, and start them. Does not wait."""
        (getattr(self.module, "sync", None) or self.model.mark_step)()

    def compilations(self) -> int:
        """XLA's count of compilations in this process so far."""
        samples = self._metrics.metric_data("CompileTime")
        return int(samples[0]) if samples else 0
