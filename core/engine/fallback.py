"""Finds a worker for a model that needs torch: the transformers fallback, or an op's reference."""

from __future__ import annotations

import logging
from dataclasses import replace

from core.config import EngineConfig
from core.executor.discovery import create_parts
from core.executor.lowering import missing_ops, simplify
from core.graph.ops import Transformers
from core.models.transformers_config import fallback_op
from core.plugin import API_VERSION, Backend, Capabilities, Graph, Rank, Worker

log = logging.getLogger(__name__)


def worker_for(graph: Graph, worker: Worker, config: EngineConfig) -> Worker:
    """`worker` if it can run the model. A native worker on the host is replaced by torch's."""
    capabilities = worker.capabilities()
    if fallback_op(graph):
        lead, hosts = (
            f"{config.model} runs through transformers",
            Transformers.name in capabilities.ops,
        )
        slower = "a model that core defines"
    else:
        on_torch = replace(capabilities, runs_references=True)
        graph = simplify(graph, on_torch)
        missing = missing_ops(graph, capabilities)
        if not missing or missing_ops(graph, on_torch):
            return worker  # If it lacks an op, the model is refused as it is loaded.
        names = ", ".join(op.name for op in missing)
        lead, hosts = f"{config.model} runs through the reference of {names}", False
        slower = "a model whose ops all have kernels"
    _refuse_options(lead, config)
    where = ""
    if not hosts:
        on_this_host = config.distributed_executor_backend != "ray" and worker.memory().shared
        if capabilities.device != "cpu" or not on_this_host:
            raise ValueError(
                f"{lead}, which the {config.device} plugin's worker cannot host here; use another "
                f"device or executor, or {slower}"
            )
        worker.close()
        worker, where = _on_plain_torch(config), f" and plain torch, not {config.device} kernels"
    log.warning("%s%s: that is slower than %s", lead, where, slower)
    return worker


def _refuse_options(lead: str, config: EngineConfig) -> None:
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


def _on_plain_torch(config: EngineConfig) -> Worker:
    from core.reference import TorchWorker

    defaults = Backend(name=config.device, api=API_VERSION)
    parts = create_parts(defaults, Rank(local_size=config.data_parallel_size))
    return TorchWorker(parts, Capabilities(dtypes=("float32", "bfloat16", "float16")))
