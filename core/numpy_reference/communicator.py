"""Collectives on numpy arrays, over sockets."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.numpy_reference.rendezvous import connect_ranks, read_exactly
from core.plugin import BackendError, Rank

_LENGTH = struct.Struct("<Q")


class NumpyCommunicator:
    """A `Communicator` for numpy arrays of numbers. Only their bytes travel, unencrypted.

    The first rank of a group gathers, adds in the order of the ranks and sends the result back.
    So a sum is the same on every rank, and in any batch.

    Args:
        timeout: The seconds to wait for all ranks to arrive. Later waits have no limit, since a
            peer may be compiling, but end with a `BackendError` if it dies or closes.
    """

    def __init__(self, rank: Rank, timeout: float = 600) -> None:
        self._rank, self._links = rank, connect_ranks(rank, timeout)

    def all_reduce(self, x: NDArray[Any]) -> NDArray[Any]:
        if self._rank.index != self._rank.group[0]:
            return self._ask_first(x, x.shape)
        total = x.astype(np.promote_types(x.dtype, np.float32))
        for peer in self._rank.group[1:]:
            total += self._read(peer, x.shape, x.dtype)
        return self._share(total.astype(x.dtype, copy=False))

    def all_gather(self, x: NDArray[Any]) -> NDArray[Any]:
        first, *others = group = self._rank.group
        if self._rank.index != first:
            return self._ask_first(x, (*x.shape[:-1], x.shape[-1] * len(group)))
        shards = [x, *(self._read(peer, x.shape, x.dtype) for peer in others)]
        return self._share(np.concatenate(shards, -1))

    def send(self, x: NDArray[Any], rank: int) -> None:
        self._write(rank, x)

    def receive(self, like: NDArray[Any], rank: int) -> NDArray[Any]:
        return self._read(rank, like.shape, like.dtype)

    def close(self) -> None:
        links, self._links = self._links, {}
        for link in links.values():
            with link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # Even if a fork holds a copy.

    def _ask_first(self, x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        self._write(self._rank.group[0], x)
        return self._read(self._rank.group[0], shape, x.dtype)

    def _share(self, result: NDArray[Any]) -> NDArray[Any]:
        for peer in self._rank.group[1:]:
            self._write(peer, result)
        return result

    def _write(self, peer: int, x: NDArray[Any]) -> None:
        data = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        with self._link(peer) as link:
            link.sendall(_LENGTH.pack(len(data)))
            if len(data):
                link.sendall(data.data)

    def _read(self, peer: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        x = np.empty(shape, dtype)
        with self._link(peer) as link:
            (length,) = _LENGTH.unpack(read_exactly(link, bytearray(_LENGTH.size)))
            if length != x.nbytes:
                raise ConnectionError(f"it sent {length} bytes in place of {dtype} {shape}")
            read_exactly(link, x.reshape(-1).view(np.uint8).data)
        return x

    @contextlib.contextmanager
    def _link(self, peer: int) -> Iterator[socket.socket]:
        """A failure closes every link, so that no other rank goes on waiting for this one."""
        if peer not in self._links:
            why = "is not one of its peers" if self._links else "is closed"
            raise BackendError(f"Rank {self._rank.index}'s link to rank {peer} {why}")
        try:
            yield self._links[peer]
        except OSError as error:
            self.close()
            raise BackendError(f"Rank {self._rank.index} has lost rank {peer}: {error}") from error
