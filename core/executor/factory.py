"""Choosing the executor: a worker in this process, local rank processes, or ranks on Ray."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from core.executor.discovery import Plugin, first_usable, open_device
from core.plugin import Backend, Rank, Worker

if TYPE_CHECKING:
    from core.config import EngineConfig


def open_worker(config: EngineConfig, replica: int = 0) -> tuple[str, Worker]:
    """The name of the device that was chosen, and a worker that takes the whole graph."""
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size * config.data_parallel_size
    if config.distributed_executor_backend == "external_launcher":
        if ranks > 1:
            raise ValueError(
                'distributed_executor_backend="external_launcher" runs a whole model in each '
                "process, so tensor_parallel_size, pipeline_parallel_size and data_parallel_size "
                'must be 1; lower them, or use "mp" from one process'
            )
        return first_usable(config.device, _start_on_local_rank)
    if config.distributed_executor_backend == "ray":
        if importlib.util.find_spec("ray") is None:
            raise ValueError(
                'distributed_executor_backend="ray" needs Ray; run `pip install ray`, '
                'or use "mp" for one host'
            )
        from core.executor.distributed.ray.executor import open_group
    elif config.distributed_executor_backend == "mp" or ranks > 1:
        from core.executor.distributed.multiproc import open_group
    else:
        return open_device(config.device)
    return open_group(config, replica)


def _start_on_local_rank(plugin: Plugin, backend: Backend) -> Worker:
    """The launcher owns this process's environment, so `Backend.environment` is not applied."""
    count, text = plugin.count_devices(backend), os.environ.get("LOCAL_RANK", "0")
    if count is None or count == 1:
        return plugin.start(backend)
    if not text.isdecimal() or (index := int(text)) >= count:
        raise ValueError(
            f"LOCAL_RANK is {text!r}, but this host has {count} {backend.name} devices; launch "
            f"at most {count} processes on it"
        )
    return plugin.start(backend, Rank(local_index=index, local_size=count))
