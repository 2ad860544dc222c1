"""`LLM`: the offline interface, with the arguments and results of vLLM's."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from core.config import EngineConfig
from core.engine.input_processor import InputProcessor, LoRARequests
from core.engine.launch import launch
from core.engine.pooling.processor import PoolingProcessor
from core.engine.prompts import prompt_list
from core.engine.request import Request
from core.entrypoints.beam_search import BeamSearchMethods
from core.entrypoints.chat.offline import OfflineChat
from core.entrypoints.engine_view import engine_view
from core.entrypoints.offline_metrics import MeteredEngine
from core.entrypoints.pooling.methods import PoolingMethods
from core.entrypoints.progress import Progress, generation_status
from core.entrypoints.training import TrainingMethods
from core.errors import BackendError
from core.loader import chat_template, hf_config
from core.metrics import Metric
from core.outputs import ChatRequestOutput, RequestOutput
from core.sampling_params import Prompt, SamplingParams

if TYPE_CHECKING:
    from core.engine_args import EngineArgs

log = logging.getLogger(__name__)

Result = TypeVar("Result", bound=RequestOutput)
Params = SamplingParams | Sequence[SamplingParams] | None
Priority = int | Sequence[int] | None
Message = Mapping[str, Any]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]


class LLM(BeamSearchMethods, PoolingMethods, TrainingMethods):
    """A model on a device. `docs/python-api.md` lists the options. Threads may share one."""

    _shared: MeteredEngine

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | None = None,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        **options: Any,
    ) -> None:
        config = self._config = EngineConfig(**{"model": model, "tokenizer": tokenizer, **options})
        self._chat_template = chat_template.read_template(config.chat_template)
        if config.data_parallel_size > 1:
            raise ValueError(
                "data_parallel_size needs `core serve`, `core run-batch` or AsyncLLM; leave it out"
            )
        device, self._model, self._engine = launch(config)
        self._shared = MeteredEngine(self._engine, self._model, config.model)
        runner = self._engine.runner
        max_model_len = runner.settings.max_model_len
        limits = max_model_len, runner.capacity
        self._processor = InputProcessor(self._model, config, *limits)
        self._pooling = (
            PoolingProcessor(self._model, config, *limits) if self._model.pooling else None
        )
        self._chat = OfflineChat(
            self._processor,
            config.model,
            self._chat_template,
            tool_call_parser or None,
            reasoning_parser or None,
        )
        self.device = device
        """The name of the plugin in use."""
        self.llm_engine = engine_view(self, max_model_len)
        """The few attributes of vLLM's engine that its users' tools reach for."""
        # Some libraries keep a reference to the stack on which they were first imported. Through
        # this frame, they would hold the device's memory after the user has dropped the LLM.
        del self, runner

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        priority: Priority = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. Returns one `RequestOutput` per prompt, in input order."""
        requests = self._admit(prompts, sampling_params, priority, lora_request)
        return self._complete(requests, use_tqdm, lambda result: result)

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        priority: Priority = None,
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate`, but yields deltas. Closing the generator aborts the requests."""
        requests = self._admit(prompts, sampling_params, priority, lora_request)
        return self._stream(requests, lambda result: result)

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        *,
        priority: Priority = None,
        **template_options: Any,
    ) -> list[ChatRequestOutput]:
        """Reply to one conversation, or to each of a list.

        `template_options` are `add_generation_prompt`, `continue_final_message`, `tools`,
        `tool_choice`, `parallel_tool_calls` and `chat_template_kwargs`.
        """
        chats = self._chat.inputs(messages, chat_template, template_options)
        params = self._each(sampling_params, chats)
        requests, replies = self._chat.admit(chats, params, priority, lora_request)
        return self._complete(requests, use_tqdm, replies.read)

    def stream_chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        priority: Priority = None,
        **template_options: Any,
    ) -> Generator[ChatRequestOutput, None, None]:
        """Like `chat`, but yields deltas, as `stream` does."""
        chats = self._chat.inputs(messages, chat_template, template_options)
        params = self._each(sampling_params, chats)
        requests, replies = self._chat.admit(chats, params, priority, lora_request)
        return self._stream(requests, replies.read)

    def abort(self, request_id: str) -> None:
        """End a request, with the finish reason "abort". A finished request is unaffected."""
        self._shared.abort([request_id])

    def get_tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer."""
        return self._processor.tokenizer.hf_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The defaults from generation_config.json, used when a call passes no `SamplingParams`."""
        return hf_config.default_sampling(self._model.generation_defaults)

    def get_metrics(self) -> list[Metric]:
        """What this LLM has done so far, under the names of the server's metrics."""
        return self._shared.metrics()

    def reset_prefix_cache(self) -> bool:
        self._shared.locked(self._engine.reset_prefix_cache)
        return True

    def close(self) -> None:
        """Free the device now. Dropping the last reference does the same."""
        self._shared.locked(self._engine.close)

    def _admit(
        self,
        prompts: Any,
        params: Params,
        priority: Priority = None,
        lora_request: LoRARequests = None,
    ) -> list[Request]:
        prompts = prompt_list(prompts)
        each = self._each(params, prompts)
        return self._processor.admit(prompts, each, priority=priority, lora_request=lora_request)

    def _each(self, params: Params, prompts: list[Any]) -> list[SamplingParams]:
        if params is None:
            params = self.get_default_sampling_params()
        each = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if not all(isinstance(one, SamplingParams) for one in each):
            raise ValueError(f"sampling_params must be core.SamplingParams, not {params!r:.100}")
        if len(each) != len(prompts):
            raise ValueError(
                f"There are {len(prompts)} prompts but {len(each)} SamplingParams; "
                "pass one for all, or one for each"
            )
        return each

    def _complete(
        self,
        requests: list[Request],
        use_tqdm: bool | Callable[..., Any],
        read: Callable[[RequestOutput], Result],
    ) -> list[Result]:
        finished = {}
        with (
            contextlib.closing(
                Progress(lambda: generation_status(requests), use_tqdm, "Generating", "tok")
            ) as progress,
            contextlib.closing(self._shared.generate(requests, streamed=False)) as steps,
        ):
            for outputs in steps:
                for output in outputs:
                    finished[output.request_id] = output
                progress.update()
            progress.finish()
        results = [read(finished[request.id]) for request in requests]
        _report_failures(requests, results)
        return results

    def _stream(
        self, requests: list[Request], read: Callable[[RequestOutput], Result]
    ) -> Generator[Result, None, None]:
        with contextlib.closing(self._shared.generate(requests, streamed=True)) as steps:
            for outputs in steps:
                yield from map(read, outputs)
        _report_failures(requests, [])


def _report_failures(requests: list[Request], results: Sequence[RequestOutput]) -> None:
    """Raise if the backend failed or every request did. Otherwise warn, and keep the results."""
    errors = {index: request.error for index, request in enumerate(requests) if request.error}
    faults = [index for index, error in errors.items() if isinstance(error, BackendError)]
    if faults or (errors and len(errors) == len(requests)):
        index = min(faults or errors)
        error = type(errors[index])(f"Prompt {index}: " * (len(requests) > 1) + str(errors[index]))
        vars(error)["outputs"] = results
        raise error
    if errors:
        log.warning(
            '%d of %d prompts ended with the finish reason "error", the first being prompt %d; '
            "each one's stop_reason says why",
            *(len(errors), len(requests), min(errors)),
        )
