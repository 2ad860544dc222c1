"""The counts behind `LLM.get_metrics`. They are plain numbers, so that counting costs little."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass

from core.engine.engine import Engine
from core.engine.request import PendingOutputs, Request
from core.engine.shared_engine import SharedEngine
from core.loader.model_info import ModelInfo
from core.metrics import SECONDS, TOKENS, Counter, Gauge, Histogram, Metric, Vector
from core.outputs import RequestOutput

COUNTERS = "prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits"
HISTOGRAMS = (
    "e2e_request_latency_seconds", "request_decode_time_seconds", "request_generation_tokens",
    "request_max_num_generation_tokens", "request_prefill_time_seconds", "request_prompt_tokens",
    "request_queue_time_seconds", "request_time_per_output_token_seconds",
    "time_to_first_token_seconds",
)  # fmt: skip


class _Buckets:
    def __init__(self, name: str) -> None:
        self._name, self._sum = name, 0.0
        self._bounds = SECONDS if name.endswith("seconds") else TOKENS
        self._counts = [0] * (len(self._bounds) + 1)

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self) -> Histogram:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return Histogram(self._name, {}, buckets["+Inf"], self._sum, buckets)


@dataclass(slots=True)
class _Progress:
    lengths: list[int]
    """The tokens of each sequence so far."""
    unfinished: int
    started: bool = False


class MeteredEngine(SharedEngine):
    """Counts the outputs as callers take them, and a request that its caller left as aborted."""

    def __init__(self, engine: Engine, model: ModelInfo, model_name: str) -> None:
        super().__init__(engine, model)
        self._labels = {"model_name": model_name, "engine": "0"}
        self._open: dict[str, _Progress] = {}
        self._totals = dict.fromkeys(COUNTERS, 0)
        self._ended = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self._histograms = {name: _Buckets(name) for name in HISTOGRAMS}

    def leave(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if progress := self._open.pop(request_id, None):
                self._ended["abort"] += progress.unfinished
        super().leave(request_ids)

    def metrics(self) -> list[Metric]:
        found = self.locked(self._of_the_engine)
        found += [Counter(name, {}, value) for name, value in self._totals.items()]
        for reason, count in self._ended.items():
            found.append(Counter("request_success", {"finished_reason": reason}, count))
        found += [each.read() for each in self._histograms.values()]
        for metric in found:
            metric.name, metric.labels = f"vllm:{metric.name}", self._labels | metric.labels
        return found

    def _of_the_engine(self) -> list[Metric]:
        engine = self._engine
        found: list[Metric] = [
            Gauge("num_requests_running", {}, len(engine.scheduler.running)),
            Gauge("num_requests_waiting", {}, engine.queued),
            Gauge("kv_cache_usage_perc", {}, engine.scheduler.cache.usage),
            Counter("num_preemptions", {}, engine.scheduler.preemptions),
        ]
        if speculator := engine.speculator:
            found += [
                Counter("spec_decode_num_drafts", {}, speculator.drafts),
                Counter("spec_decode_num_draft_tokens", {}, speculator.drafted),
                Counter("spec_decode_num_accepted_tokens", {}, speculator.accepted),
                Vector("spec_decode_num_accepted_tokens_per_pos", {}, [*speculator.accepted_at]),
            ]
        return found

    def _add(self, requests: list[Request], pending: PendingOutputs, streamed: bool) -> None:
        super()._add(requests, pending, streamed)
        for request in requests:
            count = request.resolved.params.n
            self._open[request.id] = _Progress([0] * count, count)

    def _take(self, pending: PendingOutputs) -> list[RequestOutput]:
        outputs = super()._take(pending)
        for output in outputs:
            if progress := self._open.get(output.request_id):
                self._count(output, progress)
        return outputs

    def _count(self, output: RequestOutput, progress: _Progress) -> None:
        totals = self._totals
        if not progress.started and output.metrics.first_scheduled_time is not None:
            progress.started, prompt = True, len(output.prompt_token_ids)
            totals["prompt_tokens"] += prompt
            totals["prefix_cache_queries"] += prompt * self._engine.scheduler.cache.prefix_caching
            totals["prefix_cache_hits"] += output.num_cached_tokens
        for each in output.outputs:
            count = len(each.token_ids)
            progress.lengths[each.index] += count
            totals["generation_tokens"] += count
            if each.finish_reason:
                self._ended[each.finish_reason] += 1
                progress.unfinished -= 1
        if output.finished:
            self._open.pop(output.request_id, None)
            for name, value in _observations(output, progress.lengths):
                self._histograms[name].observe(value)


def _observations(output: RequestOutput, lengths: list[int]) -> list[tuple[str, float]]:
    times, longest = output.metrics, max(lengths)
    assert times.finished_time is not None
    found = [
        ("e2e_request_latency_seconds", times.finished_time - times.arrival_time),
        ("request_prompt_tokens", len(output.prompt_token_ids)),
        ("request_max_num_generation_tokens", longest),
        *(("request_generation_tokens", length) for length in lengths),
    ]
    if times.first_scheduled_time and times.first_token_time:
        decoding = times.finished_time - times.first_token_time
        found += [
            ("time_to_first_token_seconds", times.first_token_time - times.arrival_time),
            ("request_queue_time_seconds", times.first_scheduled_time - times.arrival_time),
            ("request_prefill_time_seconds", times.first_token_time - times.first_scheduled_time),
            ("request_decode_time_seconds", decoding),
        ]
        if longest > 1:
            found.append(("request_time_per_output_token_seconds", decoding / (longest - 1)))
    return found
