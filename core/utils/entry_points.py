"""Loading a device or model plugin. Each is imported alone, so a broken one harms no other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import importlib_metadata
import pluggy

from core.errors import BackendError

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
    remedy: ClassVar[str] = "Fix that cause, or reinstall or uninstall the plugin"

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

    @contextlib.contextmanager
    def wrap_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise BackendError(
                f"{self} failed to {action}: {type(error).__name__}: {error}. {self.remedy}"
            ) from error
