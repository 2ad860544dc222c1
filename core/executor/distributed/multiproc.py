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
"""On one host, over all replicas."""


def open_group(config: EngineConfig, replica: int) -> tuple[str, WorkerGroup]:
    size = config.tensor_parallel_size * config.pipeline_parallel_size
    everyone = size * config.data_parallel_size
    if everyone > MAX_RANKS:
        raise ValueError(
            "tensor_parallel_size, pipeline_parallel_size and data_parallel_size together ask for "
            f"{everyone} processes, but one host takes at most {MAX_RANKS}; lower them"
        )
    device, count = first_usable(config.device, Plugin.count_devices)
    if count is not None and everyone > count:
        raise ValueError(
            "tensor_parallel_size, pipeline_parallel_size and data_parallel_size together ask for "
            f"{everyone} {device} devices, but this host has {count}; lower them, or use "
            'distributed_executor_backend="ray" on a cluster'
        )

    def seating() -> list[RankHandle]:
        pairs = [socket.socketpair() for _ in range(size)]
        rank_processes = [RankProcess(theirs) for _, theirs in pairs]
        common = Rank(
            size=size,
            stages=config.pipeline_parallel_size,
            rendezvous=rank_processes[0].rendezvous(None),
            local_size=everyone,
        )
        return [
            RankHandle(
                replace(common, index=index, local_index=replica * size + index), ours, rank_process
            )
            for index, ((ours, _), rank_process) in enumerate(
                zip(pairs, rank_processes, strict=True)
            )
        ]

    return device, WorkerGroup(config, device, seating)
