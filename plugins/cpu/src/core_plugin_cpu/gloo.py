"""The gloo transport, which the native links call to reach ranks on other hosts."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from core.plugin import Rank
from core.reference import TorchCommunicator
from core_plugin_cpu.native import Collective


class Gloo:
    def __init__(self, rank: Rank) -> None:
        torch.set_num_threads(1)  # Torch only copies; more threads would spin on our cores.
        self._rank, self._communicator = rank, TorchCommunicator(rank)

    def exchange(self, kind: int, outgoing: Any, incoming: Any, rows: int, columns: int) -> None:
        def at(pointer: Any, width: int) -> torch.Tensor:
            return torch.from_numpy(np.ctypeslib.as_array(pointer, (rows, width)))

        index, count, gloo = self._rank.index, len(self._rank.group), self._communicator
        if kind == Collective.SEND:
            gloo.send(at(outgoing, columns), index + count)
        elif kind == Collective.RECEIVE:
            target = at(incoming, columns)
            target.copy_(gloo.receive(target, index - count))
        else:  # All-reduce also gathers: the native code then sums in rank order.
            at(incoming, count * columns).copy_(gloo.all_gather(at(outgoing, columns)))

    def close(self) -> None:
        self._communicator.close()
