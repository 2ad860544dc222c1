"""Collectives as nodes of the compiled graph. Pipeline stages send through the host."""

from __future__ import annotations

import os
import socket
from typing import cast

import torch
from torch import Tensor

from core.plugin import Communicator, Rank
from core.reference import TorchCommunicator
from core_plugin_neuron import groups, host
from core_plugin_neuron.runtime import Xla


def create_communicator(rank: Rank) -> Communicator[Tensor]:
    gloo = TorchCommunicator(rank)
    if host.dry_run():  # XLA's CPU device has no collectives between processes.
        return gloo
    try:
        groups.prepare(rank)
        os.environ[groups.ROOT] = agree_on_root(rank, gloo)
        return NeuronCommunicator(rank, gloo, Xla())
    except BaseException:
        gloo.close()
        raise


def agree_on_root(rank: Rank, link: Communicator[Tensor]) -> str:
    """A free address for the runtimes' rendezvous. Engines would collide on the default port."""
    address = groups.address(rank)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    if rank.index == 0:
        with socket.create_server((address, 0), family=family) as listener:
            port = listener.getsockname()[1]
        for other in range(1, rank.size):
            link.send(torch.tensor([port]), other)
    else:
        port = int(link.receive(torch.tensor([0]), 0))
    return f"[{address}]:{port}" if family == socket.AF_INET6 else f"{address}:{port}"


class NeuronCommunicator:
    capturable = True

    def __init__(self, rank: Rank, link: Communicator[Tensor], xla: Xla) -> None:
        self._link, self._model = link, xla.model
        count = len(rank.group)
        self._groups = [list(range(first, first + count)) for first in range(0, rank.size, count)]
        devices = self._model.get_xla_supported_devices()
        self._model.set_replication(torch.device(devices[0]), devices)
        # A rank that believes itself alone gets its input back from a collective, and no error.
        place = xla.runtime.global_ordinal(), xla.runtime.world_size()
        if place != (rank.index, rank.size):
            raise RuntimeError(
                f"torch-xla takes rank {rank.index} of {rank.size} for rank {place[0]} of "
                f"{place[1]}; start core with plain python, not under torchrun or another launcher"
            )

    # With a pinned layout, torch-xla would gather by adding up padded copies.
    def all_reduce(self, x: Tensor) -> Tensor:
        return cast(Tensor, self._model.all_reduce("sum", x, groups=self._groups, pin_layout=False))

    def all_gather(self, x: Tensor) -> Tensor:
        return cast(Tensor, self._model.all_gather(x, -1, groups=self._groups, pin_layout=False))

    def send(self, x: Tensor, rank: int) -> None:
        self._link.send(x, rank)

    def receive(self, like: Tensor, rank: int) -> Tensor:
        return self._link.receive(like, rank)

    def barrier(self) -> None:
        """Wait on the host for the stage's other ranks, since a collective would give up."""
        self._link.all_reduce(torch.zeros(1))

    def close(self) -> None:
        self._link.close()
