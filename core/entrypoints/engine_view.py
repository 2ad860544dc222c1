"""`LLM.llm_engine`: the few attributes of vLLM's engine that evaluators and trainers reach for."""

from __future__ import annotations

import weakref
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from core.loader.updates.updater import NamedTensors


class _View(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"{name} is not provided: core has only a few of the attributes under vLLM's "
            f"llm_engine, and here they are {', '.join(vars(self))}"
        )


def engine_view(llm: Any, max_model_len: int) -> Any:
    llm = weakref.proxy(llm)  # A cycle would keep the device's memory after the LLM is dropped.

    def load_weights(weights: NamedTensors) -> None:
        llm.stage_weights(weights)  # Trainers call this once for each tensor.

    def reload_weights(weights_iterator: NamedTensors, is_checkpoint_format: bool = True) -> None:
        if not is_checkpoint_format:
            raise ValueError("is_checkpoint_format=False is not supported; use transformers' names")
        llm.update_weights(weights_iterator)

    def reset_encoder_cache() -> None:
        """Nothing in it can be stale, since updating the weights empties it."""

    model = _View(load_weights=load_weights)
    runner = _View(model=model, reload_weights=reload_weights)
    return _View(
        model_config=_View(max_model_len=max_model_len),
        model_executor=_View(driver_worker=_View(model_runner=runner)),
        reset_encoder_cache=reset_encoder_cache,
    )
