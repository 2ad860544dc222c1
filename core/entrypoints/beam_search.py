"""Beam search, as a loop over requests of one token that share the prefix cache."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from core.config import EngineConfig
from core.engine.input_processor import InputProcessor, LoRARequests
from core.engine.prompts import prompt_list
from core.engine.request import Request, ResumeState
from core.engine.resolved_params import ResolvedParams
from core.engine.shared_engine import SharedEngine
from core.entrypoints.progress import Progress
from core.loader.model_info import ModelInfo
from core.outputs import FinishReason, RequestMetrics, TokenLogprobs
from core.sampling_params import BeamSearchParams, Prompt, SamplingParams


@dataclass
class BeamSearchSequence:
    tokens: list[int]
    """The prompt and the output, with its EOS token. `text` also begins with the prompt."""
    logprobs: list[TokenLogprobs]
    """The candidates at each position of the output."""
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best beam comes first."""


@dataclass
class _Search:
    """One prompt's beams. Those that are open all have the same length."""

    request: Request
    params: BeamSearchParams
    endings: dict[int, int | None]
    """The tokens that end a beam, each with its `stop_reason`."""
    open: list[BeamSearchSequence] = field(init=False)
    ended: list[BeamSearchSequence] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.open = [BeamSearchSequence(self.request.prompt_tokens, [])]

    def extend(self, candidates: list[TokenLogprobs]) -> None:
        """Add a token to the best beams, given the candidates of each open one."""
        width, length = self.params.beam_width, len(self.open[0].logprobs) + 1
        limit = self.request.max_length - len(self.request.prompt_tokens)
        choices = [
            (beam.cum_logprob + entry.logprob, beam, token, entries)
            for beam, entries in zip(self.open, candidates, strict=True)
            for token, entry in entries.items()
        ]
        self.open = []
        for total, beam, token, entries in sorted(choices, key=lambda choice: -choice[0]):
            if token in self.endings or len(self.open) < width:
                new = BeamSearchSequence([*beam.tokens, token], [*beam.logprobs, entries], total)
                if token in self.endings:
                    new.finish_reason, new.stop_reason = "stop", self.endings[token]
                (self.ended if new.finish_reason else self.open).append(new)
        if length == limit:
            self.ended += [replace(beam, finish_reason="length") for beam in self.open]
            self.open = []
        self.ended = heapq.nlargest(width, self.ended, key=self._score)
        if self.open and len(self.ended) == width:
            # A beam's log-probability can only fall, which bounds the score that it may reach.
            best = max(self._score(self.open[0], final) for final in (length + 1, limit))
            if best <= self._score(self.ended[-1]):
                self.open = []

    def _score(self, beam: BeamSearchSequence, length: int = 0) -> float:
        return beam.cum_logprob / math.pow(length or len(beam.logprobs), self.params.length_penalty)


class _Scorer:
    """Finds the likeliest next tokens of beams, with the model's own log-probabilities."""

    def __init__(
        self, engine: SharedEngine, model: ModelInfo, config: EngineConfig, params: BeamSearchParams
    ) -> None:
        def resolve(mode: str, count: int) -> ResolvedParams:
            options = {"max_logprobs": -1, "logprobs_mode": mode}
            one_token = SamplingParams(
                temperature=0,
                logprobs=count,
                ignore_eos=True,
                detokenize=False,
                allowed_token_ids=params.allowed_token_ids,
            )
            return ResolvedParams(one_token, model, config.model_copy(update=options))

        self._engine, self._ids, count = engine, itertools.count(), 2 * params.beam_width
        restricted = params.allowed_token_ids is not None
        self._raw = resolve("raw_logprobs", 0 if restricted else count)
        self._allowed = resolve("processed_logprobs", count) if restricted else None

    def candidates(self, searches: list[_Search]) -> list[TokenLogprobs]:
        raw = self._run(searches, self._raw)
        if self._allowed is None:
            return [_finite(entries) for entries in raw]
        # The allowed tokens come normalised among themselves. The best one's raw value undoes that.
        found = self._run(searches, self._allowed)
        for entries, best in zip(found, raw, strict=True):
            ((token, entry),) = best.items()
            shift = entry.logprob - entries[token].logprob
            for each in entries.values():
                each.logprob += shift
        return [_finite(entries) for entries in found]

    def _run(self, searches: list[_Search], resolved: ResolvedParams) -> list[TokenLogprobs]:
        requests = [
            self._request(each.request, beam, resolved) for each in searches for beam in each.open
        ]
        with contextlib.closing(self._engine.generate(requests, streamed=False)) as steps:
            outputs = {each.request_id: each.outputs[0] for step in steps for each in step}
        found = []
        for request in requests:
            if request.error or not (logprobs := outputs[request.id].logprobs):
                raise request.error or RuntimeError("The beam search was aborted")
            found += logprobs
        return found

    def _request(self, first: Request, beam: BeamSearchSequence, params: ResolvedParams) -> Request:
        """The prompt's request, with its adapter and images, resumed after the beam's tokens."""
        return replace(
            first,
            id=f"{first.id}-{next(self._ids)}",
            resolved=params,
            max_length=len(beam.tokens) + 1,
            earlier=[ResumeState(array("i", beam.tokens[len(first.prompt_tokens) :]))],
            metrics=RequestMetrics(time.time()),
        )


def _finite(entries: TokenLogprobs) -> TokenLogprobs:
    return {token: entry for token, entry in entries.items() if math.isfinite(entry.logprob)}


class BeamSearchMethods:
    _shared: SharedEngine
    _processor: InputProcessor
    _config: EngineConfig

    def beam_search(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: bool | Callable[..., Any] = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The best beams of each prompt, searching `concurrency_limit` prompts at a time."""
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be core.BeamSearchParams, not {params!r:.100}")
        if concurrency_limit is not None and not (
            isinstance(concurrency_limit, int) and concurrency_limit >= 1
        ):
            raise ValueError(
                f"concurrency_limit={concurrency_limit!r:.40} must be an integer of at least 1"
            )
        params, processor = BeamSearchParams(**vars(params)), self._processor
        prompts = prompt_list(prompts)
        scorer = _Scorer(self._shared, processor.model, self._config, params)
        whole = SamplingParams(max_tokens=params.max_tokens, ignore_eos=params.ignore_eos, seed=0)
        requests = processor.admit(
            prompts, [whole] * len(prompts), priority=priority, lora_request=lora_request
        )
        searches = [_Search(each, params, each.resolved.stop_reasons) for each in requests]

        def status() -> tuple[int, int, str]:
            return sum(not search.open for search in searches), len(searches), ""

        waiting, running = iter(searches), list[_Search]()
        room = concurrency_limit or len(searches)
        with contextlib.closing(Progress(status, use_tqdm, "Searching", "prompt")) as progress:
            while running := running + list(itertools.islice(waiting, room - len(running))):
                candidates = iter(scorer.candidates(running))
                for search in running:
                    search.extend([next(candidates) for _ in search.open])
                running = [search for search in running if search.open]
                progress.update()
            progress.finish()
        if tokenizer := processor.model.tokenizer:
            hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
            for beam in itertools.chain.from_iterable(search.ended for search in searches):
                beam.text = tokenizer.decode([each for each in beam.tokens if each not in hidden])
        return [BeamSearchOutput(search.ended) for search in searches]
