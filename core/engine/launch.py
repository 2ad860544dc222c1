"""Starts an engine from its configuration: opens the device, loads the model, sizes the cache."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from core.config import EngineConfig
from core.engine.adapter_turns import AdapterTurns
from core.engine.engine import Engine
from core.engine.fallback import on_plain_torch, worker_for
from core.engine.image_encoder import ImageEncoder
from core.engine.pace import Pace
from core.engine.pooling.engine import PoolingEngine
from core.engine.spec_decode.setup import draft_for, make_speculator
from core.errors import BackendError, TooLittleMemory
from core.executor.factory import open_worker
from core.executor.model_runner import ModelRunner
from core.executor.tower import Tower, why_no_images, with_room_for
from core.graph.lora import AS_MODEL, AdapterSlots, with_adapter_slots
from core.graph.nodes import Graph
from core.graph.ops import Experts, RoutedExperts, Transformers
from core.loader.model_info import ModelInfo, load_model_info
from core.plugin import Worker
from core.weights.progress import loading

if TYPE_CHECKING:
    from core.loader.adapters import Adapter

log = logging.getLogger(__name__)


def launch(
    config: EngineConfig, replica: int = 0, *, interactive: bool = False
) -> tuple[str, ModelInfo, Engine]:
    """Also returns the device's name. `interactive` caps steps, for a low inter-token latency."""
    device, worker = open_worker(config, replica)
    config = config.model_copy(update={"device": device})

    def new_worker() -> Worker:
        return open_worker(config, replica)[1]

    try:
        model = load_model_info(config)
        if (vision := model.vision) and (
            reason := why_no_images(worker.capabilities(), vision.decoder, vision.tower, config)
        ):
            model = _for_text(model, reason)
        try:
            return device, model, _start(worker, new_worker, model, config, interactive)
        except TooLittleMemory as error:
            if model.vision is None:
                raise
            reason = f"its vision tower does not fit beside it ({error})"
            if not model.vision.model.has_one_size:
                reason += "; it needs less with a lower max_model_len or mm_processor_kwargs size"
            model = _for_text(model, reason)
        worker = new_worker()
        return device, model, _start(worker, new_worker, model, config, interactive)
    except BaseException:
        worker.close()
        raise
    finally:
        del worker  # A library may keep this frame, and so the device's memory.


def _for_text(model: ModelInfo, reason: str) -> ModelInfo:
    refusal = f"This model takes only text here, since {reason}"
    log.warning("%s", refusal)
    return replace(model, vision=None, images_refusal=refusal)


def _start(
    given: Worker,
    new_worker: Callable[[], Worker],
    model: ModelInfo,
    config: EngineConfig,
    interactive: bool,
) -> Engine:
    if vision := model.vision:
        config = with_room_for(vision.unbroken_tokens, config, given.capabilities())
    graph, slots = _with_slots(vision.decoder if vision else model.graph, model, config)
    tower = Tower(vision.tower, vision.max_rows, vision.min_rows) if vision else None
    weights = [*model.graph.weights, *(tower.graph.weights if tower else ())]
    worker, runner = worker_for(graph, given, config), None
    try:
        draft = draft_for(worker, model, config)
        again = new_worker if worker is given else lambda: on_plain_torch(config)
        with loading(sum(weight.size for weight in weights)):
            runner = ModelRunner(
                *(worker, graph, config, model.max_model_len),
                draft=draft,
                tower=tower,
                new_worker=again,
                logits_only=model.pooling is not None,
            )
        model.files.check_unchanged()
        return _engine(runner, model, slots, config, interactive)
    except BaseException:
        (runner or worker).close()
        raise
    finally:
        del given, worker, runner  # As in `launch`.


def _with_slots(
    graph: Graph, model: ModelInfo, config: EngineConfig
) -> tuple[Graph, AdapterSlots | None]:
    if not config.enable_lora:
        return graph, None
    if model.pooling:
        raise ValueError(f"enable_lora is for generating, and this model pools; {AS_MODEL}")
    targets = config.lora_target_modules
    return with_adapter_slots(graph, config.max_loras, config.max_lora_rank, targets)


def _engine(
    runner: ModelRunner,
    model: ModelInfo,
    slots: AdapterSlots | None,
    config: EngineConfig,
    interactive: bool,
) -> Engine:
    caching, tokens = config.enable_prefix_caching, config.max_num_batched_tokens
    if model.pooling:
        tokens = tokens or runner.capabilities.default_max_num_batched_tokens
        return PoolingEngine(runner, model.graph, model.pooling.pooler, caching, tokens)
    shorten = interactive and tokens is None
    pace = Pace() if shorten and _can_pace(runner, model.graph) else None
    adapters = _adapter_turns(runner, slots, config) if slots else None
    images = None
    if model.vision:  # The other half of the memory for images holds their pixels.
        cache_bytes = int(config.mm_processor_cache_gb * 2**30 / 2)
        step_tokens = runner.settings.max_num_batched_tokens
        images = ImageEncoder(model.vision, runner.encode, cache_bytes, step_tokens)
    speculator = make_speculator(runner, model, config)
    return Engine(runner, caching, shorten, speculator, pace, adapters, images)


def _adapter_turns(runner: ModelRunner, slots: AdapterSlots, config: EngineConfig) -> AdapterTurns:
    if not runner.updates_in_place:
        raise ValueError(
            f"enable_lora needs a worker with update_weights, which the {config.device} plugin's "
            f"lacks; {AS_MODEL}"
        )

    def load(adapter: Adapter, slot: int) -> None:
        changes = slots.changes(adapter, slot)
        lost = BackendError(f"The KV cache was lost as the adapter {adapter.name!r} was loaded")
        try:
            # After an interrupted swap this loads the model again. The cache is empty by then.
            runner.replace_weights({})
            if not runner.replace_weights(changes):
                raise lost
        except ValueError as error:  # It concerns every request, unlike a file that is gone.
            raise lost from error

    return AdapterTurns(config.max_loras, load)


def _can_pace(runner: ModelRunner, graph: Graph) -> bool:
    """Whether steps can be timed, and the shortest shows what every step costs.

    A step of few tokens reads few experts, and a model in transformers may have them. A static
    shape pads a smaller step again.
    """
    sparse = any(isinstance(n.op, Experts | RoutedExperts | Transformers) for n in graph.nodes)
    return not (sparse or runner.overlaps or runner.settings.shapes)
