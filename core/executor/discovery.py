"""Finding device plugins, choosing one, and creating its worker."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import importlib_metadata

from core.errors import BackendError, suggestion
from core.executor import rank_state
from core.executor.closing import OpenParts
from core.plugin import API_VERSION, Backend, Parts, Rank, Worker
from core.plugin.backend import OLDEST_API_VERSION
from core.utils.entry_points import UPGRADE_CORE, InstalledPlugin
from core.utils.optional_torch import INSTALL_TORCH, has_torch
from core.version import __version__

log = logging.getLogger(__name__)

NO_PLUGIN = "No device plugin is installed; in a clone of core, run: pip install ./plugins/cpu"

GROUP = "core.backends"
PIN = "CORE_DEVICE"
RELEASE = re.compile(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", re.ASCII)
WITHOUT_TORCH = {
    "worker": "have the plugin name a worker of its own",
    "attention": "have the plugin declare attention=None if its worker needs no such part",
    "communicator": "leave out tensor_parallel_size and pipeline_parallel_size",
}
"""For each part whose default is on torch, how to do without."""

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
        self._check_versions(backend)
        if not isinstance(backend.priority, int | float):
            raise BackendError(f"{self} has priority={backend.priority!r}, which is not a number")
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

    def start(
        self, backend: Backend, rank: Rank | None = None, later: contextlib.ExitStack | None = None
    ) -> Worker:
        """Probe the device, then make a worker, which holds no model yet. See `create_worker`."""
        rank = rank or Rank()
        self.probe(backend)
        self._check_torch(backend, rank)
        with self.wrap_errors("start"):
            return create_worker(backend, rank, later)

    def _check_versions(self, backend: Backend) -> None:
        if (least := backend.requires_core) is not None:
            if not (isinstance(least, str) and RELEASE.fullmatch(least)):
                raise BackendError(
                    f"{self} has requires_core={least!r}; it must be the oldest version of core "
                    f'that the plugin runs on, as a string like "{__version__}"'
                )
            if _release(least) > _release(__version__):
                raise BackendError(
                    f"{self} needs core {least} or later, but this is core {__version__}; "
                    f"{UPGRADE_CORE}, or use an older release of the plugin"
                )
        if backend.api not in range(OLDEST_API_VERSION, API_VERSION + 1):
            newer = isinstance(backend.api, int) and backend.api > API_VERSION
            raise BackendError(
                f"{self} is written for plugin API {backend.api!r}, but this core has API "
                f"{API_VERSION}; {UPGRADE_CORE if newer else 'upgrade the plugin from its source'}"
            )

    def _check_torch(self, backend: Backend, rank: Rank) -> None:
        for part, remedy in WITHOUT_TORCH.items():
            factory, is_used = getattr(backend, part), part != "communicator" or rank.size > 1
            on_torch = is_used and str(factory).startswith("core.reference:")
            if on_torch and not has_torch():
                raise DeviceUnavailable(
                    f"{self} cannot run here: its {part} is {factory}, which needs torch; "
                    f"{INSTALL_TORCH}; or {remedy}"
                )


def _release(version: str) -> tuple[int, ...]:
    """The three numbers that a version begins with, so that 0.3.0.dev1 counts as 0.3."""
    numbers = RELEASE.match(version)
    assert numbers is not None
    return tuple(map(int, numbers.groups("0")))


def create_parts(backend: Backend, rank: Rank, opened: OpenParts | None = None) -> Parts:
    """`opened` takes on closing them. Without it, that is left to the caller."""
    add = (opened or OpenParts()).add
    return Parts(
        rank=rank,
        attention=add(pkgutil.resolve_name(backend.attention)()) if backend.attention else None,
        generator=add(pkgutil.resolve_name(backend.generator)()),
        communicator=add(rank_state.connect(backend.communicator, rank)) if rank.size > 1 else None,
    )


def create_worker(
    backend: Backend, rank: Rank, later: contextlib.ExitStack | None = None
) -> Worker:
    """A worker whose `close` also closes its parts.

    If it cannot be made, the parts that were made are closed: at once, or else as `later` closes.
    """
    factory = pkgutil.resolve_name(backend.worker)  # First, so that it can set up its device.
    opened = OpenParts()
    try:
        return opened.closed_after(factory(create_parts(backend, rank, opened)))
    except BaseException:
        if later is None:
            opened.abandon()
        else:
            later.callback(opened.abandon)
        raise


def installed_plugins() -> dict[str, Plugin]:
    points = importlib_metadata.entry_points(group=GROUP)
    return {name: Plugin(name, tuple(points.select(name=name))) for name in sorted(points.names)}


def find_plugin(device: str) -> Plugin:
    plugins = installed_plugins()
    if device not in plugins:
        raise ValueError(
            f"No plugin for the device {device!r} is installed{suggestion(device, plugins)}. "
            "Give pip the plugin's folder or its maker's URL (core's own are in plugins/ of its "
            "repository, as in `pip install ./plugins/cpu`), or use an installed device: "
            f"{', '.join(plugins) or 'there is none'}"
        )
    return plugins[device]


def preference(name: str, priority: int) -> tuple[int, str]:
    """The key of the order in which `device="auto"` tries devices."""
    return -priority, name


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
    backends.sort(key=lambda backend: preference(backend.name, backend.priority))
    for place, backend in enumerate(backends):
        try:
            outcome = attempt(plugins[backend.name], backend)
        except BackendError as error:
            failures[backend.name] = error
        else:
            rest = backends[place + 1 :]
            rivals = [other for other in rest if _is_rival(plugins[other.name], other, failures)]
            _log_choice(backend, rivals, failures)
            return backend.name, outcome
    if errors := list(failures.values()):
        reasons = "\n".join(map(str, errors))
        raise BackendError(f"No device is usable.\n{reasons}") from errors[0]
    raise BackendError(NO_PLUGIN)


def _is_rival(plugin: Plugin, backend: Backend, failures: dict[str, BackendError]) -> bool:
    """Whether a device that was not tried could have served. Adds to `failures` if it is broken.

    One that ranks below the CPU is not probed, so that it can neither slow nor harm a start there.
    """
    try:
        if backend.priority >= 0:
            plugin.probe(backend)
    except BackendError as error:
        if not isinstance(error, DeviceUnavailable):
            failures[backend.name] = error
        return False
    return True


def _log_choice(
    backend: Backend, rivals: Sequence[Backend], failures: dict[str, BackendError]
) -> None:
    """Warn of a choice that the user may not expect."""
    absent = [name for name, error in failures.items() if isinstance(error, DeviceUnavailable)]
    for name, error in failures.items():
        level = logging.DEBUG if name in absent else logging.WARNING
        log.log(level, "Using the device %s. %s", backend.name, error)
    message = f"Chose the device {backend.name}"
    if rivals:
        message += f" over {', '.join(rival.name for rival in rivals)} (set device= to choose)"
    if backend.priority < 0:
        message += ", as a last resort: its priority is below the CPU's"
    if absent:
        message += f"; unavailable: {', '.join(absent)} (`core doctor` says why)"
    if backend.priority <= 0:
        # One image may hold every plugin, so absent devices merit a warning only here.
        is_expected = backend.priority == 0 and not (absent or rivals)
    else:
        # Hardware is expected to win over the CPU. A backend that counts no devices may have none.
        is_hardware = backend.device_count is not Backend.device_count
        is_expected = all(is_hardware and rival.priority == 0 for rival in rivals)
    log.log(logging.INFO if is_expected else logging.WARNING, "%s", message)
