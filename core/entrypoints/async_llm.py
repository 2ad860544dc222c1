"""`AsyncLLM`: the interface for asyncio, with the engine in a process of its own."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from core.config import EngineConfig
from core.engine.client.engine_client import EngineClient
from core.engine.client.stream import join, snapshot
from core.loader import hf_config
from core.outputs import RequestOutput
from core.sampling_params import Prompt, RequestOutputKind, SamplingParams
from core.utils.validation import refuse_unsupported


class AsyncEngineArgs(SimpleNamespace):
    """The options of `LLM`, kept for `AsyncLLM.from_engine_args`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model=model, **options)


@dataclass
class _Claim:
    """A caller's name for a request, which can be aborted before the engine has named it."""

    ids: list[str] = field(default_factory=list)
    aborted: bool = False


class AsyncLLM:
    """Takes the options of `LLM`. Making one waits for the model to load."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._client = EngineClient(EngineConfig(**{"model": model, **options}))
        weakref.finalize(self, self._client.stop)
        self._open: dict[str, _Claim] = {}
        del self  # As in `LLM`: libraries keep the stack on which they were first imported.

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> AsyncLLM:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield as `sampling_params.output_kind` says. Closing or cancelling this aborts it."""
        refuse_unsupported(
            {"lora_request": lora_request, "priority": priority},
            {"lora_request": (), "priority": (0,)},
        )
        params = sampling_params or hf_config.default_sampling(
            self._client.model.generation_defaults
        )
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be core.SamplingParams, not {params!r:.100}")
        if request_id in self._open:
            raise ValueError(f"The request {request_id!r} is still running; give each its own id")
        name = os.urandom(16).hex() if request_id is None else request_id
        claim = self._open[name] = _Claim()
        try:
            (request,) = await asyncio.to_thread(self._client.processor.admit, [prompt], [params])
            claim.ids.append(request.id)
            stream = self._client.router.submit([request])
            if claim.aborted:
                self._client.router.abort(claim.ids)
            kind, whole = request.resolved.params.output_kind, None
            async for pieces in stream:
                for piece in pieces:
                    piece.request_id = name
                    whole = join(whole, piece)
                assert whole is not None
                if kind is RequestOutputKind.DELTA:
                    news, whole = whole, None
                    yield news
                elif kind is RequestOutputKind.CUMULATIVE or whole.finished:
                    yield snapshot(whole)
        finally:
            del self._open[name]
            self._client.router.abort(claim.ids)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, with the finish reason "abort". One that has ended is left as it is."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if claim := self._open.get(name):
                claim.aborted = True
                self._client.router.abort(claim.ids)

    async def check_health(self) -> None:
        """Raises `BackendError` once the engine has died or been shut down."""
        self._client.router.check()

    async def reset_prefix_cache(self) -> bool:
        self._client.router.reset_prefix_cache()
        return True

    def get_tokenizer(self) -> Any:
        """The tokenizer of transformers."""
        return self._client.processor.tokenizer.pretrained

    def shutdown(self) -> None:
        """Fail open requests and end the engine. Dropping the last reference does the same."""
        self._client.close()


AsyncLLMEngine = AsyncLLM
"""Its name in old vLLM."""
