"""The communicator: it sets up the native links, which a step then uses without Python."""

from __future__ import annotations

import ctypes
import sys

import numpy as np
from numpy.typing import NDArray

from core.plugin import Rank, host_cores
from core_plugin_cpu import native
from core_plugin_cpu.native import PANEL, Collective
from core_plugin_cpu.rendezvous import Rendezvous

Floats = NDArray[np.float32]


class CpuCommunicator:
    """Collectives on float32 matrices: shared memory within a host, and gloo between hosts."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._rendezvous, self._gloo = rank, None, None
        hosts = rank.hosts or ("",) * rank.size
        local = [i for i, host in enumerate(hosts) if host == hosts[rank.index]]
        if sys.platform != "linux":
            local = []
        if len(local) < rank.size:
            from core_plugin_cpu.gloo import Gloo  # Imported late: it loads torch.

            self._gloo = Gloo(rank)
        peers = (native.Peer * rank.size)()
        if local:
            each = native.library().cpu_mailbox_bytes()
            name, local_rank = f"{rank.rendezvous} {local[0]}", local.index(rank.index)
            self._rendezvous = Rendezvous(name, local_rank, len(local), each * len(local))
            start = ctypes.addressof(ctypes.c_char.from_buffer(self._rendezvous.memory))
            for i, (peer, pipe) in enumerate(zip(local, self._rendezvous.lifelines, strict=True)):
                peers[peer] = native.Peer(start + i * each, pipe.fileno())
        # Spinning on a shared core would delay the very rank that this one waits for.
        spins = max(rank.local_size, len(local)) <= host_cores()
        remote = self._gloo.exchange if self._gloo else None
        self._links: native.Links | None = native.Links(
            peers, rank, spins, remote, self._rendezvous
        )

    @property
    def links(self) -> native.Links:
        assert self._links is not None, "The communicator is closed"
        return self._links

    def all_reduce(self, x: Floats) -> Floats:
        return self._exchange(Collective.ALL_REDUCE, x, x.shape[1])

    def all_gather(self, x: Floats) -> Floats:
        return self._exchange(Collective.ALL_GATHER, x, x.shape[1] * len(self._rank.group))

    def send(self, x: Floats, rank: int) -> None:
        assert rank == self._rank.index + len(self._rank.group), "Only the next stage is linked"
        self._exchange(Collective.SEND, x, 0)

    def receive(self, like: Floats, rank: int) -> Floats:
        assert rank == self._rank.index - len(self._rank.group), "Only the stage before is linked"
        return self._exchange(Collective.RECEIVE, like, like.shape[1])

    def check_links(self) -> None:
        """Send test data over each link that this rank will use."""
        rank, count, ones = self._rank, len(self._rank.group), np.ones((1, 8), np.float32)
        total = self.all_reduce(ones)
        if rank.index >= count:
            total += self.receive(ones, rank.index - count) - ones
        if rank.index + count < rank.size:
            self.send(ones, rank.index + count)
        if (total != count).any():
            raise RuntimeError(
                f"On rank {rank.index}, a trial of the links gave {total[0].tolist()} instead of "
                f"{count}s; install the same version of the CPU plugin on every host"
            )

    def close(self) -> None:
        if self._rendezvous is not None:
            self._rendezvous.leave()
        if self._gloo is not None:
            self._gloo.close()
        self._links = self._rendezvous = self._gloo = None

    def _exchange(self, kind: Collective, x: Floats, width: int) -> Floats:
        x = np.ascontiguousarray(x, np.float32)
        out = np.empty((len(x), -(-width // PANEL) * PANEL), np.float32)
        self.links.call(
            "cpu_exchange", kind, len(x), x.ctypes.data, x.shape[1], out.ctypes.data, width
        )
        return out[:, :width]
