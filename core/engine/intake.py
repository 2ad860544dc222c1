"""What a request waits for before it is scheduled: its adapter's slot, and then its images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from core.engine.request import Request
from core.engine.scheduler import Chunk, Scheduler
from core.plugin.step import Batch, Floats

if TYPE_CHECKING:
    from core.engine.adapter_turns import AdapterTurns
    from core.engine.image_encoder import ImageEncoder
    from core.models.vision.prompt_image import PromptImage


class Intake:
    """Hands requests to the scheduler as they become ready. Plain text goes straight through."""

    def __init__(
        self, scheduler: Scheduler, adapters: AdapterTurns | None, images: ImageEncoder | None
    ) -> None:
        self._scheduler, self._adapters, self._images = scheduler, adapters, images
        self._stages = [stage for stage in (adapters, images) if stage]
        self._next_image: tuple[Request, PromptImage] | None = None
        for stage in self._stages:
            stage.clear()

    @property
    def queued(self) -> int:
        return sum(stage.queued for stage in self._stages)

    @property
    def due(self) -> bool:
        """Whether it has work for the device, which must not overlap a step."""
        return bool(self._adapters and self._adapters.due) or bool(
            self._images and self._images.due()
        )

    def add(self, request: Request) -> None:
        if request.adapter and self._adapters:
            self._adapters.add(request)
        else:
            self._add_with_slot(request)

    def remove(self, request: Request) -> None:
        for stage in self._stages:
            stage.remove(request)

    def advance(self) -> list[Request]:
        """Fill slots, and pass on the requests that are ready. Returns those that have failed."""
        failed = self._take_turns(self._adapters) if self._adapters and self._adapters.due else []
        self._next_image = None
        while self._images and (request := self._images.due()):
            if request.error:
                self._images.remove(request)
                failed.append(request)
            elif image := self._images.missing(request, self._cached(request)):
                self._next_image = request, image
                break
            else:
                self._images.release(request)
                self._scheduler.add(*request.open_sequences)
        return failed

    def encode(self) -> None:
        """Run the tile that `advance` chose, if any. A bad image fails only its own request."""
        if self._images and self._next_image:
            (request, image), self._next_image = self._next_image, None
            try:
                self._images.encode_tile(request, image)
            except ValueError as error:
                request.error = error

    def inputs(self, chunks: list[Chunk], batch: Batch) -> dict[str, Floats] | None:
        """The graph's named inputs, for the batch of these chunks."""
        if not self._stages:
            return None
        sequences = [sequence for sequence, _ in chunks]
        each = [stage.inputs(sequences, batch) for stage in self._stages]
        return {label: values for inputs in each for label, values in inputs.items()} or None

    def _take_turns(self, adapters: AdapterTurns) -> list[Request]:
        started, stopped = adapters.next_turn()
        for request in stopped:
            if self._images:
                self._images.remove(request)
            self._scheduler.withdraw(request.open_sequences)
        for request in started:
            if not request.error:
                self._add_with_slot(request)
        return [request for request in started if request.error]

    def _add_with_slot(self, request: Request) -> None:
        if not (
            request.images and self._images and self._images.add(request, self._cached(request))
        ):
            self._scheduler.add(*request.open_sequences)

    def _cached(self, request: Request) -> int:
        return self._scheduler.expected_hit(request.open_sequences[0])
