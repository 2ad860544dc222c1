"""Finding device plugins, choosing one, and creating its worker."""

from __future__ import annotations

import logging
import operator
import os
import pkgutil
from collections.abc import Callable
from typing import TypeVar

import importlib_metadata

from core.errors import BackendError, suggestion
from core.executor import rank_state
from core.plugin import API_VERSION, Backend, Parts, Rank, Worker
from core.plugin.backend import OLDEST_API_VERSION
from core.utils.entry_points import InstalledPlugin

log = logging.getLogger(__name__)

NO_PLUGIN = "No device plugin is installed; in a clone of core, run: pip install ./plugins/cpu"

GROUP = "core.backends"
PIN = "CORE_DEVICE"

T = TypeVar("T")


class DeviceUnavailable(BackendError):
    """The plugin is sound, but its device or SDK is not on this machine."""


class Plugin(InstalledPlugin):
    """A device plugin."""

    remedy = f"{InstalledPlugin.remedy}; `core doctor` shows the traceback"

    def load(self) -> Backend:
        """Import the plugin's entry module, and check the `Backend` that it declares."""
        backend = self.call_hook("core_backend", "device")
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
        """Raise `DeviceUnavailable` if the device is absent. Does not initialise the device."""
        with self.wrap_errors("probe its device"):
            reason = backend.probe()
        if reason is not None:
            raise DeviceUnavailable(f"{self} cannot run here: {reason}")

    def count_devices(self, backend: Backend) -> int | None:
        """Probe the device, then count how many this host has. None means any number."""
        self.probe(backend)
        with self.wrap_errors("count its devices"):
            count = backend.device_count()
            return None if count is None else operator.index(count)

    def start(self, backend: Backend, rank: Rank | None = None) -> Worker:
        """Probe the device, then make a worker, which holds no model yet."""
        self.probe(backend)
        with self.wrap_errors("start"):
            return create_worker(backend, rank or Rank())


def create_parts(backend: Backend, rank: Rank) -> Parts:
    return Parts(
        rank=rank,
        attention=pkgutil.resolve_name(backend.attention)(),
        generator=pkgutil.resolve_name(backend.generator)(),
        communicator=rank_state.connect(backend.communicator, rank) if rank.size > 1 else None,
    )


def create_worker(backend: Backend, rank: Rank) -> Worker:
    factory = pkgutil.resolve_name(backend.worker)  # First, so that it can set up its device.
    worker: Worker = factory(create_parts(backend, rank))
    return worker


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


def pinned_device() -> str | None:
    """The one device that the environment allows, if it names one."""
    name = os.environ.get(PIN, "").strip()
    return None if name in ("", "auto") else name


def first_usable(device: str, attempt: Callable[[Plugin, Backend], T]) -> tuple[str, T]:
    """Call `attempt` on the device; for "auto", on each until one raises no `BackendError`."""
    if pinned := pinned_device():
        if device not in ("auto", pinned):
            raise ValueError(
                f"device={device!r} contradicts {PIN}={pinned}; leave out one, or make them agree"
            )
        try:
            plugin = find_plugin(pinned)
        except ValueError as error:
            raise ValueError(f"{PIN} is {pinned}. {error}") from None
        try:
            return pinned, attempt(plugin, plugin.load())
        except DeviceUnavailable as error:
            raise DeviceUnavailable(f"{PIN} is {pinned}, but {error}") from None
    if device != "auto":
        plugin = find_plugin(device)
        return device, attempt(plugin, plugin.load())

    plugins, backends = installed_plugins(), []
    failures: dict[str, BackendError] = {}
    for plugin in plugins.values():
        try:
            backends.append(plugin.load())
        except BackendError as error:
            failures[plugin.name] = error
    for backend in sorted(backends, key=by_preference):
        try:
            outcome = attempt(plugins[backend.name], backend)
        except BackendError as error:
            failures[backend.name] = error
        else:
            _log_choice(backend, failures)
            return backend.name, outcome
    if errors := list(failures.values()):
        reasons = "\n".join(map(str, errors))
        raise BackendError(f"No device is usable.\n{reasons}") from errors[0]
    raise BackendError(NO_PLUGIN)


def _log_choice(backend: Backend, failures: dict[str, BackendError]) -> None:
    absent = [name for name, error in failures.items() if isinstance(error, DeviceUnavailable)]
    for name, error in failures.items():
        level = logging.DEBUG if name in absent else logging.WARNING
        log.log(level, "Using the device %s. %s", backend.name, error)
    # One image may hold every plugin, so absent devices merit a warning only if the CPU is left.
    level = logging.WARNING if absent and backend.priority <= 0 else logging.INFO
    note = f"; unavailable: {', '.join(absent)} (`core doctor` says why)" if absent else ""
    log.log(level, "Chose the device %s%s", backend.name, note)
