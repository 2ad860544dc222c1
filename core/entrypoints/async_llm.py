"""`AsyncLLM`: the interface for asyncio, with the engine in a process of its own."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import weakref
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from core.config import EngineConfig
from core.engine.client.engine_client import EngineClient
from core.engine.client.stream import Stream, join, snapshot
from core.engine.lifecycle import SleepMode
from core.engine.pooling.request import PooledOutput
from core.engine.request import Request
from core.engine_args import EngineArgs
from core.loader import hf_config
from core.loader.updates.updater import NamedTensors
from core.lora_request import LoRARequest
from core.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from core.pooling_params import PoolingParams, Tokenization
from core.sampling_params import Prompt, RequestOutputKind, SamplingParams
from core.utils.validation import refuse_unsupported
from core.vllm_options import UNSUPPORTED_PER_REQUEST


@dataclass
class _Handle:
    """A running request. The caller may abort it before the engine has assigned it an id."""

    ids: list[str] = field(default_factory=list)
    aborted: bool = False


class AsyncLLM:
    """Takes the options of `LLM`. The constructor blocks until the model has loaded."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._client = EngineClient(EngineConfig(**{"model": model, **options}))
        weakref.finalize(self, self._client.stop)
        self._open: dict[str, _Handle] = {}
        if self._client.pooling:  # `encode` gives tensors, and importing torch would stall it.
            importlib.import_module("core.reference.tensors")
        del self  # As in `LLM`: libraries keep the stack on which they were first imported.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> AsyncLLM:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield as `sampling_params.output_kind` says. Closing or cancelling aborts the request."""
        defaults = self._client.model.generation_defaults
        params = sampling_params or hf_config.default_sampling(defaults)
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be core.SamplingParams, not {params!r:.100}")

        def admit() -> Request:
            processor = self._client.processor
            return processor.admit(
                [prompt], [params], priority=priority, lora_request=lora_request
            )[0]

        async with self._running(request_id, admit) as (name, request, stream):
            kind, merged = request.resolved.params.output_kind, None
            async for outputs in stream:
                for output in outputs:
                    output.request_id = name
                    merged = join(merged, output)
                assert merged is not None
                if kind is RequestOutputKind.DELTA:
                    delta, merged = merged, None
                    yield delta
                elif kind is RequestOutputKind.CUMULATIVE or merged.finished:
                    yield snapshot(merged)

    async def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yield a pooling model's one result, as `LLM.encode` gives it, or nothing if aborted."""
        refuse_unsupported({"lora_request": lora_request}, UNSUPPORTED_PER_REQUEST)
        if (pooling := self._client.pooling) is None:
            raise ValueError(
                'This model generates text; to embed or classify, load it with runner="pooling"'
            )
        params = PoolingParams() if pooling_params is None else pooling_params
        pooling.check(params)
        options = Tokenization(**tokenization_kwargs or {})
        (priority,) = self._client.processor.priorities(priority, 1)

        def admit() -> Request:
            (given,) = pooling.tokenize([prompt], options, self._client.chat_template)
            return pooling.request(given, params, priority)

        async with self._running(request_id, admit) as (name, request, stream):
            (output,) = await anext(stream)
        if isinstance(output, PooledOutput):
            from core.reference.tensors import as_tensor

            data, tokens = PoolingOutput(as_tensor(output.data)), array("i", request.prompt_tokens)
            yield PoolingRequestOutput(name, data, tokens, output.num_cached_tokens)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, with the finish reason "abort". Finished requests are unaffected."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if handle := self._open.get(name):
                handle.aborted = True
                self._client.router.abort(handle.ids)

    async def check_health(self) -> None:
        """Raises `BackendError` once the engine has died or been shut down."""
        self._client.router.check()

    async def reset_prefix_cache(self) -> bool:
        self._client.router.reset_prefix_cache()
        return True

    async def update_weights(self, named_tensors: NamedTensors) -> None:
        """As `LLM.update_weights`. The tensors are read on another thread.

        Like `sleep` and `wake_up`, it returns once every replica has followed, and cannot be
        undone by cancelling it.
        """
        await asyncio.to_thread(self._client.fleet.update_weights, named_tensors)

    async def sleep(self, level: int = 1, mode: SleepMode = "abort") -> None:
        """As `LLM.sleep`."""
        await asyncio.to_thread(self._client.fleet.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """As `LLM.wake_up`."""
        return await asyncio.to_thread(self._client.fleet.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._client.fleet.is_sleeping

    def get_tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer."""
        return self._client.processor.tokenizer.hf_tokenizer

    @property
    def tokenizer(self) -> Any:
        """vLLM's other name for `get_tokenizer()`."""
        return self.get_tokenizer()

    def shutdown(self) -> None:
        """Fail running requests and stop the engine. Dropping the last reference does the same."""
        self._client.close()

    @contextlib.asynccontextmanager
    async def _running(
        self, request_id: str | None, admit: Callable[[], Request]
    ) -> AsyncIterator[tuple[str, Request, Stream]]:
        """Admit a request on a thread and submit it. Leaving the context aborts it."""
        if request_id in self._open:
            raise ValueError(f"The request {request_id!r} is still running; give each its own id")
        name = os.urandom(16).hex() if request_id is None else request_id
        handle = self._open[name] = _Handle()
        try:
            request = await asyncio.to_thread(admit)
            handle.ids.append(request.id)
            stream = self._client.router.submit([request])
            if handle.aborted:
                self._client.router.abort(handle.ids)
            yield name, request, stream
        finally:
            del self._open[name]
            self._client.router.abort(handle.ids)


AsyncLLMEngine = AsyncLLM
"""vLLM's other name for `AsyncLLM`."""
