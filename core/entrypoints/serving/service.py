"""The engine behind an API, and the threads on which its requests are read and written."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from core.config import EngineConfig
from core.engine.client.engine_client import EngineClient
from core.entrypoints.serving.adapters import ServedAdapters
from core.entrypoints.serving.image_lane import ImageLane
from core.entrypoints.serving.options import ServiceOptions
from core.entrypoints.serving.response import Json, ResponseBuilder
from core.entrypoints.serving.served_model import ServedModel
from core.loader import hf_config
from core.lora_request import LoRARequest
from core.outputs import RequestOutput
from core.utils.startup import startup_line

T = TypeVar("T")
Endpoint = Callable[[ServedModel, Any], T]
"""Reads a request's JSON. It returns the response, or a builder if the engine has work to do."""
Observer = Callable[[list[RequestOutput]], None]

LIGHT_BYTES = 64 << 10
HEAVY_BYTES = 1 << 20
"""Larger bodies are read one at a time: tokenising takes a hundred times a text's memory."""
HEAVY_WORDS = (b"schema", b"guided_", b"structured_outputs", b'"tools"', b'"chat_template"')
LIGHT_COMMAS = 256
"""A small body with more may hold thousands of inputs for a pooling model."""


class Service:
    """Tokenizers, templates and grammars run in three pools, so long jobs never block short."""

    def __init__(
        self,
        config: EngineConfig,
        options: ServiceOptions,
        metrics_label: str | None = None,
        *,
        verified: bool = False,
    ) -> None:
        """`verified` makes the engines check the digest of the model's files."""
        if options.lora_modules and not config.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora; add it")
        self.options = options
        self.names = options.served_model_name or [config.model]
        self.client = client = EngineClient(config, metrics_label or self.names[0], verified)
        self._light = ThreadPoolExecutor(2, "light")
        self._heavy = ThreadPoolExecutor(2, "heavy")
        self._huge = ThreadPoolExecutor(1, "huge")
        self.images = ImageLane(not client.processor.images_refusal)
        self._created = int(time.time())
        try:
            sampling = hf_config.default_sampling(client.model.generation_defaults)
            defaults = sampling.model_dump(exclude_unset=True)
            self.model = ServedModel(
                self.names,
                client.processor,
                options,
                defaults,
                client.chat_template,
                client.pooling,
                ServedAdapters(client.processor, self.names),
            )
            for adapter in options.adapters:
                self.model.adapters.load(adapter)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.client.close()
        self.images.close()
        for pool in self._light, self._heavy, self._huge:
            pool.shutdown(wait=False, cancel_futures=True)

    def startup_line(self) -> str:
        client, processor = self.client, self.client.processor
        sizes = processor.max_model_len, processor.cache_tokens
        return startup_line(self.names[0], client.device, client.dtype, *sizes)

    async def prepare(self, endpoint: Endpoint[T], data: bytes) -> T:
        """Parse the JSON in `data` and give it to `endpoint`, on a thread."""
        if len(data) > LIGHT_BYTES:
            pool = self._huge if len(data) > HEAVY_BYTES else self._heavy
        elif self.client.pooling:
            pool = self._heavy if data.count(b",") > LIGHT_COMMAS else self._light
        else:
            pool = self._heavy if any(word in data for word in HEAVY_WORDS) else self._light
        return await self.images.read(data, lambda value: endpoint(self.model, value), pool)

    async def run(
        self, builder: ResponseBuilder, observe: Observer | None = None
    ) -> AsyncGenerator[None, None]:
        """Submit the requests, and yield after each new output. Closing this early aborts them."""
        with self.images.holding(builder.requests):
            async with contextlib.aclosing(self.client.run(builder.requests)) as stream:
                async for outputs in stream:
                    if observe:
                        observe(outputs)
                    builder.add(outputs)
                    yield

    async def finish(self, builder: ResponseBuilder, observe: Observer | None = None) -> None:
        """Run a response that is not streamed, until it is ready to be written."""
        async with contextlib.aclosing(self.run(builder, observe)) as updates:
            async for _ in updates:
                pass

    async def serialize(self, builder: ResponseBuilder, writer: Callable[[], T]) -> T:
        if not builder.is_slow_to_format:
            return writer()
        return await asyncio.get_running_loop().run_in_executor(self._heavy, writer)

    def tokenizer_info(self) -> Json:
        hf_tokenizer = self.client.processor.tokenizer.hf_tokenizer
        return {
            "tokenizer_class": type(hf_tokenizer).__name__,
            "chat_template": self.client.chat_template or hf_tokenizer.chat_template,
            **hf_tokenizer.special_tokens_map,
        }

    def model_cards(self) -> list[Json]:
        named = {**dict.fromkeys(self.names), **self.model.adapters.by_name}
        return [self._card(name, adapter) for name, adapter in named.items()]

    def model_card(self, name: str) -> Json:
        return self._card(name or self.names[0], self.model.adapter(name))

    def _card(self, name: str, adapter: LoRARequest | None) -> Json:
        parent = None
        if adapter:
            is_known = adapter.base_model_name in self.names
            parent = adapter.base_model_name if is_known else self.names[0]
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "core",
            "root": adapter.path if adapter else self.client.config.model,
            "parent": parent,
            "max_model_len": self.client.processor.max_model_len,
        }
