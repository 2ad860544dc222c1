"""Choosing the executor: a worker in this process, local rank processes, or ranks on Ray."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from core.executor.discovery import open_device
from core.plugin import Worker

if TYPE_CHECKING:
    from core.config import EngineConfig


def open_worker(config: EngineConfig, replica: int = 0) -> tuple[str, Worker]:
    """The name of the device that was chosen, and a worker that takes the whole graph."""
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size * config.data_parallel_size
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
