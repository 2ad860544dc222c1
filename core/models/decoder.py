"""The base of the families whose layers may use sliding-window attention."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, model_validator

from core.models.llama import Llama


class Decoder(Llama):
    """Llama with a choice of full or sliding-window attention in each layer."""

    sliding_window: NonNegativeInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    optional_biases: ClassVar[tuple[str, ...]] = ()
    per_layer: ClassVar[tuple[str, ...]] = ("layer_types",)

    @model_validator(mode="after")
    def _check_windows(self) -> Decoder:
        if not self.sliding_window and any(map(self.slides, range(self.num_hidden_layers))):
            raise ValueError("some layers have sliding attention, so sliding_window must be set")
        return self

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index) else None

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(index)
        return self.layer_types[index] == "sliding_attention"

    def slides_by_default(self, index: int) -> bool:
        """The family's rule, for a config or a transformers from before `layer_types`."""
        return self.sliding_window is not None
