"""The checks behind `core doctor`: versions, the state of each plugin, and shadowed packages."""

from __future__ import annotations

import importlib.machinery
import json
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import importlib_metadata

from core.executor.discovery import installed_plugins, pinned_device, preference
from core.executor.plugin_trial import PluginState, try_plugins
from core.plugin import API_VERSION
from core.version import __version__

LIBRARIES = ["torch", "transformers", "tokenizers", "numpy", "pydantic"]


@dataclass
class Shadow:
    """A folder or file that Python finds before the package of that name that was installed."""

    package: str
    found: str
    installed: str


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    plugins: list[PluginState]
    auto: str | None
    """What `device="auto"` chooses."""
    shadows: list[Shadow]


def diagnose(timeout: float) -> Diagnosis:
    """No plugin is imported into this process. Each has `timeout` seconds for each action."""
    plugins = installed_plugins().values()
    states = list(try_plugins(plugins, timeout))
    ready = [s for s in states if s.state == "ready" and pinned_device() in (None, s.name)]
    core = next(iter(importlib_metadata.distributions(name="core")), None)
    packages: list[tuple[str, Any]] = [("core", core)] if core else []
    packages += [
        (point.module.partition(".")[0], point.dist)
        for plugin in plugins
        for point in plugin.entry_points
        if point.dist
    ]
    return Diagnosis(
        versions={
            "core": __version__,
            "plugin API": str(API_VERSION),
            "python": platform.python_version(),
            "platform": platform.platform(),
            **{name: _version(name) for name in LIBRARIES},
        },
        plugins=states,
        auto=min(ready, key=lambda s: preference(s.name, s.priority or 0)).name if ready else None,
        shadows=[shadow for name, dist in packages if (shadow := _shadow(name, dist))],
    )


def _version(name: str) -> str | None:
    try:
        return importlib_metadata.version(name)
    except importlib_metadata.PackageNotFoundError:
        return None


def _shadow(package: str, dist: importlib_metadata.Distribution) -> Shadow | None:
    """What would shadow `package` for a script or notebook started in the current folder."""
    spec = importlib.machinery.PathFinder.find_spec(package, [os.getcwd(), *sys.path])
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin).resolve()
    found = origin.parent if spec.submodule_search_locations else origin
    site = Path(str(dist.locate_file(""))).resolve()
    source = json.loads(dist.read_text("direct_url.json") or "{}")
    if source.get("dir_info", {}).get("editable"):
        home = Path(url2pathname(urlparse(source["url"]).path)).resolve()
        return None if home in found.parents else Shadow(package, str(found), str(home))
    return None if found.parent == site else Shadow(package, str(found), str(site / package))
