"""The state of a request, and of each of its `n` sequences."""

from __future__ import annotations

import hashlib
import time
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from core.engine.block_table import BlockTable
from core.engine.detokenizer import ContentFinder, OutputText
from core.engine.resolved_params import ResolvedParams
from core.outputs import (
    CompletionOutput,
    FinishReason,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
)

if TYPE_CHECKING:
    from core.engine.structured_output import Matcher
    from core.loader.adapters import Adapter
    from core.models.vision.prompt_image import PromptImage
    from core.plugin.step import Floats

PendingOutputs = dict["Request", None]
"""One caller's requests that have unread output, as an ordered set."""


@dataclass(slots=True)
class ResumeState:
    """The output of one sequence that its caller has already received."""

    tokens: array[int] = field(default_factory=lambda: array("i"))
    cumulative_logprob: float = 0.0
    finish_reason: FinishReason | None = None


@dataclass(slots=True, eq=False)
class Request:
    """A request is plain data until `start`, so it may be sent to an engine in another process."""

    id: str
    prompt: str | None
    prompt_tokens: list[int]
    resolved: ResolvedParams
    max_length: int
    """The most tokens that prompt and output may have together."""
    seed: int = 0
    earlier: list[ResumeState] = field(default_factory=list)
    """Each sequence's output so far, if the request was paused or its engine died."""
    salt: bytes = b""
    """Seeds the block hashes, so that only requests with the same salt share cached prefixes."""
    priority: int = 0
    """A lower value is more urgent."""
    adapter: Adapter | None = None
    images: tuple[PromptImage, ...] = ()
    token_inputs: Mapping[str, Floats] = field(default_factory=dict)
    """Named inputs with a row for each token of the prompt, and a last one for all that follow."""
    unbroken: tuple[range, ...] = ()
    """Runs of tokens that see each other, so that no chunk may end inside one."""
    content_finder: Callable[[], ContentFinder] | None = None
    """Finds the end of a reply's reasoning, where stop strings begin to apply."""
    sequences: list[Sequence] = field(default_factory=list)
    unfinished: int = 0
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    num_cached_tokens: int = 0
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(time.time()))
    error: Exception | None = None
    pending: PendingOutputs = field(default_factory=dict)
    streamed: bool = False
    """Whether its caller gets an output at every token, or only at the end."""

    @property
    def open_sequences(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.finish_reason]

    def new_table(self) -> BlockTable:
        """An empty table, whose hashes cover all that the KV cache depends on beside tokens."""
        marks = tuple(
            (
                int(each.positions[0]),
                hashlib.sha256(each.digest + each.positions.tobytes()).digest(),
            )
            for each in self.images
        )
        return BlockTable(self.salt, marks)

    def start(self) -> None:
        count = self.resolved.params.n
        self.sequences = [Sequence(self, i, (self.seed + i) % 2**64) for i in range(count)]
        for sequence, delivered in zip(self.sequences, self.earlier, strict=False):
            sequence.resume(delivered)
        self.unfinished = sum(not sequence.finish_reason for sequence in self.sequences)

    def note_scheduled(self, cached: int) -> None:
        if self.metrics.first_scheduled_time is None:
            self.metrics.first_scheduled_time = time.time()
            self.num_cached_tokens = cached

    def take_output(self) -> RequestOutput:
        """The output since the last call."""
        outputs = [sequence.take_output() for sequence in self.sequences if sequence.has_output]
        prompts = len(self.prompt_tokens) * len(self.sequences)
        self.metrics.num_generation_tokens = sum([len(s.tokens) for s in self.sequences]) - prompts
        prompt_logprobs = None
        if not self.sequences[0].unscored or not self.unfinished:
            prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_tokens,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=not self.unfinished,
            num_cached_tokens=self.num_cached_tokens,
            metrics=self.metrics,
        )


