"""Tracing a model's graphs. It happens again whenever weights are updated, so it logs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from core.config import EngineConfig
from core.graph.nodes import Graph
from core.loader.pooling.model import Pooling, PoolingModel
from core.loader.updates.tracing import Traced
from core.models import TOWERS
from core.models.base import Model
from core.models.transformers_config import Fallback
from core.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from core.models.vision import Vision

NO_IMAGES = "This model takes no images; give it only text"


class Graphs(NamedTuple):
    text: Graph
    pooling: Pooling | None = None
    vision: Vision | None = None
    images_refusal: str | None = NO_IMAGES
    lost_images: bool = False
    """Whether the model should take images, and cannot."""

    @property
    def parts(self) -> Traced:
        graphs = (self.text, self.vision.tower) if self.vision else (self.text,)
        return Traced(graphs, self.pooling.pooler if self.pooling else None)


Tracer = Callable[[Checkpoint], Graphs]


def pooling_tracer(model: PoolingModel) -> Tracer:
    return lambda checkpoint: Graphs(*model.trace(checkpoint))


def generator_tracer(
    model: Model | Fallback, settings: dict[str, Any], config: EngineConfig, has_towers: bool
) -> Tracer:
    """`has_towers` is false for a GGUF file. A model whose tower is unusable still takes text."""
    refusal = None
    if not isinstance(model, Model) or settings.get("model_type") not in TOWERS:
        refusal = NO_IMAGES
    elif not has_towers:
        refusal = "core reads no vision tower from GGUF files; use the original checkpoint"
    elif not config.max_images:
        option = "language_model_only" if config.language_model_only else "limit_mm_per_prompt"
        refusal = f"This model takes no images, since {option} turns them off"

    def trace(checkpoint: Checkpoint) -> Graphs:
        text = model.trace(checkpoint)
        if refusal:
            return Graphs(text, images_refusal=refusal)
        from core.loader.images.files import check_installed
        from core.models.vision.trace import trace_vision

        try:
            check_installed()
            length = config.max_model_len or model.context_length
            vision = trace_vision(text, settings, checkpoint, length, config.mm_processor_kwargs)
        except ValueError as error:
            reason = f"This model takes only text, since {error}"
            return Graphs(text, images_refusal=reason, lost_images=True)
        return Graphs(text, vision=vision, images_refusal=None)

    return trace
