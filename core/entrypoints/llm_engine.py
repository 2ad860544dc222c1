"""`LLMEngine`: vLLM's interface for a program that runs the engine's loop itself."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from core.engine.client.stream import join, snapshot
from core.engine.request import PendingOutputs, Request
from core.engine_args import EngineArgs
from core.entrypoints.llm import LLM
from core.lora_request import LoRARequest
from core.metrics import Metric
from core.outputs import RequestOutput
from core.sampling_params import Prompt, RequestOutputKind, SamplingParams


@dataclass
class _Open:
    name: str
    request: Request
    so_far: RequestOutput | None = None


class LLMEngine:
    """Steps an `LLM` for one thread. Outputs are as each request's `output_kind` says."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._open: dict[str, _Open] = {}
        self._ids: dict[str, str] = {}
        self._pending: PendingOutputs = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLMEngine:
        return cls(LLM.from_engine_args(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> str:
        if request_id in self._ids:
            raise ValueError(f"The request {request_id!r} is still running; give each its own id")
        (request,) = self._llm._admit([prompt], params, priority, lora_request)
        self._llm._shared.submit([request], self._pending, streamed=True)
        self._open[request.id] = _Open(request_id, request)
        self._ids[request_id] = request.id
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run a step of the model, and return the outputs of the requests that have news."""
        outputs = self._llm._shared.collect(self._pending) if self._open else []
        return [each for each in map(self._read, outputs) if each]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """These requests give no more outputs. Finished requests are unaffected."""
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            if (own_id := self._ids.pop(name, None)) is not None:
                self._llm._shared.leave([own_id])
                self._pending.pop(self._open.pop(own_id).request, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    def get_metrics(self) -> list[Metric]:
        return self._llm.get_metrics()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """It succeeds while requests run, and they keep the blocks that they hold."""
        return self._llm.reset_prefix_cache()

    def _read(self, output: RequestOutput) -> RequestOutput | None:
        if (entry := self._open.get(output.request_id)) is None:
            return None
        if output.finished:
            del self._open[output.request_id], self._ids[entry.name]
        output.request_id, kind = entry.name, entry.request.resolved.params.output_kind
        if kind is RequestOutputKind.DELTA:
            return output
        entry.so_far = join(entry.so_far, output)
        wanted = output.finished or kind is RequestOutputKind.CUMULATIVE
        return snapshot(entry.so_far) if wanted else None
