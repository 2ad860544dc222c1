"""Collectives as nodes of the compiled graph. Pipeline stages send through the host."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from core.plugin import Rank
from core.reference import TorchCommunicator
from core_plugin_neuron import groups, host
from core_plugin_neuron.native.runtime import DEVICE, Runtime


class NativeCommunicator(TorchCommunicator):
    """The process group starts the Neuron runtime, so nothing may use the device before this."""

    def __init__(self, rank: Rank) -> None:
        groups.prepare(rank)
        index, count = host.place_of(rank)
        # Without the first two, torch-neuronx looks the host's name up to find its neighbours.
        os.environ.update(
            LOCAL_RANK=str(index), LOCAL_WORLD_SIZE=str(count), MASTER_ADDR=groups.address(rank)
        )
        os.environ.pop(groups.ROOT, None)  # It then takes a free port, so that engines can coexist.
        Runtime()
        super().__init__(rank, f"cpu:gloo,{DEVICE}:{DEVICE}", capturable=True)

    def send(self, x: Tensor, rank: int) -> None:
        super().send(x.cpu(), rank)

    def receive(self, like: Tensor, rank: int) -> Tensor:
        return super().receive(torch.empty(like.shape, dtype=like.dtype), rank).to(like.device)
