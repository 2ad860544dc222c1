"""`LLM.llm_engine`: the few attributes of vLLM's engine that evaluators and trainers reach for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

NamedTensors = Iterable[tuple[str, Any]]


def engine_view(llm: Any, max_model_len: int) -> SimpleNamespace:
    llm = weakref.proxy(llm)  # A cycle would keep the device's memory after the LLM is dropped.

    def load_weights(weights: NamedTensors) -> None:
        llm.stage_weights(weights)  # Trainers call this once for each tensor.

    def reload_weights(weights_iterator: NamedTensors, is_checkpoint_format: bool = True) -> None:
        if not is_checkpoint_format:
            raise ValueError("is_checkpoint_format=False is not supported; use transformers' names")
        llm.update_weights(weights_iterator)

    def reset_encoder_cache() -> None:
        """Nothing in it can be stale, since updating the weights empties it."""

    model = SimpleNamespace(load_weights=load_weights)
    runner = SimpleNamespace(model=model, reload_weights=reload_weights)
    return SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=max_model_len),
        model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner)),
        reset_encoder_cache=reset_encoder_cache,
    )
