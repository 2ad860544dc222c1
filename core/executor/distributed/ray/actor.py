"""The Ray actor that holds a rank's device. The rank is a process of its own, as it is locally."""

from __future__ import annotations

import os
from dataclasses import dataclass

import psutil
import ray

from core.errors import BackendError
from core.executor.discovery import find_plugin
from core.executor.distributed import tcp
from core.executor.distributed.ray import remote_rank, slots
from core.version import __version__


@dataclass(frozen=True)
class Placement:
    """Where Ray has placed an actor, and how to connect to it."""

    node: str
    address: str
    devices: tuple[str, ...]
    """The device ids that Ray has assigned, if Ray knows the resource as an accelerator."""
    slot: int | None
    """Otherwise the index of the device that the actor has claimed. None if it needs only CPUs."""
    control: tcp.Endpoint
    link: tcp.Endpoint


class RankActor:
    def open(self, device: str, versions: str, limits: dict[str, int]) -> Placement | BackendError:
        """`versions` are the driver's, and `limits` has the most ranks for each node's host."""
        # Errors are returned, since Ray would wrap a raised one.
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        try:
            plugin = find_plugin(device)
        except ValueError:
            return BackendError(
                f"The node {address} lacks the {device} plugin. The driver has {versions}; give "
                "pip the same folders, wheels or URLs on every node"
            )
        if (found := versions_of(plugin.distribution)) != versions:
            return BackendError(
                f"The node {address} has {found}, but the driver has {versions}; "
                "give pip the same folders, wheels or URLs on every node"
            )
        context = ray.get_runtime_context()
        node, slot = context.get_node_id(), None
        try:
            backend = plugin.load()
            plugin.probe(backend)
            resource = backend.ray_resource
            devices = tuple(context.get_accelerator_ids().get(resource, ()))
            if not devices and resource != "CPU":
                slot, self._claim = slots.claim(resource, limits[node])
        except BackendError as error:
            return type(error)(f"On the node {address}: {error}")

        self._listeners = tcp.Listener(address), tcp.Listener(address)
        control, link = (listener.endpoint for listener in self._listeners)
        return Placement(node, address, devices, slot, control, link)

    def serve(self) -> None:
        # Unless the node has a limit of its own, Ray sets this to 1 before every call.
        if "OMP_NUM_THREADS" not in psutil.Process().parent().environ():
            os.environ.pop("OMP_NUM_THREADS", None)
        remote_rank.serve(*self._listeners)


def versions_of(plugin_distribution: str) -> str:
    return f"core {__version__} and {plugin_distribution}"
