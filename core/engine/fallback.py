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
from core.utils.optional_torch import INSTALL_TORCH, has_torch

log = logging.getLogger(__name__)


def worker_for(graph: Graph, worker: Worker, config: EngineConfig) -> Worker:
    """`worker` if it can run the model. A native worker on the host is replaced by torch's."""
    if fallback_op(graph):
        lead, faster = f"{config.model} runs through transformers", "a model that core defines"
    elif names := _ops_that_need_torch(graph, worker, config):
        lead = f"{config.model} runs through the reference of {', '.join(names)}"
        faster = "a model whose ops all have kernels"
    else:
        return worker  # If it lacks an op, the model is refused as it is loaded.
    if not has_torch():
        raise ValueError(f"{lead}, which needs torch; {INSTALL_TORCH}")
    _refuse_options(lead, config)
    capabilities, where = worker.capabilities(), ""
    if not (fallback_op(graph) and Transformers.name in capabilities.ops):
        on_this_host = config.distributed_executor_backend != "ray" and worker.memory().shared
        if capabilities.device != "cpu" or not on_this_host:
            raise ValueError(
                f"{lead}, which the {config.device} plugin's worker cannot host here; use another "
                f"device or executor, or {faster}"
            )
        if config.kv_cache_dtype != "auto":
            raise ValueError(
                f"{lead} and plain torch, in place of the {config.device} plugin's worker and its "
                "quantised caches; leave out kv_cache_dtype"
            )
        worker.close()
        worker, where = on_plain_torch(config), f" and plain torch, not {config.device} kernels"
    log.warning("%s%s: that is slower than %s", lead, where, faster)
    return worker


def _ops_that_need_torch(graph: Graph, worker: Worker, config: EngineConfig) -> list[str]:
    """The ops that the worker lacks, if plain torch could take its place and run all of them."""
    if config.tensor_parallel_size * config.pipeline_parallel_size > 1:
        return []
    capabilities = worker.capabilities()
    on_torch = replace(capabilities, runs_references=True)
    graph = simplify(graph, on_torch)
    return (
        [] if missing_ops(graph, on_torch) else [op.name for op in missing_ops(graph, capabilities)]
    )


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
    if config.rounding:
        raise ValueError(f"{lead}, whose weights core does not quantise; leave out quantization")


def on_plain_torch(config: EngineConfig) -> Worker:
    from core.reference import TorchWorker

    defaults = Backend(name=config.device, api=API_VERSION)
    parts = create_parts(defaults, Rank(local_size=config.data_parallel_size))
    return TorchWorker(parts, Capabilities(dtypes=("float32", "bfloat16", "float16")))
