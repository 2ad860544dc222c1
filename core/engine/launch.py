"""Starts an engine from its configuration: opens the device, loads the model, sizes the cache."""

from __future__ import annotations

from core.config import EngineConfig
from core.engine.engine import Engine
from core.engine.fallback import worker_for
from core.engine.pace import Pace
from core.engine.spec_decode.setup import make_speculator, with_draft_model
from core.executor.factory import open_worker
from core.executor.model_runner import ModelRunner
from core.graph.nodes import Graph
from core.graph.ops import Experts, RoutedExperts, Transformers
from core.loader.model_info import ModelInfo, load_model_info
from core.weights.progress import loading


def launch(
    config: EngineConfig, replica: int = 0, *, interactive: bool = False
) -> tuple[str, ModelInfo, Engine]:
    """Also returns the device's name. `interactive` caps steps, for a low inter-token latency."""
    device, worker = open_worker(config, replica)
    config = config.model_copy(update={"device": device})
    try:
        model = load_model_info(config)
        worker = worker_for(model.graph, worker, config)
        worker = with_draft_model(worker, model, config)
    except BaseException:
        worker.close()
        raise
    with loading(sum(weight.size for weight in model.graph.weights)):
        runner = ModelRunner(worker, model.graph, config, model.max_model_len)
    shorten = interactive and config.max_num_batched_tokens is None
    caching, speculator = config.enable_prefix_caching, make_speculator(runner, model, config)
    pace = Pace() if shorten and _can_pace(runner, model.graph) else None
    try:
        model.files.check_unchanged()
        return device, model, Engine(runner, caching, shorten, speculator, pace)
    except BaseException:
        runner.close()
        raise
    finally:
        del worker, runner, speculator  # A library may keep this frame, and so the device's memory.


def _can_pace(runner: ModelRunner, graph: Graph) -> bool:
    """Whether steps can be timed, and the shortest shows what every step costs.

    A step of few tokens reads few experts, and a model in transformers may have them. A static
    shape pads a smaller step again.
    """
    sparse = any(isinstance(n.op, Experts | RoutedExperts | Transformers) for n in graph.nodes)
    return not (sparse or runner.overlaps or runner.settings.shapes)
