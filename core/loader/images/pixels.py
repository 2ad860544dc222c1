"""Runs transformers' image processor, and keeps its results as bytes in a cache."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from core.loader.images.family import Family, Layout
from core.models.vision.prompt_image import Pixels
from core.utils.locks import TRANSFORMERS, ProcessLock

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Resized:
    """An image at the tower's size, in a quarter of the bytes of its floats. Call it for those."""

    levels: NDArray[np.uint8]
    """[tiles or patches, colours, the rest]."""
    table: NDArray[np.float32]
    """For each colour, the rescaled and normalised value of each level."""
    shape: tuple[int, ...]
    others: Pixels

    def __call__(self) -> Pixels:
        values = np.empty(self.levels.shape, np.float32)
        for colour, table in enumerate(self.table):
            values[:, colour] = table[self.levels[:, colour]]
        return {"pixel_values": values.reshape(self.shape), **self.others}


@TRANSFORMERS.held()
def processor_class(family: Family) -> Any:
    """The class that uses Pillow, so that pixels do not depend on whether torchvision is there."""
    import transformers

    with_pillow = getattr(transformers, f"{family.processor}Pil", None)
    return with_pillow or getattr(transformers, family.processor)


def resize(image: Image, kind: Any, family: Family, layout: Layout) -> Resized:
    """`kind` is the family's `processor_class`."""
    try:
        processor = kind(**family.arguments())
        result = dict(processor([image], do_rescale=False, do_normalize=False, return_tensors="np"))
    except ValueError as error:
        raise ValueError(f"transformers cannot prepare it: {error}") from None
    values = result.pop("pixel_values")
    if values.shape != layout.shape:
        raise ValueError(
            f"transformers gave it the shape {values.shape}, but its tokens need {layout.shape}; "
            "check the model's preprocessor_config.json"
        )
    rest = values.shape[-1] // 3 if values.ndim == 2 else values.shape[-2] * values.shape[-1]
    levels = values.astype(np.uint8, order="C").reshape(-1, 3, rest)
    others = {name: np.asarray(value) for name, value in result.items()}
    return Resized(levels, _table(processor), values.shape, others)


def _table(processor: Any) -> NDArray[np.float32]:
    table, order = np.tile(np.arange(256, dtype=np.uint8), (3, 2, 1)), "channels_first"
    if processor.do_rescale:
        table = processor.rescale(table, processor.rescale_factor, input_data_format=order)
    if processor.do_normalize:
        mean, deviation = processor.image_mean, processor.image_std
        table = processor.normalize(table, mean, deviation, input_data_format=order)
    return table[:, 0].astype(np.float32)


class PixelCache:
    """Evicts the least recently used image. Threads may share one."""

    def __init__(self, size: int) -> None:
        self._free, self._lock = size, ProcessLock()
        self._entries: OrderedDict[bytes, tuple[Layout, Resized]] = OrderedDict()

    def get(self, digest: bytes) -> tuple[Layout, Resized] | None:
        with self._lock.held():
            if digest in self._entries:
                self._entries.move_to_end(digest)
            return self._entries.get(digest)

    def put(self, digest: bytes, layout: Layout, resized: Resized) -> None:
        with self._lock.held():
            if digest not in self._entries:
                self._entries[digest] = layout, resized
                self._free -= _size(resized)
            while self._free < 0 and self._entries:
                self._free += _size(self._entries.popitem(last=False)[1][1])


def _size(resized: Resized) -> int:
    return resized.levels.nbytes + resized.table.nbytes
