"""Installs the kit's wheels into a folder of their own, and leaves the host's Python as it is."""

from __future__ import annotations

import os
import platform
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def install(folder: Path, site: Path, device: str) -> None:
    """Puts `site` on the path of this process and its children, behind the working tree.

    So core's own wheels only register the plugin, and an edit needs no new kit.
    """
    wheels = sorted(folder.glob("*.whl"))
    if not any(wheel.name.startswith(f"core_plugin_{device}-") for wheel in wheels):
        raise ValueError(f"{folder} has no wheel of the {device} plugin; fill it by `make gpu-kit`")
    for wheel in wheels:
        _check_tags(wheel)
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{wheel} is damaged; copy it again") from error
    sources = [ROOT, *(ROOT / "plugins" / name / "src" for name in ("gpu-kernels", device))]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [*map(str, sources), *given, str(site)]
    os.environ["PYTHONPATH"], sys.path[:0] = os.pathsep.join(paths), paths


def _check_tags(wheel: Path) -> None:
    abi, system = wheel.stem.split("-")[-2:]
    (major, minor), machine = sys.version_info[:2], platform.machine()
    if abi not in ("none", "abi3", f"cp{major}{minor}") or not system.endswith(("any", machine)):
        raise ValueError(
            f"{wheel.name} is for another host; "
            f"run `make gpu-kit KIT_PYTHON={major}.{minor} KIT_MACHINE={machine}`"
        )