class Sequence:
    """One of `n` choices. Between steps, `cached < len(tokens) <= request.max_length`."""

    __slots__ = (
        "__weakref__", "_cumulative", "_end_reported", "_logprobs", "_matcher", "_text",
        "_tokens_taken", "blocks", "cached", "draw", "finish_reason", "index", "mask", "must_end",
        "request", "seed", "stop_reason", "tokens", "unscored",
    )  # fmt: skip

    def __init__(self, request: Request, index: int, seed: int) -> None:
        self.request = request
        self.index = index
        self.seed = seed
        self.tokens = array("i", request.prompt_tokens)
        self.cached = 0
        self.blocks = request.new_table()
        self.mask = request.resolved.mask
        """A bitmask of the tokens that may come next, or None for all."""
        self.must_end = False
        """Whether its grammar allows nothing but an EOS token, whatever `min_tokens` says."""
        self.draw = b""
        """The packed `DRAW` row that each decode reuses. Empty if penalties or masks vary it."""
        self._matcher = request.resolved.grammar.start() if request.resolved.grammar else None
        scores = index == 0 and request.prompt_logprobs is not None and len(self.tokens) > 1
        self.unscored = 1 if scores else 0
        """The first prompt position that still needs its logprob, or 0 if none does."""
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self._text: OutputText | None = None
        self._logprobs: list[TokenLogprobs] = []
        self._cumulative = 0.0
        self._tokens_taken = len(self.tokens)
        self._end_reported = False

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def reusable(self) -> int:
        """A token is computed afresh if its logits are needed, to sample or to score the next."""
        return (self.unscored or len(self.tokens)) - 1

    def run_around(self, position: int) -> range | None:
        """The unbroken run that a chunk would cut if it ended at `position`."""
        return next((run for run in self.request.unbroken if run.start < position < run.stop), None)

    def resume(self, delivered: ResumeState) -> None:
        """Replay earlier output, to restore the detokenizer, the grammar and the stop strings."""
        for token in delivered.tokens:
            if self.append(token, None):
                break
        self._cumulative = delivered.cumulative_logprob
        self.finish_reason = delivered.finish_reason
        self.take_output()

    def forget_cache(self) -> None:
        """Drop its blocks for a new pool."""
        self.cached, self.blocks = 0, self.request.new_table()

    def score(self, logprobs: TokenLogprobs) -> None:
        """Record the next prompt token's logprob."""
        assert self.request.prompt_logprobs is not None
        self.request.prompt_logprobs.append(logprobs)
        self.unscored = (self.unscored + 1) % len(self.request.prompt_tokens)

    def append(self, token: int, logprobs: TokenLogprobs | None) -> FinishReason | None:
        """Record a sampled token. Returns the finish reason if it is the last."""
        resolved, matcher = self.request.resolved, self._matcher
        if matcher and matcher.complete and token in resolved.endings:
            matcher = None  # The token is no part of the grammar's text.
        if matcher and not matcher.admit(token):
            self.cached = len(self.tokens) - 1  # The next step resamples, with a smaller mask.
            return self._follow_grammar(None)
        self.tokens.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative += logprobs[token].logprob
        if token in resolved.stop_reasons:
            self.stop_reason = resolved.stop_reasons[token]
            return self._stopped(matcher)
        # Without stop strings, detokenising waits for a reader, since it is cheaper in bulk.
        if resolved.stops and (stop := self._decode()) is not None:
            self.stop_reason = stop
            return self._stopped(matcher)
        if len(self.tokens) >= self.request.max_length:
            return "length"
        return self._follow_grammar(token if matcher else None) if self._matcher else None

    def _stopped(self, matcher: Matcher | None) -> FinishReason:
        """The reason "stop" promises a text that satisfies its grammar, not one cut short."""
        if matcher is None:
            return "stop"
        self._decode()
        text = self._text.text if self._text else None
        return "stop" if matcher.accepts(text, self.tokens[-1]) else "length"

    def _follow_grammar(self, token: int | None) -> FinishReason | None:
        """Advance the grammar and compute the next mask, so that planning changes no state."""
        request, resolved, matcher = self.request, self.request.resolved, self._matcher
        assert matcher is not None
        try:
            if token is not None:
                matcher.advance(token)
        except ValueError as error:
            cause = str(error)
        else:
            prompt = len(request.prompt_tokens)
            self.mask = resolved.mask_after(matcher, self.tokens, prompt)
            self.must_end = self.mask is None and matcher.complete
            if self.must_end:
                self.mask = resolved.mask_after(matcher, self.tokens, prompt, may_end=True)
            if self.mask is not None:
                return None
            if matcher.complete:  # Even the EOS token is banned, but the text is whole.
                return "stop"
            cause = (
                "every token that fits would repeat a key or an item, or is banned by "
                "allowed_token_ids, bad_words or logit_bias"
            )
        generated = len(self.tokens) - len(request.prompt_tokens)
        request.error = ValueError(
            f"structured_outputs cannot go on after token {generated} of the output: {cause}"
        )
        return "error"

    @property
    def has_output(self) -> bool:
        ended = self.finish_reason is not None and not self._end_reported
        return ended or len(self.tokens) > self._tokens_taken

    def take_output(self) -> CompletionOutput:
        self._decode()
        text = self._text.take(last=self.finish_reason is not None) if self._text else ""
        tokens, self._tokens_taken = self.tokens[self._tokens_taken :].tolist(), len(self.tokens)
        logprobs, self._logprobs = self._logprobs, []
        self._end_reported = self.finish_reason is not None
        scored = self.request.resolved.logprobs >= 0
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=tokens,
            cumulative_logprob=self._cumulative if scored else None,
            logprobs=logprobs if scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )

    def _decode(self) -> str | None:
        """Detokenise the new tokens. Returns the stop string that they completed, if any."""
        prompt, resolved = self.request.prompt_tokens, self.request.resolved
        if resolved.tokenizer is None or len(self.tokens) == len(prompt):
            return None
        if self._text is None:
            finder = self.request.content_finder() if self.request.content_finder else None
            self._text = OutputText(
                resolved.tokenizer, prompt, resolved.params, resolved.stops, finder
            )
        hidden = (
            self.tokens[-1] in resolved.stop_reasons
            and not resolved.params.include_stop_str_in_output
        )
        return self._text.catch_up(self.tokens, len(prompt), len(self.tokens) - hidden)
