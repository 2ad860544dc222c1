"""Finding plugins. Each is imported on its own, so that a broken one harms no other."""

from __future__ import annotations

import contextlib
import logging
import operator
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import importlib_metadata
import pluggy

from core.errors import BackendError, suggestion
from core.plugin import API_VERSION, Backend, Parts, Rank, Worker
from core.plugin.backend import OLDEST_API_VERSION, Hooks

log = logging.getLogger(__name__)

NO_PLUGIN = "No device plugin is installed; in a clone of core, run: pip install ./plugins/cpu"

GROUP = "core.backends"

T = TypeVar("T")


class DeviceUnavailable(BackendError):
    """The plugin is sound, but its device or SDK is not on this machine."""


@dataclass(frozen=True)
class Plugin:
    """A device name and the entry points that claim it. Nothing has been imported yet."""

    name: str
    entry_points: tuple[importlib_metadata.EntryPoint, ...]

    @property
    def distribution(self) -> str:
        return " and ".join(
            f"{point.dist.name} {point.dist.version}" if point.dist else point.value
            for point in self.entry_points
        )

    def load(self) -> Backend:
        """Import the plugin's light module, and check what it declares."""
        if len(self.entry_points) > 1:
            raise BackendError(
                f"The device {self.name!r} is claimed by both {self.distribution}; uninstall one"
            )
        with self.blamed("be imported"):
            manager = pluggy.PluginManager("core")
            manager.add_hookspecs(Hooks)
            manager.register(self.entry_points[0].load())
            backend = manager.hook.core_backend()
        if not isinstance(backend, Backend) or backend.name != self.name:
            raise BackendError(
                f"{self} must have a core_backend hook, marked with core.plugin.hookimpl, that "
                f"returns Backend(name={self.name!r}, ...); it gave {backend!r}"
            )
        if backend.api not in range(OLDEST_API_VERSION, API_VERSION + 1):
            newer = isinstance(backend.api, int) and backend.api > API_VERSION
            raise BackendError(
                f"{self} is written for plugin API {backend.api!r}, but this core has API "
                f"{API_VERSION}; upgrade {'core' if newer else 'the plugin'}"
            )
        return backend

    def probe(self, backend: Backend) -> None:
        """Raises unless the device is there. It does not start the device."""
        with self.blamed("probe its device"):
            reason = backend.probe()
        if reason is not None:
            raise DeviceUnavailable(f"{self} cannot run here: {reason}")

    def count_devices(self, backend: Backend) -> int | None:
        """Probe the device, then count this host's. None means any number."""
        self.probe(backend)
        with self.blamed("count its devices"):
            count = backend.device_count()
            return None if count is None else operator.index(count)

    def start(self, backend: Backend, rank: Rank | None = None) -> Worker:
        """Probe the device, then make a worker, which holds no model yet."""
        self.probe(backend)
        with self.blamed("start"):
            return create_worker(backend, rank or Rank())

    def __str__(self) -> str:
        return f"The {self.name} plugin ({self.distribution})"

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise BackendError(
                f"{self} failed to {action}: {type(error).__name__}: {error}. Fix that cause, "
                "or reinstall or uninstall the plugin; `core doctor` shows the traceback"
            ) from error


def create_parts(backend: Backend, rank: Rank) -> Parts:
    return Parts(
        rank=rank,
        attention=_call(backend.attention),
        generator=_call(backend.generator),
        communicator=_call(backend.communicator, rank) if rank.size > 1 else None,
    )


def create_worker(backend: Backend, rank: Rank) -> Worker:
    factory = pkgutil.resolve_name(backend.worker)  # First, so that it can set up its device.
    worker: Worker = factory(create_parts(backend, rank))
    return worker


def _call(factory: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(factory)(*arguments)


def installed_plugins() -> dict[str, Plugin]:
    points = importlib_metadata.entry_points(group=GROUP)
    return {name: Plugin(name, tuple(points.select(name=name))) for name in sorted(points.names)}


def find_plugin(device: str) -> Plugin:
    plugins = installed_plugins()
    if device not in plugins:
        raise ValueError(
            f"No plugin for the device {device!r} is installed{suggestion(device, plugins)}. "
            f"Install the distribution core-plugin-{device} (core's own are in plugins/ of its "
            "repository), or use an installed device: "
            f"{', '.join(plugins) or 'there is none'}"
        )
    return plugins[device]


def by_preference(backend: Backend) -> tuple[int, str]:
    """The order in which `device="auto"` tries backends."""
    return -backend.priority, backend.name


def open_device(device: str) -> tuple[str, Worker]:
    """The name of the device that was chosen, and a worker on it."""
    return first_usable(device, Plugin.start)


def first_usable(device: str, attempt: Callable[[Plugin, Backend], T]) -> tuple[str, T]:
    """`attempt` on the named device; for "auto", on each until one raises no `BackendError`."""
    if device != "auto":
        plugin = find_plugin(device)
        return device, attempt(plugin, plugin.load())

    plugins, backends, failures = installed_plugins(), [], []
    for plugin in plugins.values():
        try:
            backends.append(plugin.load())
        except BackendError as error:
            failures.append(error)
    for backend in sorted(backends, key=by_preference):
        try:
            outcome = attempt(plugins[backend.name], backend)
        except BackendError as error:
            failures.append(error)
            continue
        for failure in failures:
            # One image may hold every plugin, so an absent device is news only if all of them are.
            expected = isinstance(failure, DeviceUnavailable) and backend.priority > 0
            level = logging.INFO if expected else logging.WARNING
            log.log(level, "Using the device %s. %s", backend.name, failure)
        log.info('device="auto" chose %s, out of %s', backend.name, ", ".join(plugins))
        return backend.name, outcome
    if failures:
        reasons = "\n".join(map(str, failures))
        raise BackendError(f"No device is usable.\n{reasons}") from failures[0]
    raise BackendError(NO_PLUGIN)
