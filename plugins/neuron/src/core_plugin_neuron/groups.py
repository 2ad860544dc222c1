"""What the ranks of one model need on either path, before their runtimes meet."""

from __future__ import annotations

import logging
import os

from core.plugin import Rank
from core_plugin_neuron import host

log = logging.getLogger(__name__)

ROOT = "NEURON_RT_ROOT_COMM_ID"
PATIENCE = 3600
"""In seconds, where the runtime's own is 30. Core itself notices a rank that is lost or stuck."""


def prepare(rank: Rank) -> None:
    # Where a graph is compiled as it is launched, a collective waits for the slowest compiler.
    os.environ.setdefault("NEURON_RT_EXEC_TIMEOUT", str(PATIENCE))
    if rank.index == rank.group[0] and (doubt := _doubt(len(rank.group))):
        log.warning("%s. The runtime may refuse the graphs once they are compiled", doubt)


def address(rank: Rank) -> str:
    """The host of the runtimes' rendezvous."""
    return rank.hosts[0] if rank.hosts else "127.0.0.1"


def _doubt(size: int) -> str | None:
    """Collectives follow the links between chips, so not every set of cores can make a group."""
    chip, first = host.chip(), host.visible_cores()[0]
    unpaired = chip.pairs and chip.logical_cores == chip.cores  # AWS has no list for that.
    if chip.groups and not unpaired and size not in chip.groups:
        listed = ", ".join(map(str, chip.groups))
        return f"tensor_parallel_size is {size}, but AWS lists only {listed} for {chip.name}"
    if first % size:
        return (
            f"A group of {size} ranks starts at core {first}, which is no multiple of {size}; "
            f"choose other cores with {host.VISIBLE}"
        )
    return None
