"""Prometheus metrics, under the names that dashboards made for vLLM read."""

from __future__ import annotations

import functools
import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from core.config import EngineConfig
from core.engine.client.inflight import InflightRequest
from core.engine.client.messages import EngineStats, Ready
from core.engine.pooling.request import PooledOutput
from core.executor.memory import DEFAULT_UTILIZATION
from core.metrics import SECONDS, TOKENS
from core.outputs import RequestOutput

LABELS = ["model_name", "engine"]


class ModelMetrics:
    """One model's metrics. Each has its own registry, so that a process can hold several."""

    def __init__(self, model_name: str) -> None:
        self.registry = CollectorRegistry()
        self.model_name = model_name
        self._families: dict[str, Any] = {}

    def series(self, kind: Any, engine: int, name: str, meaning: str, **labels: object) -> Any:
        if name not in self._families:
            buckets = SECONDS if name.endswith("seconds") else TOKENS
            options = {"buckets": buckets} if kind is Histogram else {}
            whole_name = name if ":" in name else f"vllm:{name}"
            self._families[name] = kind(
                whole_name, meaning, [*LABELS, *labels], registry=self.registry, **options
            )
        return self._families[name].labels(self.model_name, engine, *labels.values())

    def values(self, name: str) -> list[float]:
        """The value of a gauge or a counter, in each of its series."""
        (family,) = self._families[name].collect()
        return [each.value for each in family.samples if not each.name.endswith("_created")]


class EngineMetrics:
    """The series of one replica."""

    def __init__(
        self, metrics: ModelMetrics, engine: int, config: EngineConfig, ready: Ready
    ) -> None:
        gauge = functools.partial(metrics.series, Gauge, engine)
        counter = functools.partial(metrics.series, Counter, engine)
        histogram = functools.partial(metrics.series, Histogram, engine)

        self._running = gauge("num_requests_running", "Sequences that hold KV cache")
        self._waiting = gauge("num_requests_waiting", "Sequences in the queue")
        self._usage = gauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1")
        self._preemptions = counter("num_preemptions", "Sequences preempted")
        self._compilations = counter("core:compilations", "Graphs compiled after warm-up")
        self._drafted = counter("spec_decode_num_draft_tokens", "Draft tokens proposed")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens processed")
        self._generated = counter("generation_tokens", "Tokens generated")
        self._queries = counter("prefix_cache_queries", "Tokens looked up in the prefix cache")
        self._hits = counter("prefix_cache_hits", "Tokens found in the prefix cache")
        self._finished = {
            reason: counter("request_success", "Sequences ended", finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self._gap = histogram("inter_token_latency_seconds", "From one output to the next")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the end")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step")
        self._prefill = histogram("request_prefill_time_seconds", "First step to first token")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the end")
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "Decode time over the tokens after the first"
        )
        self._step_sizes = histogram("iteration_tokens_total", "Tokens computed in a step")
        self._longest = histogram("request_max_num_generation_tokens", "A request's longest output")
        self._prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt")
        self._output_sizes = histogram("request_generation_tokens", "Tokens in an output")
        self._caching = ready.caches_prefixes
        gauge(
            "cache_config_info",
            "The KV cache, in labels",
            block_size=ready.block_size,
            num_gpu_blocks=ready.blocks,
            enable_prefix_caching=config.enable_prefix_caching,
            cache_dtype=config.kv_cache_dtype,
            gpu_memory_utilization=config.gpu_memory_utilization or DEFAULT_UTILIZATION,
        ).set(1)

    def record_stats(self, stats: EngineStats) -> None:
        self._running.set(stats.running)
        self._waiting.set(stats.waiting)
        self._usage.set(stats.cache_usage)
        if stats.step_tokens:
            self._step_sizes.observe(stats.step_tokens)
        if stats.preemptions or stats.compilations:
            self._preemptions.inc(stats.preemptions)
            self._compilations.inc(stats.compilations)
        if stats.drafted:
            self._drafted.inc(stats.drafted)
            self._accepted.inc(stats.accepted)

    def record_output(
        self, inflight: InflightRequest, output: RequestOutput, failed: bool = False
    ) -> None:
        """Call this after `inflight.record(output)`."""
        now, times, prompt = time.time(), output.metrics, len(output.prompt_token_ids)
        tokens = sum([len(each.token_ids) for each in output.outputs])
        if tokens or isinstance(output, PooledOutput):
            self._generated.inc(tokens)
            if inflight.last_token_time is None:
                self._first.observe(now - times.arrival_time)
                self._prompt_tokens.inc(prompt)
                self._queries.inc(prompt * self._caching)
                self._hits.inc(output.num_cached_tokens)
            else:
                self._gap.observe(now - inflight.last_token_time)
            inflight.last_token_time = now
        if not output.finished:
            return
        self._whole.observe(now - times.arrival_time)
        self._prompt_sizes.observe(prompt)
        for delivered in inflight.delivered:
            self._finished["error" if failed else delivered.finish_reason or "abort"].inc()
            self._output_sizes.observe(len(delivered.tokens))
        longest = max(len(delivered.tokens) for delivered in inflight.delivered)
        self._longest.observe(longest)
        if times.first_scheduled_time and times.first_token_time:
            self._queue.observe(times.first_scheduled_time - times.arrival_time)
            self._prefill.observe(times.first_token_time - times.first_scheduled_time)
            self._decode.observe(now - times.first_token_time)
            if longest > 1:
                self._per_token.observe((now - times.first_token_time) / (longest - 1))
