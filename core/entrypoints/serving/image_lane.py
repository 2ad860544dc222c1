"""Requests with images are read on threads of their own, and only while memory has room."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic_core import to_json

from core.engine.request import Request
from core.entrypoints.serving.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, read_json, too_large
from core.loader.chat_media import is_image

T = TypeVar("T")

THREADS = 4
MAX_HELD_BYTES = 2 << 30
"""Of resized images in open requests. Beyond it, further requests with images wait."""
HOLDERS = "body", "messages", "input", "system", "content", "output"
"""The keys on the way to an image, in all protocols and in a line of a batch file."""


class ImageLane:
    """Fetching an image may take seconds, in which no request for text must wait for a thread."""

    def __init__(self, takes_images: bool) -> None:
        self.max_body_bytes = MAX_IMAGE_BODY_BYTES if takes_images else MAX_BODY_BYTES
        self._takes_images = takes_images
        self._pool, self._turns = ThreadPoolExecutor(THREADS, "images"), asyncio.Semaphore(THREADS)
        self._held, self._freed = 0, asyncio.Event()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def read(self, data: bytes, reader: Callable[[Any], T], pool: Executor) -> T:
        """Parse `data` in `pool`, and call `reader` there too unless the request has images."""

        def unless_images() -> tuple[bool, Any]:
            if len(data) > self.max_body_bytes:
                raise too_large(self.max_body_bytes)
            value = read_json(data)
            of_images = _image_bytes(value) if self._takes_images else 0
            if len(data) - of_images > MAX_BODY_BYTES:  # The larger limit is only for images.
                raise too_large(MAX_BODY_BYTES)
            return (True, value) if of_images else (False, reader(value))

        loop = asyncio.get_running_loop()
        has_images, result = await loop.run_in_executor(pool, unless_images)
        if has_images:
            async with self._turns:
                while self._held >= MAX_HELD_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
                return await loop.run_in_executor(self._pool, reader, result)
        return result  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def holding(self, requests: list[Request]) -> Iterator[None]:
        size = sum({i.digest: i.nbytes for request in requests for i in request.images}.values())
        self._held += size
        try:
            yield
        finally:
            self._held -= size
            if size:
                self._freed.set()


def _image_bytes(value: Any) -> int:
    """The size of a request's image parts."""
    if isinstance(value, list):
        return sum(_image_bytes(each) for each in value if isinstance(each, dict | list))
    if not isinstance(value, dict):
        return 0
    if is_image(value):
        return len(to_json(value))
    return sum(_image_bytes(value[key]) for key in HOLDERS if key in value)
