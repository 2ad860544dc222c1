"""Loading a device or model plugin. Each is imported alone, so a broken one harms no other."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import importlib_metadata
import pluggy

from core.errors import BackendError
from core.utils.optional_torch import INSTALL_TORCH
from core.version import __version__

UPGRADE_CORE = (
    "upgrade core from its repository (`pip install .` in a newer clone), since the name on PyPI "
    "is another project's"
)
PLUGIN_API = ("core.plugin", "core.reference", "core.numpy_reference", "core.models")

hookspec = pluggy.HookspecMarker("core")


class Hooks:
    @hookspec(firstresult=True)
    def core_backend(self) -> object:
        """Return the `Backend` that describes the plugin's device."""

    @hookspec(firstresult=True)
    def core_model(self) -> object:
        """Return the `Model` subclass for the `model_type` that the entry point is named after."""


@dataclass(frozen=True)
class InstalledPlugin:
    """A name and the entry points that claim it. Nothing is imported until `call_hook`."""

    name: str
    entry_points: tuple[importlib_metadata.EntryPoint, ...]
    remedy: ClassVar[str] = "Fix that cause, reinstall the plugin from its source, or uninstall it"

    def __str__(self) -> str:
        return f"The {self.name} plugin ({self.distribution})"

    @property
    def distribution(self) -> str:
        return " and ".join(
            f"{point.dist.name} {point.dist.version}" if point.dist else point.value
            for point in self.entry_points
        )

    def call_hook(self, hook: str, kind: str) -> object:
        """Import the plugin and call one of `Hooks`. `kind` says what `name` is the name of."""
        if len(self.entry_points) > 1:
            raise BackendError(
                f"The {kind} {self.name!r} is claimed by both {self.distribution}; uninstall one"
            )
        with self.wrap_errors("be imported"):
            manager = pluggy.PluginManager("core")
            manager.add_hookspecs(Hooks)
            manager.register(self.entry_points[0].load())
            return getattr(manager.hook, hook)()

    def wrap_errors(self, action: str) -> contextlib.AbstractContextManager[None]:
        """Within it, any error becomes a `BackendError` that names the plugin and `action`."""
        return _blamed(self, action)


@contextlib.contextmanager
def _blamed(plugin: InstalledPlugin, action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        remedy = plugin.remedy
        if _is_missing_from_core(error):
            remedy = f"This core, {__version__}, may be too old for the plugin; {UPGRADE_CORE}"
        elif isinstance(error, ModuleNotFoundError) and error.name == "torch":
            is_said = INSTALL_TORCH in str(error)
            remedy = "Or use another device" if is_said else f"It needs torch; {INSTALL_TORCH}"
        raise BackendError(
            f"{plugin} failed to {action}: {type(error).__name__}: {error}. {remedy}"
        ) from error


def _is_missing_from_core(error: BaseException) -> bool:
    """Whether a plugin asked for a module, name or argument that this version of core lacks."""
    if isinstance(error, TypeError):
        call = re.match(r"(\w+)[\w.]*\(\) got an unexpected keyword argument", str(error))
        return call is not None and any(hasattr(sys.modules.get(m), call[1]) for m in PLUGIN_API)
    module = None
    if isinstance(error, ImportError):
        module = error.name
    elif isinstance(error, AttributeError):
        owner = error.obj
        module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    return module is not None and module.partition(".")[0] == "core"
