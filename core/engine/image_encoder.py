"""Runs the vision tower between the decoder's steps, and caches its output."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from core.engine.request import Request, Sequence
from core.plugin.step import Batch, Floats, Ints

if TYPE_CHECKING:
    from core.models.vision import Tile, Vision
    from core.models.vision.prompt_image import PromptImage

Features = Mapping[str, Floats]
"""By the label of an input of the decoder, a row for each token of one image."""


class FeatureCache:
    """Evicts the least recently used image. It keeps the latest one, however small it is."""

    def __init__(self, size: int) -> None:
        self._size, self._used = size, 0
        self._entries: OrderedDict[bytes, Features] = OrderedDict()

    def get(self, digest: bytes) -> Features | None:
        if digest in self._entries:
            self._entries.move_to_end(digest)
        return self._entries.get(digest)

    def put(self, digest: bytes, features: Features) -> None:
        self._used += _size(features) - _size(self._entries.pop(digest, {}))
        self._entries[digest] = features
        while self._used > self._size and len(self._entries) > 1:
            self._used -= _size(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        self._entries, self._used = OrderedDict(), 0


@dataclass(slots=True)
class Job:
    """An image that is being encoded."""

    digest: bytes
    tiles: list[Tile]
    outputs: list[Floats] = field(default_factory=list)


class ImageEncoder:
    """A request reaches the scheduler once its images are encoded, a tile in each step.

    So other requests go on decoding meanwhile. Encoding stays one step's prefill ahead of the
    decoder, and a request lets go of its features after its prefill. That bounds their memory.
    """

    def __init__(
        self,
        vision: Vision,
        encode: Callable[[Mapping[str, Floats], Ints, Ints], Floats],
        cache_bytes: int,
        step_tokens: int,
    ) -> None:
        self._vision, self._encode, self._step_tokens = vision, encode, step_tokens
        self.cache = FeatureCache(cache_bytes)
        self._arrivals = itertools.count()
        self._waiting: set[Request] = set()
        self._heap: list[tuple[int, int, Request]] = []  # It also has some that no longer wait.
        self._held: dict[Request, dict[bytes, Features]] = {}
        self._job: Job | None = None

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def add(self, request: Request, cached: int) -> bool:
        """Queue a request, unless no image after its first `cached` tokens needs the tower."""
        if all(self.cache.get(image.digest) for image in _after(request, cached)):
            return False
        self._waiting.add(request)
        heapq.heappush(self._heap, (request.priority, next(self._arrivals), request))
        return True

    def remove(self, request: Request) -> None:
        self._waiting.discard(request)
        self._held.pop(request, None)
        if not self._waiting:
            self._heap, self._job = [], None

    def clear(self) -> None:
        """Forget all requests. The cache stays."""
        self._waiting, self._heap, self._held, self._job = set(), [], {}, None

    def due(self) -> Request | None:
        """The request to work on next, unless the decoder has enough to do."""
        for request in [each for each in self._held if _is_prefilled(each)]:
            if request not in self._waiting:
                del self._held[request]
        while self._heap and self._heap[0][2] not in self._waiting:
            heapq.heappop(self._heap)
        if not self._heap:
            return None
        priority, _, request = self._heap[0]
        ahead = [r for r in self._held if r.priority <= priority and r not in self._waiting]
        return request if sum(len(r.prompt_tokens) for r in ahead) < self._step_tokens else None

    def missing(self, request: Request, cached: int) -> PromptImage | None:
        """The next image to encode. The request holds on to those that are done."""
        return next((i for i in _after(request, cached) if not self._find(request, i)), None)

    def encode_tile(self, request: Request, image: PromptImage) -> None:
        """Run one step of the tower. It may be interrupted, and then be called again."""
        if self._job is None or self._job.digest != image.digest:
            self._job = Job(image.digest, self._vision.tiles(image.pixels()))
        job = self._job
        if len(job.outputs) < len(job.tiles):
            tile = job.tiles[len(job.outputs)]
            job.outputs.append(self._encode(tile.inputs, tile.starts, tile.rows))
        if len(job.outputs) == len(job.tiles):
            features = self._vision.features(job.outputs)
            self._held.setdefault(request, {})[image.digest] = features
            self.cache.put(image.digest, features)
            self._job = None

    def release(self, request: Request) -> None:
        """The request has gone on to the scheduler."""
        self._waiting.discard(request)

    def inputs(self, sequences: list[Sequence], batch: Batch) -> dict[str, Floats]:
        inputs: dict[str, Floats] = {}

        def put(label: str, rows: Ints | slice, values: Floats) -> None:
            if label not in inputs:
                inputs[label] = np.zeros((len(batch.tokens), values.shape[-1]), np.float32)
            inputs[label][rows] = values

        for index, sequence in enumerate(sequences):
            if not (request := sequence.request).images:
                continue
            row, end = batch.starts[index : index + 2].tolist()
            first = int(batch.cached[index])
            stop = first + end - row
            for label, values in request.token_inputs.items():
                put(label, slice(row, end), values.take(range(first, stop), 0, mode="clip"))
            for image in _after(request, first) if first < len(request.prompt_tokens) else ():
                low, high = image.positions.searchsorted([first, stop])
                if low < high:
                    for label, values in self._features(request, image).items():
                        put(label, image.positions[low:high] + (row - first), values[low:high])
        return inputs

    def _find(self, request: Request, image: PromptImage) -> Features | None:
        held = self._held.setdefault(request, {})
        if features := held.get(image.digest) or self.cache.get(image.digest):
            held[image.digest] = features
        return features

    def _features(self, request: Request, image: PromptImage) -> Features:
        """They are gone only if the request was preempted, or an expected hit was evicted."""
        while not (features := self._find(request, image)):
            self.encode_tile(request, image)
        return features


def _after(request: Request, cached: int) -> list[PromptImage]:
    return [image for image in request.images if image.positions[-1] >= cached]


def _is_prefilled(request: Request) -> bool:
    length = len(request.prompt_tokens)
    return all(each.finish_reason or each.cached >= length for each in request.sequences)


def _size(features: Features) -> int:
    return sum(values.nbytes for values in features.values())
