"""Starts a model's data-parallel replicas, reads their reports, and restarts any that die."""

from __future__ import annotations

import logging
import threading
from collections.abc import AsyncGenerator
from dataclasses import replace

from core.config import EngineConfig
from core.engine.client.feeding import feed, in_parts
from core.engine.client.fleet import Fleet
from core.engine.client.load_balancing import Backlog
from core.engine.client.messages import Ready
from core.engine.client.metrics import EngineMetrics, ModelMetrics
from core.engine.client.replica import Replica
from core.engine.client.router import ReplicaState, Router
from core.engine.input_processor import InputProcessor
from core.engine.pooling.processor import PoolingProcessor
from core.engine.request import Request
from core.errors import BackendError
from core.loader import chat_template
from core.loader.model_info import load_model_info
from core.outputs import RequestOutput

log = logging.getLogger(__name__)

MAX_BACKOFF = 60
"""The most seconds between attempts to restart a replica. The wait starts at one and doubles."""


class EngineClient:
    """The parent's handle on all replicas. A lone replica is not restarted: its death is fatal."""

    def __init__(
        self, config: EngineConfig, name: str | None = None, verified: bool = False
    ) -> None:
        """With `verified` or several replicas, all engines must load files of the same `digest`."""
        verified |= config.data_parallel_size > 1
        self.chat_template = chat_template.read_template(config.chat_template)
        self.router = Router(routed=config.data_parallel_size > 1)
        self.metrics = ModelMetrics(name or config.model)
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._replicas: list[Replica] = []
        try:
            count = config.data_parallel_size
            self._replicas.extend(Replica(config, index, verified) for index in range(count))
            self.model = load_model_info(config)
            if self.model.tokenizer:  # Import transformers now; later it would stall streams.
                _ = self.model.tokenizer.hf_tokenizer
            self.digest = self.model.files.digest() if verified else None
            ready = [replica.ready() for replica in self._replicas]
            self.model.files.check_unchanged()
            for each in ready:
                self._check_digest(each.digest)
        except BaseException:
            for replica in self._replicas:
                replica.stop(0)
            raise
        self.device, self.dtype = ready[0].device, ready[0].dtype
        self.model = replace(self.model, images_refusal=ready[0].images_refusal)
        self.fleet = Fleet(self.model, self.dtype, self.router)
        # A replica that restarts must load the same commit, even if the branch has moved.
        self.config = config.model_copy(update={"device": self.device, **self.model.commits})
        self.max_num_seqs = sum(each.max_num_seqs for each in ready)
        self._step_tokens = sum(each.step_tokens for each in ready)
        limits = ready[0].max_model_len, min(each.capacity for each in ready)
        self.processor = InputProcessor(self.model, config, *limits)
        self.processor.prepare_to_send()
        self.pooling = PoolingProcessor(self.model, config, *limits) if self.model.pooling else None
        for index, each in enumerate(ready):
            self._register(index, each)
            self._threads.append(
                threading.Thread(target=self._watch, args=[index], name="core-reports", daemon=True)
            )
        for thread in self._threads:
            thread.start()

    def run(self, requests: list[Request]) -> AsyncGenerator[list[RequestOutput], None]:
        """Yield the outputs of one call as they arrive. Closing this early aborts the requests.

        A pooling model gets them a step's worth at a time, since a call may have thousands.
        """
        if self.pooling is None:
            return feed(self.router, [requests])
        return feed(self.router, in_parts(requests, self._step_tokens, self.max_num_seqs))

    def stop(self) -> None:
        """Fail all open requests, and ask the engines to exit. Safe on any thread, at any time."""
        if self.router.is_inherited:
            return
        self._closed.set()
        self.router.shut(BackendError("The engine has been shut down"))
        for replica in self._replicas:
            replica.interrupt()

    def close(self) -> None:
        """Stop, and wait until the engines have ended."""
        self.stop()
        for thread in self._threads:
            thread.join()

    def _register(self, index: int, ready: Ready) -> None:
        metrics = EngineMetrics(self.metrics, index, self.config, ready)
        cached = ready.capacity * ready.caches_prefixes
        self.fleet.join(index, ReplicaState(self._replicas[index], metrics, Backlog(cached)))

    def _watch(self, index: int) -> None:
        while True:
            try:
                while True:
                    self.router.report(index, self._replicas[index].receive())
            except Exception as error:
                self._on_death(index, error)
            if len(self._replicas) == 1 or not self._restart(index):
                return

    def _on_death(self, index: int, error: Exception) -> None:
        if not self._closed.is_set():
            log.error("%s has stopped: %s", self._replicas[index].name, error.__cause__ or error)
        if len(self._replicas) == 1:
            self.router.shut(error)
        self.router.replica_down(index, error)
        self._replicas[index].stop()

    def _restart(self, index: int) -> bool:
        """Retry until the replica is up. If no other is up, one failure shuts the router."""
        backoff, name = 1, self._replicas[index].name
        while not self.router.error:
            try:
                self._check_digest(self.model.files.digest())
                self._replicas[index] = Replica(self.config, index, verified=True)
                if self._closed.is_set():
                    self._replicas[index].interrupt()
                ready = self._replicas[index].ready(again=True)
                self._check_digest(ready.digest)
                self._check_capacity(ready.capacity)
                self._register(index, ready)
            except Exception as error:
                self._replicas[index].stop()
                if not self.router.num_replicas_up or self._closed.is_set():
                    self.router.shut(error)
                    break
                log.error("%s failed to start again; next try in %d s: %s", name, backoff, error)
                self._closed.wait(backoff)
                backoff = min(2 * backoff, MAX_BACKOFF)
            else:
                log.warning("%s is up again", name)
                return True
        return False

    def _check_digest(self, digest: str | None) -> None:
        if digest != self.digest:
            raise ValueError(
                "The model's files have changed since the start, and replicas must not serve two "
                "sets of weights; put the files back, or start again"
            )

    def _check_capacity(self, tokens: int) -> None:
        """Free memory varies, and an admitted request must fit in any replica's KV cache."""
        if tokens < min(self.processor.capacity, self.processor.max_model_len):
            raise ValueError(
                f"Its KV cache now holds only {tokens} tokens; free some memory, "
                "or set kv_cache_memory_bytes"
            )
