"""`SamplingParams`, validated against the model and resolved into token ids, masks and biases."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.config import EngineConfig
from core.engine.stop_strings import StopStrings
from core.loader.model_info import ModelInfo
from core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from core.engine.structured_output import Grammar, Matcher

Mask = NDArray[np.uint32]


def check_token_ids(tokens: Iterable[int], vocab_size: int, where: str) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"Token id {token} in {where} is out of range; "
                f"this model's vocabulary has {vocab_size} ids, from 0 to {vocab_size - 1}"
            )


class DrawParams(NamedTuple):
    """The fields of `DRAW` that stay the same for a whole request, in its order."""

    temperature: float
    top_p: float
    min_p: float
    top_k: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


class ResolvedParams:
    """Shared by all the requests of a call that share their `SamplingParams`."""

    def __init__(self, params: SamplingParams, model: ModelInfo, config: EngineConfig) -> None:
        # Copied and validated again, since the user can change it before and after this call.
        self.params = params = SamplingParams(**vars(params))
        self.tokenizer = model.tokenizer if params.detokenize else None
        vocab = model.vocab_size
        for name in "logit_bias", "allowed_token_ids", "stop_token_ids":
            check_token_ids(getattr(params, name) or (), vocab, name)
        if model.tokenizer is None and (params.stop or params.bad_words):
            raise ValueError("stop and bad_words need a tokenizer, and this LLM has none")

        self.stops = _stop_strings(params, model)

        self.logprobs = _logprob_count(params, "logprobs", config.max_logprobs, vocab)
        self.prompt_logprobs = _logprob_count(params, "prompt_logprobs", config.max_logprobs, vocab)
        mode = config.logprobs_mode
        self.logprobs_mode = mode if self.logprobs >= 0 and mode != "raw_logprobs" else None
        """The mode of the output's logprobs; None for raw_logprobs, which workers compute."""
        self.prompt_logprobs_mode = "raw_logits" if mode.endswith("logits") else None
        """The mode of the prompt's logprobs, which no sampling setting touches."""
        self.stop_reasons: dict[int, int | None] = {token: token for token in params.stop_token_ids}
        """The tokens that end a sequence, each with its `stop_reason`."""
        if not params.ignore_eos:
            for token in model.eos_token_ids:
                self.stop_reasons[token] = None if token == model.eos_token else token

        self.draw_params = DrawParams(
            params.temperature,
            max(params.top_p, 1e-30),  # A smaller value would be zero in float32.
            params.min_p,
            params.top_k if 0 < params.top_k < vocab else 0,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        self.penalised = self.draw_params[-3:] != (1, 0, 0)
        self.mask = None
        """A bitmask of the tokens allowed first, or at every position if there is no grammar."""
        if params.allowed_token_ids is not None:
            self.mask = _bit_mask(params.allowed_token_ids, vocab)
        self._bias = params.logit_bias or {}
        self._too_early = dict.fromkeys([*model.eos_token_ids, *params.stop_token_ids], -math.inf)
        self._bad_words = _bad_word_tokens(params.bad_words, model)
        self.biased = bool(self._bias or params.min_tokens or self._bad_words)

        self._candidates = params.allowed_token_ids or range(vocab)
        if error := self.dead_end([], 0):
            raise error

        self.grammar = _grammar(params, model, config)
        self.reads_tokens = bool(self.grammar or self._bad_words)
        """Whether a draw's mask or biases depend on the token before it."""
        if self.grammar is not None:
            assert model.tokenizer is not None
            # With ignore_eos an EOS token ends nothing, so it may come only if it adds no text.
            self.endings = {*self.stop_reasons, *model.eos_token_ids & model.tokenizer.special_ids}
            """The tokens that may follow a text that is complete."""
            self._endings = _bit_mask(list(self.endings), vocab)
            self._allowed = _bit_mask(slice(vocab), vocab) if self.mask is None else self.mask
            self.mask = self.mask_after(self.grammar.start(), [], 0)
            if self.mask is None:
                raise ValueError(
                    "No token is left to choose: allowed_token_ids, min_tokens, bad_words or "
                    "logit_bias ban every one that structured_outputs can begin with"
                )

    def dead_end(self, tokens: Sequence[int], prompt_length: int) -> ValueError | None:
        """The error, if the settings ban every token after `tokens`."""
        biases = self.biases(tokens, prompt_length) if self.biased else {}
        if any(biases.get(token) != -math.inf for token in self._candidates):
            return None
        return ValueError(
            "No token is left to choose: min_tokens, bad_words or logit_bias ban every "
            "allowed one; allow another"
        )

    def mask_after(
        self, matcher: Matcher, tokens: Sequence[int], prompt_length: int, may_end: bool = False
    ) -> Mask | None:
        """The tokens that the grammar and all other rules allow next; None if there is none."""
        mask = np.frombuffer(matcher.allowed, "<u4")
        mask = (mask | self._endings if matcher.complete else mask) & self._allowed
        if self.biased:
            for token, bias in self.biases(tokens, prompt_length, may_end).items():
                if bias == -math.inf:
                    mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask if mask.any() else None

    def biases(
        self, tokens: Sequence[int], prompt_length: int, may_end: bool = False
    ) -> dict[int, float]:
        """What to add to the logits of the token after `tokens`. `may_end` lifts `min_tokens`."""
        generated = len(tokens) - prompt_length
        too_early = generated < self.params.min_tokens and not may_end
        biases = self._bias | (self._too_early if too_early else {})
        for *start, last in self._bad_words:
            if len(start) <= generated and list(tokens[len(tokens) - len(start) :]) == start:
                biases[last] = -math.inf
        return biases


def _stop_strings(params: SamplingParams, model: ModelInfo) -> StopStrings | None:
    if not params.stop or (tokenizer := model.tokenizer) is None:
        return None
    skipped = tokenizer.special_ids if params.skip_special_tokens else ()
    names = {token: name for token in skipped if (name := tokenizer.added_tokens.get(token))}
    return StopStrings(params.stop, names)


def _grammar(params: SamplingParams, model: ModelInfo, config: EngineConfig) -> Grammar | None:
    if params.structured_outputs is None:
        return None
    if model.tokenizer is None:
        raise ValueError("structured_outputs needs a tokenizer, and this LLM has none")

    from core.engine.structured_output import Grammar

    constraint = params.structured_outputs.model_copy(update=config.structured_outputs_config)
    return Grammar.of(constraint, model.tokenizer, model.vocab_size, model.eos_token_ids)


def _logprob_count(params: SamplingParams, name: str, limit: int, vocab: int) -> int:
    if (wanted := getattr(params, name)) is None:
        return -1
    count: int = vocab if wanted == -1 else wanted
    if limit != -1 and count > limit:
        raise ValueError(f"{name}={wanted} asks for more than max_logprobs={limit}; change either")
    return min(count, vocab)


def _bit_mask(allowed: list[int] | slice, vocab: int) -> Mask:
    bits = np.zeros(-(-vocab // 32) * 32, bool)
    bits[allowed] = True
    return np.packbits(bits, bitorder="little").view("<u4")


def _bad_word_tokens(words: list[str], model: ModelInfo) -> list[list[int]]:
    """Each word as it is spelled at the start of a text, and after a space."""
    if model.tokenizer is None:
        return []
    spellings = [
        model.tokenizer.encode(space + word.lstrip(), add_special_tokens=False)
        for word in words
        for space in ("", " ")
    ]
    return [tokens for tokens in spellings if tokens and max(tokens) < model.vocab_size]
