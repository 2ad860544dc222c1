"""`Backend`, with which a plugin declares its device to core."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pluggy

from core.plugin.parts import Rank

API_VERSION = 1
OLDEST_API_VERSION = 1

hookimpl = pluggy.HookimplMarker("core")


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A kind of device. Parts are named as "module:factory", and imported only when used."""

    name: str
    """The `device=` that selects this backend. The plugin's entry point has the same name."""
    api: int
    """The plugin API version that the plugin was written for. Write it as a literal number."""
    requires_core: str | None = None
    """The oldest version of core that the plugin runs on, such as "0.2.0"."""
    probe: Callable[[], str | None] = lambda: None
    """Returns None if the device is usable, else the reason. Must not initialise the device."""
    device_count: Callable[[], int | None] = lambda: None
    """Returns how many ranks this host has devices for, or None for any number. Called after
    `probe` and before any rank's `environment` is set. Must not initialise the device.
    """
    priority: int = 50
    """`device="auto"` tries the highest first, and breaks ties by name. The CPU has 0, so a
    backend below that is chosen only if nothing else is usable, and then with a warning.
    """
    worker: str = "core.reference:TorchWorker"
    """Creates the `Worker`, given the `Parts`."""
    attention: str | None = "core.reference:TorchAttention"
    """Creates the `AttentionBackend`. None suits a worker that has its own cache and attention."""
    generator: str = "core.plugin:PhiloxGenerator"
    communicator: str = "core.reference:TorchCommunicator"
    """Creates the `Communicator`, given the `Rank`."""
    environment: Callable[[Rank], Mapping[str, str]] = lambda rank: {}
    """Returns a rank's environment variables. Runs in its process, before `probe` and torch."""
    ray_resource: str = "CPU"
    """The name of the Ray resource for this device. Each rank reserves one unit."""
