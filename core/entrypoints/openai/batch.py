"""Runs a batch file, a window of requests at a time, and writes each result as it finishes."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import field_validator
from tqdm.auto import tqdm

from core.entrypoints.openai import pooling
from core.entrypoints.openai.batch_files import REMEDY, Results, digest_of
from core.entrypoints.openai.chat import ChatResponseBuilder
from core.entrypoints.openai.completions import CompletionResponseBuilder
from core.entrypoints.openai.responses import ResponsesBuilder
from core.entrypoints.serving.body import Body, read_json
from core.entrypoints.serving.errors import describe
from core.entrypoints.serving.fields import log_once
from core.entrypoints.serving.response import ResponseBuilder
from core.entrypoints.serving.sampled_body import SAMPLING_FIELDS
from core.entrypoints.serving.service import Endpoint, Service

log = logging.getLogger(__name__)

NOT_FINGERPRINTED = {
    "batch_invariant", "block_size", "chat_template", "data_parallel_size", "device",
    "distributed_executor_backend", "distributed_timeout_seconds", "download_dir", "dtype",
    "enable_auto_tool_choice", "enable_prefix_caching", "enforce_eager", "generation_config",
    "gpu_memory_utilization", "hf_token", "kv_cache_memory_bytes", "max_logprobs", "max_model_len",
    "max_num_batched_tokens", "max_num_seqs", "model", "num_gpu_blocks_override",
    "pipeline_parallel_size", "revision", "served_model_name", "speculative_config",
    "tensor_parallel_size", "tokenizer", "tokenizer_revision", "trust_request_chat_template",
    "enable_lora", "lora_modules", "lora_target_modules", "max_lora_rank", "max_loras",
    "allowed_local_media_path", "allowed_media_domains", "language_model_only",
    "limit_mm_per_prompt", "mm_processor_cache_gb",
}  # fmt: skip
"""Options left out of the fingerprint: they change only rounding, or it hashes their effect."""
ENDPOINTS: dict[str, Endpoint[ResponseBuilder]] = {
    "/v1/chat/completions": ChatResponseBuilder,
    "/v1/completions": CompletionResponseBuilder,
    "/v1/responses": ResponsesBuilder,
    **{path: endpoint for path, endpoint, _ in pooling.ROUTES},
}
MAX_OPEN_BYTES = 1 << 30
"""Of the lines that are open, which may hold images."""
MAX_POOLED_BYTES = 1 << 20
"""Of the lines that a pooling model has open, beyond the first two. Open lines take turns, so many
large ones would fill the memory and all finish late, with nothing to resume from."""
LINE_KEYS = {"custom_id", "method", "url", "body"}
KEEP_REMEDY = "or pass --keep-earlier-results"


class BatchLine(Body):
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]

    @field_validator("url")
    @classmethod
    def _is_known(cls, url: str) -> str:
        if url not in ENDPOINTS:
            raise ValueError(f"choose from {', '.join(ENDPOINTS)}")
        return url


def fingerprint(service: Service) -> str:
    """A hash of the weights and settings. Results store it, so the recipe must never change."""
    client = service.client
    given = (each.model_dump(exclude_defaults=True) for each in (client.config, service.options))
    settings = {k: v for each in given for k, v in each.items() if k not in NOT_FINGERPRINTED}
    if adapters := service.model.adapters.digests():
        settings["lora_modules"] = sorted(adapters.items())
    outcomes = client.dtype, client.processor.max_model_len, client.chat_template
    digest = digest_of(client.digest, settings, outcomes, client.model.generation_defaults)
    return f"fp_{digest[:16]}"


def check_requests(
    results: Results, lines: Iterable[tuple[int, bytes]], model: str, keep_all: bool
) -> None:
    """Raise unless the earlier results answer exactly the requests in `lines`."""
    unmatched = dict(results.earlier)
    for _, data in lines:
        try:
            value = read_json(data)
            if (custom_id := _custom_id(value)) not in unmatched:
                continue
            request = _read(value, custom_id, model)[1]
        except ValueError:  # The run itself reports a bad line.
            continue
        if unmatched.pop(custom_id).request != request:
            raise ValueError(
                f"{results.path} answers {custom_id!r:.100} for another request or model; {REMEDY}"
            )
    if unmatched and not keep_all:
        raise ValueError(
            f"{results.path} has a result for {next(iter(unmatched))!r:.100}, which the input "
            f"does not ask for; {REMEDY}, {KEEP_REMEDY}"
        )


class BatchRunner:
    def __init__(self, service: Service, results: Results, keep_all: bool = False) -> None:
        """Unless `keep_all`, raises if earlier results may be of other weights or settings."""
        self.counts: Counter[str] = Counter(succeeded=0, failed=0)
        self._service = service
        self._results = results
        self._line_of: dict[str, int] = {}
        self._fingerprint = fingerprint(service)
        others = {each.fingerprint for each in results.earlier.values()} - {self._fingerprint}
        if others and not keep_all:
            origin = "come from other" if any(others) else "do not record their"
            raise ValueError(
                f"The results in {results.path} {origin} weights or settings; {REMEDY}, "
                f"{KEEP_REMEDY} to add to them all the same"
            )
        results.drop_failures()

    async def run(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """A bad line gets an error result. Other faults, such as a dead engine, are raised."""
        client = self._service.client
        most = 2 * client.max_num_seqs  # Twice a step's, so that the engine's queue never empties.
        room = MAX_POOLED_BYTES if client.pooling else MAX_OPEN_BYTES
        sizes: dict[asyncio.Task[str], int] = {}
        ended: asyncio.Queue[asyncio.Task[str]] = asyncio.Queue()
        with tqdm(desc="Running", unit=" requests", delay=2) as bar:

            async def count_one() -> int:
                task = await ended.get()
                self.counts[task.result()] += 1
                bar.update()
                return sizes.pop(task)

            try:
                for number, data in lines:
                    task = asyncio.create_task(self._run_line(number, data))
                    task.add_done_callback(ended.put_nowait)
                    sizes[task], room = len(data), room - len(data)
                    while len(sizes) >= most or (room < 0 and len(sizes) > 1):
                        room += await count_one()
                while sizes:
                    await count_one()
            finally:
                for task in sizes:
                    task.cancel()
                await asyncio.gather(*sizes, return_exceptions=True)

    async def _run_line(self, number: int, data: bytes) -> str:
        service, custom_id, id = self._service, None, uuid.uuid4().hex
        try:
            value = read_json(data)
            custom_id = _custom_id(value)
            if (first := self._line_of.setdefault(custom_id, number)) != number:
                raise ValueError(f"Line {first} has the same custom_id; give each its own")
            line, id = _read(value, custom_id, service.names[0])
            if custom_id in self._results.earlier:
                return "done earlier"
            _check_other_keys(value, line)
            status, result = 200, await self._response(line, id, data)
        except Exception as error:
            if service.client.router.error:
                raise
            status, result = describe(error)
            result["error"]["message"] = f"Line {number}: {result['error']['message']}"
            # The message may quote the request, so it stays out of the log.
            log.warning("Line %d failed with status %d; its result says why", number, status)
        self._results.write(custom_id, id, status, result)
        return "succeeded" if status == 200 else "failed"

    async def _response(self, line: BatchLine, id: str, data: bytes) -> dict[str, Any]:
        service = self._service
        body = line.body | {"stream": False, "stream_options": None}
        builder = await service.prepare(lambda model, _: ENDPOINTS[line.url](model, body), data)
        for index, request in enumerate(builder.requests):
            if request.resolved.params.seed is None:  # A resumed run must give the same samples.
                request.seed = int(digest_of(service.client.config.seed, id, index)[:16], 16)
        await service.finish(builder)
        whole = await service.serialize(builder, builder.whole)
        return whole | {"system_fingerprint": self._fingerprint}


def _read(value: dict[str, Any], custom_id: str, model: str) -> tuple[BatchLine, str]:
    """Validate a line. Also returns its digest, which becomes the id of its result."""
    _check_case(value)
    line = BatchLine.read({name: value.get(name) for name in BatchLine.model_fields})
    return line, digest_of(model, custom_id, line.url, line.body)


def _check_other_keys(value: dict[str, Any], line: BatchLine) -> None:
    """A line may carry its author's own columns, but a setting there would have no effect."""
    for name in sorted(value.keys() - {*LINE_KEYS, *line.body}):
        if name.strip().lower() in SAMPLING_FIELDS and value[name] is not None:
            raise ValueError(f'{name} stands beside "body", where it would do nothing; move it in')
        log_once(name)


def _check_case(value: dict[str, Any]) -> None:
    """Refuse a key such as "URL", which would otherwise pass for one of the author's columns."""
    for name in sorted(value.keys() - LINE_KEYS):
        if (meant := name.strip().lower()) in LINE_KEYS:
            raise ValueError(f"There is no key {name!r:.100}; did you mean {meant!r}?")


def _custom_id(line: Any) -> str:
    match line:
        case {"custom_id": str() | int() as custom_id}:
            return str(custom_id)
        case dict():
            _check_case(line)
    raise ValueError('A line is a JSON object with a "custom_id", a "url" and a "body"')
