"""Turns a prompt and its images into tokens, and into what the engine needs to encode them."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from core.config import EngineConfig
from core.loader.images import limits
from core.loader.images.family import Family, Layout
from core.loader.images.files import ProcessorFiles
from core.loader.images.pixels import PixelCache, Resized, processor_class, resize
from core.loader.images.placeholders import P
from core.loader.images.sources import Sources, numbered
from core.models.vision.prompt_image import Pixels, PromptImage

if TYPE_CHECKING:
    from PIL.Image import Image

    from core.loader.images.pictures import Picture
    from core.models.vision import Vision

EARLY_BYTES = 128 << 20
"""Of resized pixels, for each call. Its later images are resized when the engine comes to them."""


class Prepared(NamedTuple):
    digest: bytes
    layout: Layout
    pixels: Callable[[], Pixels]


@dataclass
class Intake:
    """What one call has read so far. Its prompts often share an image."""

    resizes: bool
    """False if only the tokens are wanted."""
    held_bytes: int = 0
    pixels: int = 0
    allowance: limits.Allowance = field(default_factory=limits.Allowance)
    pictures: dict[object, tuple[Any, Picture]] = field(default_factory=dict)
    """By URL, or by the id of the source, which the entry keeps alive."""
    prepared: dict[tuple[Picture, str], Prepared] = field(default_factory=dict)


class ImageProcessor:
    """Threads may share one. It imports Pillow and transformers for the first image."""

    def __init__(self, files: ProcessorFiles, vision: Vision, config: EngineConfig) -> None:
        self.chat_template, self.placeholders = files.chat_template, files.placeholders
        self._family = files.family.adjusted(config.mm_processor_kwargs)
        self._max_images, self._vision = config.max_images, vision
        self._sources = Sources(config)
        self._cache = PixelCache(int(config.mm_processor_cache_gb * 2**29))
        self._sends = False

    @functools.cached_property
    def _kind(self) -> Any:
        return processor_class(self._family)

    def prepare_to_send(self) -> None:
        """Import the libraries now, and from now on resize each image as it is admitted.

        That is for an engine in another process, whose requests are pickled on the event loop.
        """
        import core.loader.images.pictures  # noqa: F401

        self._sends, _ = True, self._kind

    def intake(self, resizes: bool = True) -> Intake:
        return Intake(resizes)

    def check_count(self, count: int) -> None:
        if count > self._max_images:
            raise ValueError(
                f"At most {self._max_images} image(s) may be provided in one prompt, not {count}; "
                "send fewer, or raise limit_mm_per_prompt (--limit-mm-per-prompt)"
            )

    def expand(
        self,
        prompt: P,
        images: Any,
        options: Any,
        tokenize: Callable[[P], list[int]],
        check_length: Callable[[int, int], None] | None = None,
        intake: Intake | None = None,
    ) -> tuple[list[int], list[PromptImage]]:
        """The prompt's tokens, in which each placeholder has become those of its image.

        `options` are `mm_processor_kwargs`. `tokenize` may also truncate. Before the costly work,
        `check_length` gets the least numbers of all tokens and of image tokens. A prompt whose
        placeholders are already expanded stays as it is.
        """
        sources, intake, marks = _listed(images), intake or self.intake(), self.placeholders
        self.check_count(len(sources))
        family = self._family.adjusted(options)
        is_bare, tokens = marks.are_bare(prompt, len(sources)), tokenize(prompt)
        pictures, least = self._open(sources, intake), 0
        for index, picture in enumerate(pictures):
            with numbered(index):  # A rotation does not change the count.
                least += self._layout(family, picture.size).tokens
        if check_length:
            check_length(len(tokens) + (least - len(sources)) * is_bare, least)
        prepared, settings = [], json.dumps(family.model_dump(), sort_keys=True)
        for index, picture in enumerate(pictures):
            if (key := (picture, settings)) not in intake.prepared:
                with numbered(index):
                    intake.prepared[key] = self._prepare(picture, family, settings, intake)
            prepared.append(intake.prepared[key])
        layouts = [each.layout for each in prepared]
        if is_bare:
            tokens = tokenize(marks.expanded(prompt, layouts))
        else:
            marks.check_expanded(prompt, layouts)
        return tokens, [
            PromptImage(each.digest, positions, each.layout.grid, each.pixels, each.layout.nbytes)
            for each, positions in zip(prepared, marks.positions(tokens, layouts), strict=True)
        ]

    def _open(self, sources: Sequence[Any], intake: Intake) -> list[Picture]:
        from core.loader.images.pictures import open_picture

        if not self._sends:  # Only a server's limits cover all the prompts of a call together.
            intake.allowance, intake.pixels = limits.Allowance(), 0
        keys = [each if isinstance(each, str) else id(each) for each in sources]
        new = {keys.index(key): key for key in keys if key not in intake.pictures}
        named = {at: file for at in new if (file := _as_file(sources[at])) is not None}
        files = self._sources.read(named, intake.allowance)
        for index, key in new.items():
            with numbered(index):
                picture = open_picture(files.get(index, sources[index]))
            intake.pictures[key] = sources[index], picture
            intake.pixels += math.prod(picture.size)
        if intake.pixels > limits.MAX_PROMPT_PIXELS:
            raise ValueError(
                f"The images have {intake.pixels:,} pixels, over the limit of "
                f"{limits.MAX_PROMPT_PIXELS:,} in all; send fewer, or scale them down"
            )
        return [intake.pictures[key][1] for key in keys]

    def _layout(self, family: Family, size: tuple[int, int]) -> Layout:
        layout = family.layout(*size)
        if not all(layout.shape):
            raise ValueError("it is too narrow for the processor's size; crop it, or raise size")
        blank = np.broadcast_to(np.float32(0), layout.shape)
        shapes: Pixels = {"pixel_values": blank, "image_grid_thw": np.array([(1, *layout.grid)])}
        if (count := self._vision.count_tokens(shapes)) != layout.tokens:
            raise ValueError(
                f"the processor gives it {layout.tokens} tokens and the vision tower {count}; "
                "check that the model's processor_config.json is its own"
            )
        return layout

    def _prepare(self, picture: Picture, family: Family, settings: str, intake: Intake) -> Prepared:
        """Decoding is never put off, since it is what finds a broken file."""
        identity, decode = picture.capture()
        digest = hashlib.sha256(identity + settings.encode()).digest()
        cached, decoded = self._cache.get(digest), functools.cache(decode)
        layout = cached[0] if cached else self._layout(family, decoded().size)
        intake.held_bytes += layout.nbytes
        if intake.resizes and self._sends and intake.held_bytes > limits.MAX_SENT_BYTES:
            raise ValueError(
                f"the resized images are over the limit of {limits.MAX_SENT_BYTES >> 20} MiB in "
                "all; send fewer, or lower the size in mm_processor_kwargs"
            )
        if intake.resizes and (self._sends or intake.held_bytes <= EARLY_BYTES):
            resized = cached[1] if cached else self._resize(decoded(), family, layout, digest)
            return Prepared(digest, layout, resized)

        def later() -> Resized:
            if cached := self._cache.get(digest):
                return cached[1]
            now, decode = picture.capture()
            if now != identity:
                raise ValueError("An image changed while its request waited; pass a copy of it")
            return self._resize(decode(), family, layout, digest)

        return Prepared(digest, layout, _Deferred(later))

    def _resize(self, image: Image, family: Family, layout: Layout, digest: bytes) -> Resized:
        resized = resize(image, self._kind, family, layout)
        self._cache.put(digest, layout, resized)
        return resized


@dataclass(frozen=True)
class _Deferred:
    """Holds no pixels of its own, and is pickled as the pixels themselves."""

    resized: Callable[[], Resized]

    def __call__(self) -> Pixels:
        return self.resized()()

    def __reduce__(self) -> tuple[Any, ...]:
        return Resized, tuple(vars(self.resized()).values())


def _listed(images: Any) -> list[Any]:
    is_many = isinstance(images, list | tuple) or len(getattr(images, "shape", ())) == 4
    return list(images) if is_many else [images]


def _as_file(source: Any) -> str | os.PathLike[str] | bytes | None:
    if isinstance(source, bytearray | memoryview):
        return bytes(source)
    return source if isinstance(source, str | os.PathLike | bytes) else None
