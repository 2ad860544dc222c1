"""The executor "mp": ranks are child processes of this one."""

from __future__ import annotations

import socket
from dataclasses import replace

from core.config import EngineConfig
from core.executor.discovery import Plugin, first_usable
from core.executor.distributed.rank_process import RankProcess
from core.executor.distributed.worker_group import RankHandle, WorkerGroup
from core.plugin import Rank

MAX_RANKS = 256
"""The most ranks on one host, over all replicas."""


def open_group(config: EngineConfig, replica: int) -> tuple[str, WorkerGroup]:
    size = config.tensor_parallel_size * config.pipeline_parallel_size
    total = size * config.data_parallel_size
    asked = "tensor_parallel_size, pipeline_parallel_size and data_parallel_size together ask for"
    if total > MAX_RANKS:
        raise ValueError(
            f"{asked} {total} processes, but one host takes at most {MAX_RANKS}; lower them"
        )
    device, count = first_usable(config.device, Plugin.count_devices)
    if count is not None and total > count:
        raise ValueError(
            f"{asked} {total} {device} devices, but this host has {count}; lower them, or use "
            'distributed_executor_backend="ray" on a cluster'
        )

    def create_handles() -> list[RankHandle]:
        ours, theirs = zip(*(socket.socketpair() for _ in range(size)), strict=True)
        processes = [RankProcess(link) for link in theirs]
        common = Rank(
            size=size,
            stages=config.pipeline_parallel_size,
            rendezvous=processes[0].rendezvous(None),
            local_size=total,
        )
        ranks = [replace(common, index=i, local_index=replica * size + i) for i in range(size)]
        return list(map(RankHandle, ranks, ours, processes))

    return device, WorkerGroup(config, device, create_handles)
