"""Collectives through `torch.distributed`."""

from __future__ import annotations

import datetime
import functools
import ipaddress
import os
import socket
import urllib.parse
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from core.plugin import Communicator, Rank

# A rank may wait a long time for a peer that is compiling. The executor detects real hangs.
TIMEOUT = datetime.timedelta(days=1)
INTERFACE = "GLOO_SOCKET_IFNAME"
LOOPBACK = "127.0.0.1"


class TorchCommunicator:
    """Uses gloo through host memory, which suits any device. Another `backend` avoids the copy.

    Args:
        capturable: `TorchWorker` may capture `all_reduce` and `all_gather` with the other ops.
    """

    def __init__(self, rank: Rank, backend: str = "gloo", *, capturable: bool = False) -> None:
        self._through_host, self.capturable = backend == "gloo", capturable
        self.in_order = False
        """Whether to sum in rank order. `TorchWorker` sets it for `Settings.batch_invariant`."""
        if capturable and self._through_host:
            raise ValueError(
                "gloo copies through host memory, which cannot be captured; name the device's own "
                "backend, or leave capturable out"
            )
        # By default gloo listens on whatever address the hostname resolves to.
        if not rank.hosts:
            os.environ[INTERFACE] = _interface(LOOPBACK)
        elif not os.environ.get(INTERFACE):
            os.environ[INTERFACE] = _interface(rank.hosts[rank.index])
        distributed.init_process_group(
            backend, timeout=TIMEOUT, world_size=rank.size, rank=rank.index, **_rendezvous(rank)
        )
        self._count = len(rank.group)
        self.group: distributed.ProcessGroup | None = None
        """This pipeline stage's process group, or None if there is only one stage."""
        if rank.stages > 1:
            for first in range(0, rank.size, self._count):  # Each rank must make every group.
                group = distributed.new_group(list(range(first, first + self._count)), TIMEOUT)
                if first in rank.group:
                    self.group = group

    def all_reduce(self, x: Tensor) -> Tensor:
        # With three or more ranks, a library's summation order depends on the size of x.
        if self._through_host or (self.in_order and self._count > 2):
            return functools.reduce(torch.add, self._gather(x)).to(x.device, x.dtype)
        total = self._staged(x)
        distributed.all_reduce(total, group=self.group)
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.cat(self._gather(x), -1).to(x.device, x.dtype)

    def send(self, x: Tensor, rank: int) -> None:
        distributed.send(self._staged(x), rank)

    def receive(self, like: Tensor, rank: int) -> Tensor:
        blank = torch.empty(like.shape, dtype=like.dtype) if self._through_host else like
        received = self._staged(blank)
        distributed.recv(received, rank)
        return received.to(like.device, like.dtype)

    def close(self) -> None:
        if not distributed.is_initialized():
            return
        # Gloo's threads need the GIL to free their last tensors. torch 2.1 holds the GIL while it
        # destroys a group, but releases it to destroy a backend, so drop the backend last.
        gloo = self._gloo() if self._through_host else None
        self.group = None
        distributed.destroy_process_group()
        del gloo

    def _gloo(self) -> object:
        """The backend of the one group that runs collectives."""
        group: Any = self.group or distributed.group.WORLD
        return group._get_backend(torch.device("cpu"))

    def _gather(self, x: Tensor) -> list[Tensor]:
        """Each rank's `x`, in the order of the group."""
        own = self._staged(x)
        shards = [torch.empty_like(own) for _ in range(self._count)]
        distributed.all_gather(shards, own, group=self.group)
        return shards

    def _staged(self, x: Tensor) -> Tensor:
        """A contiguous copy of `x` for the backend. gloo gets float32: old gloo lacks bfloat16."""
        if self._through_host:
            x = x.cpu().float() if x.is_floating_point() else x.cpu()
        return x.clone(memory_format=torch.contiguous_format)


def self_test(comm: Communicator[Tensor], rank: Rank, dtype: torch.dtype, device: str) -> None:
    """Exercise each link of this rank, so that a broken one fails before the weights are loaded."""

    def filled(value: int) -> Tensor:
        return torch.full((1, 8), value, dtype=dtype).to(device)

    def check(name: str, result: Tensor, wanted: int) -> None:
        if (found := result.cpu().flatten().tolist()) != [wanted] * 8:
            raise RuntimeError(
                f"On rank {rank.index}, a trial of {name} gave {found} instead of {wanted}s, so "
                "the ranks cannot work together; `core conformance` tests the communicator"
            )

    count = len(rank.group)
    if count > 1:
        check("all_reduce", comm.all_reduce(filled(1)), count)
    if rank.index >= count:
        check("receive", comm.receive(filled(0), rank.index - count), 1)
    if rank.index + count < rank.size:
        comm.send(filled(1), rank.index + count)


def _interface(address: str) -> str:
    wanted = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            return str(name)
    raise ValueError(
        f"No network interface here has the address {address}; "
        f"set {INTERFACE} to the one that reaches the other hosts"
    )


def _rendezvous(rank: Rank) -> dict[str, Any]:
    """Arguments of `init_process_group`. Unless given a socket, torch listens on all interfaces."""
    url = urllib.parse.urlsplit(rank.rendezvous)
    if url.scheme != "tcp":
        return {"init_method": rank.rendezvous}
    host, port, listener = url.hostname or "", url.port or 0, None
    if rank.index == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach()
    store = distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, rank.size, rank.index == 0, TIMEOUT, master_listen_fd=listener
    )
    return {"store": store}
