"""Tracing a checkpoint's tower, and the decoder that takes its output."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from core.graph.nodes import Graph
from core.models import TOWERS
from core.models.vision import blocks
from core.models.vision.base import Vision, VisionModel
from core.models.vision.decoder import embeddings, with_features
from core.utils.validation import explain
from core.weights.checkpoint import Checkpoint


def trace_vision(
    text: Graph,
    settings: dict[str, Any],
    checkpoint: Checkpoint,
    max_model_len: int,
    processor_kwargs: Mapping[str, Any] | None = None,
) -> Vision:
    """`text` is the decoder's graph, and `settings` is the resolved config of one of `TOWERS`.

    A `ValueError` says why the model cannot take images. It can still take text.
    """
    family: type[VisionModel] = pkgutil.resolve_name(TOWERS[settings["model_type"]])
    prefix = blocks.module(checkpoint, family.module).prefix
    if checkpoint.tensors and not any(name.startswith(prefix) for name in checkpoint.tensors):
        raise ValueError("its checkpoint has no weights for the vision tower")
    try:
        model = family.model_validate(settings)
    except ValidationError as error:
        raise ValueError(f"core cannot run its vision tower: {explain(error)}") from None
    if model.image_token_id >= text.output.width:
        raise ValueError(f"its image token, {model.image_token_id}, lies beyond its vocabulary")
    tower = Graph.ending_at(model.forward(checkpoint, embeddings(text).width))
    max_rows = model.max_rows(max_model_len, processor_kwargs or {})
    return Vision(model, model.decoder(with_features(text)), tower, max_rows)
