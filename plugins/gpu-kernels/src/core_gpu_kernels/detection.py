"""Detects a vendor's GPU, importing torch only when one is likely to be present."""

from __future__ import annotations

import glob
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

BUILDS = {"hip": "ROCm", "xpu": "XPU", "cuda": "CUDA"}
"""By the attribute of `torch.version` that is set. ROCm comes first, as it poses as CUDA."""


@dataclass(frozen=True, kw_only=True)
class Detector:
    build: str
    """A value of `BUILDS`."""
    module: str
    """The torch module that counts the devices."""
    device_files: tuple[str, ...]
    """Glob patterns of the device files, one of which the vendor's driver creates."""
    variables: str
    """The environment variables that can hide devices, for error messages."""

    def probe(self) -> str | None:
        if (build := torch_build()) != self.build:
            return f"torch is built for {build}; install its {self.build} build from pytorch.org"
        if not any(map(glob.glob, self.device_files)):
            return (
                f"there is no {self.device_files[0]}; install the GPU's driver, and pass the GPU "
                "on to any container"
            )
        if importlib.util.find_spec("triton") is None:
            return f"Triton is missing; reinstall torch, whose {self.build} build brings it along"
        if not self.count():
            return f"torch finds no GPU; check the driver, your access to it, and {self.variables}"
        return None

    def count(self) -> int:
        """Unlike `is_available`, this asks the management library, and creates no GPU context."""
        import torch

        return int(getattr(torch, self.module).device_count())


def torch_build() -> str:
    """Read from the file behind `torch.version`, since importing that takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return "no device"
    return build_in(Path(spec.origin).with_name("version.py").read_text())


def build_in(version_file: str) -> str:
    given = re.findall(r"""^(\w+)[^=\n]*= *['"][^'"]""", version_file, re.MULTILINE)
    return next((build for name, build in BUILDS.items() if name in given), "the CPU")
