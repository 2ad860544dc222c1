"""Steps of a real engine to time, each beside the work that it cannot avoid."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from benchmarks.first_contact.session import Session
from benchmarks.floors import BYTES_PER_VALUE, step_work
from core import LLM, LLMEngine, LoRARequest, SamplingParams
from core.plugin import Graph
from core.sampling_params import RequestOutputKind

TOKEN_IDS = range(3, 256)
SPARE_TOKENS = 64
"""What a request may generate while it waits for the others' prompts."""


class Prepared(NamedTuple):
    run: Callable[[], float]
    """Does the work some times, and returns how many."""
    chunks: list[tuple[int, int]]
    """Each sequence's cached and new tokens, in one of those times."""


Scenario = Callable[[], AbstractContextManager[Prepared]]


class Steps:
    """Makes scenarios for one model. A decode is repeated `count` times."""

    def __init__(
        self,
        session: Session,
        llm: LLM,
        graph: Graph,
        count: int,
        adapters: Sequence[LoRARequest | None] = (None,),
        cache_itemsize: int = BYTES_PER_VALUE,
    ) -> None:
        self._session, self._llm, self._count = session, llm, count
        self._engine, self._rng = LLMEngine(llm), random.Random(0)
        self._work = functools.partial(step_work, graph, cache_itemsize=cache_itemsize)
        self._ids, self._adapters = map(str, itertools.count()), itertools.cycle(adapters)
        self._is_encoder = graph.is_encoder

    def decode(self, lengths: Sequence[int], **sampling: Any) -> Scenario:
        @contextlib.contextmanager
        def scenario() -> Iterator[Prepared]:
            def run() -> float:
                return sum(self._step().total() for _ in range(self._count)) / len(lengths)

            with self._running(lengths, sampling):
                yield Prepared(run, [(length + self._count // 2, 1) for length in lengths])

        return scenario

    def prompt(self, length: int, beside: Sequence[int] = ()) -> Scenario:
        """The time to a prompt's first token, while requests of the lengths `beside` decode."""

        @contextlib.contextmanager
        def scenario() -> Iterator[Prepared]:
            prompt = self._tokens(length)

            def run() -> float:
                if self._is_encoder:
                    self._llm.embed([prompt], use_tqdm=False)
                    return 1
                name = self._add(prompt, 1, {})
                while name not in self._step():
                    pass
                return 1

            with self._running(beside, {}):
                yield Prepared(run, [(0, length), *((each, 1) for each in beside)])

        return scenario

    def time(self, scenario: Scenario) -> dict[str, float]:
        with scenario() as (run, chunks):
            began = time.perf_counter()
            times = run()
            seconds = (time.perf_counter() - began) / times
        work = self._work(chunks)
        return {"seconds": seconds, "floor": self._session.floor(work), **work._asdict()}

    def profile(self, scenario: Scenario) -> dict[str, Any]:
        """The time in kernels. Once it has started, the profiler slows the process's launches."""
        session, profiler = self._session, torch.profiler
        activity = getattr(profiler.ProfilerActivity, session.device.upper())
        with scenario() as (run, chunks):
            session.api.synchronize()
            with profiler.profile(activities=[activity]) as recorded:
                times = run()
                session.api.synchronize()
        kernels: dict[str, dict[str, float]] = {}
        for event in recorded.events():
            if event.device_type.name == activity.name:
                own = kernels.setdefault(event.name[:120], {"us": 0, "launches": 0})
                own["us"] += event.time_range.elapsed_us() / times
                own["launches"] += 1 / times
        if not kernels:
            raise RuntimeError("The profiler recorded no kernel")
        return {
            "seconds": sum(own["us"] for own in kernels.values()) / 1e6,
            "floor": session.floor(self._work(chunks)),
            "kernels": dict(sorted(kernels.items(), key=lambda pair: -pair[1]["us"])),
        }

    @contextlib.contextmanager
    def _running(self, lengths: Sequence[int], sampling: dict[str, Any]) -> Iterator[None]:
        """Requests that are all decoding. The longest begin first, so that none waits for long."""
        names: list[str] = []
        try:
            for length, count in sorted(Counter(lengths).items(), reverse=True):
                most = self._count + self._session.size(SPARE_TOKENS, 12)
                new = [self._add(self._tokens(length), most, sampling) for _ in range(count)]
                names, waiting = names + new, set(new)
                while waiting:
                    waiting -= self._step().keys()
            if names:
                self._step()  # It may have been planned while the last prompt was in flight.
            yield
            if self._engine.get_num_unfinished_requests() < len(names):
                raise RuntimeError(f"The {len(names)} requests did not all run at once")
        finally:
            self._engine.abort_request(names)
            self._session.api.synchronize()  # A step in flight would delay the next scenario.

    def _tokens(self, length: int) -> list[int]:
        return self._rng.choices(TOKEN_IDS, k=length)

    def _add(self, prompt: list[int], most: int, sampling: dict[str, Any]) -> str:
        given: dict[str, Any] = {
            "temperature": 0,
            "ignore_eos": True,
            "output_kind": RequestOutputKind.DELTA,
        }
        params = SamplingParams(**given | sampling, max_tokens=most)
        adapter = next(self._adapters)
        return self._engine.add_request(next(self._ids), prompt, params, lora_request=adapter)

    def _step(self) -> Counter[str]:
        """The new tokens of each request."""
        made: Counter[str] = Counter()
        for output in self._engine.step():
            if (choice := output.outputs[0]).finish_reason == "error":
                raise RuntimeError(choice.stop_reason)
            made[output.request_id] = len(choice.token_ids)
        if not made and not self._engine.has_unfinished_requests():
            raise RuntimeError("The requests ended early")
        return +made
