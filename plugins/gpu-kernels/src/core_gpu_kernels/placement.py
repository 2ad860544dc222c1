"""Maps ranks to GPUs. A rank also sees its neighbours' GPUs, for peer-to-peer transfers."""

from __future__ import annotations

import os

from core.plugin import Rank


def _allotted(rank: Rank) -> list[str]:
    """The rank's devices in ascending order, since not every runtime keeps the order given."""
    return sorted(rank.devices, key=lambda name: (len(name), name))


def visible_devices(rank: Rank) -> str:
    """The devices that a cluster has allotted on this host; empty if there is no cluster."""
    return ",".join(_allotted(rank))


def device_index(rank: Rank) -> int:
    """The index of the rank's GPU among the visible ones."""
    if rank.devices:
        return _allotted(rank).index(rank.devices[rank.local_index])
    return rank.local_index


def unless_set(**variables: str) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in os.environ}


def nccl_environment(rank: Rank) -> dict[str, str]:
    """RCCL reads the same variables. Ranks that share a host listen on loopback alone."""
    return {} if rank.hosts else unless_set(NCCL_SOCKET_IFNAME="lo")
