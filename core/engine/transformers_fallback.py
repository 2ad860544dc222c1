"""Finds a worker for the transformers fallback, which only a worker on torch can host."""

from __future__ import annotations

import logging

from core.config import EngineConfig
from core.executor.discovery import create_parts
from core.graph.ops import Transformers
from core.plugin import API_VERSION, Backend, Capabilities, Rank, Worker

log = logging.getLogger(__name__)


def fallback_worker(worker: Worker, config: EngineConfig) -> Worker:
    """`worker` if it can host the model. A native worker on the host is replaced by torch's."""
    lead = f"{config.model} runs through transformers"
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        raise ValueError(
            f"{lead}, and so on one device; leave out tensor_parallel_size and "
            "pipeline_parallel_size"
        )
    if config.batch_invariant:
        raise ValueError(
            f"{lead}, which cannot promise the same bits in any batch; leave out batch_invariant"
        )
    if config.quantization:
        raise ValueError(f"{lead}, whose weights core does not quantise; leave out quantization")
    if config.kv_cache_dtype != "auto":
        raise ValueError(f"{lead}, whose cache core does not quantise; leave out kv_cache_dtype")
    capabilities, where = worker.capabilities(), ""
    if Transformers.name not in capabilities.ops:
        on_this_host = config.distributed_executor_backend != "ray" and worker.memory().shared
        if capabilities.device != "cpu" or not on_this_host:
            raise ValueError(
                f"{lead}, which the {config.device} plugin's worker cannot host here; use another "
                "device or executor, or a model that core defines"
            )
        worker.close()
        worker, where = _on_plain_torch(config), f" and plain torch, not {config.device} kernels"
    log.warning("%s%s: that is slower than a model that core defines", lead, where)
    return worker


def _on_plain_torch(config: EngineConfig) -> Worker:
    from core.reference import TorchWorker

    defaults = Backend(name=config.device, api=API_VERSION)
    parts = create_parts(defaults, Rank(local_size=config.data_parallel_size))
    return TorchWorker(parts, Capabilities(dtypes=("float32", "bfloat16", "float16")))
