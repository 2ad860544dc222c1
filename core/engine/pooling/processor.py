"""Turns the inputs of a pooling model into requests, and checks all that can be wrong with them."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from core.config import EngineConfig
from core.engine.pooling.request import PoolingRequest
from core.engine.pooling.text_encoder import Encoded, TextEncoder, Texts, TooLong
from core.engine.prompts import read_salt, text_and_ids
from core.engine.resolved_params import ResolvedParams, check_token_ids
from core.loader.model_info import ModelInfo
from core.loader.tokenizer import check_unicode
from core.pooling_params import PoolingParams, Tokenization
from core.sampling_params import SamplingParams

T = TypeVar("T")
R = TypeVar("R")


class Pair(NamedTuple):
    """The input of a cross-encoder."""

    query: str
    document: str


class Input(NamedTuple):
    """A tokenised input, which is small enough to keep for every text of a large call."""

    encoded: Encoded
    salt: bytes


class PoolingProcessor:
    def __init__(
        self, model: ModelInfo, config: EngineConfig, max_model_len: int, capacity: int
    ) -> None:
        assert model.pooling is not None
        self.model, self.pooling, self.pooler = model, model.pooling, model.pooling.pooler
        self.max_model_len = max_model_len
        self._capacity = max_model_len if model.graph.is_encoder else capacity
        self._ids = itertools.count()
        self._unsampled = ResolvedParams(SamplingParams(detokenize=False), model, config)
        self._encoder = functools.lru_cache(16)(self._make_encoder)

    def check(self, params: PoolingParams) -> None:
        if not isinstance(params, PoolingParams):
            raise ValueError(f"pooling_params must be core.PoolingParams, not {params!r:.100}")
        if params.task:
            self.pooler.check_task(params.task)
        self.pooler.check_dimensions(params.dimensions)

    def tokenize(
        self,
        prompts: Sequence[Any],
        options: Tokenization,
        template: str | None = None,
        numbers: Sequence[int] | None = None,
    ) -> list[Input]:
        """Each prompt is a `Pair`, or as for generation. An error names it by its `numbers`."""
        numbers = range(len(prompts)) if numbers is None and len(prompts) > 1 else numbers
        read = _for_each(lambda prompt: self._read(prompt, options), prompts, numbers)
        texts = [each for each, _ in read if not isinstance(each, Encoded)]
        encoded = iter(self._encoder(options, template).encode(texts) if texts else ())

        def finish(item: tuple[Encoded | Texts, bytes]) -> Input:
            given, salt = item
            return Input(
                self._checked(given if isinstance(given, Encoded) else next(encoded)), salt
            )

        return _for_each(finish, read, numbers)

    def request(self, given: Input, params: PoolingParams, priority: int = 0) -> PoolingRequest:
        """`params` must have been checked."""
        (tokens, second, unpooled), salt = given
        activate = params.use_activation
        return PoolingRequest(
            *(str(next(self._ids)), None, tokens.tolist(), self._unsampled, len(tokens)),
            salt=salt,
            priority=priority,
            second=second,
            unpooled=unpooled,
            dimensions=params.dimensions or self.pooler.dimensions,
            activate=self.pooler.activates if activate is None else activate,
        )

    def _make_encoder(self, options: Tokenization, template: str | None) -> TextEncoder:
        if self.model.tokenizer is None:
            raise ValueError(
                'This model has no tokenizer: pass inputs as {"prompt_token_ids": [...]}, or load '
                "it with tokenizer="
            )
        limit = self.max_model_len
        return TextEncoder(self.model.tokenizer, self.pooling, limit, options, template)

    def _read(self, prompt: Any, options: Tokenization) -> tuple[Encoded | Texts, bytes]:
        """Its tokens, or its texts, and its salt."""
        salt = b""
        if not isinstance(prompt, (str, Pair)):
            salt, (prompt, ids) = read_salt(prompt), text_and_ids(prompt)
            if ids is not None:
                return self._from_ids(ids, options), salt
        texts: Texts = (prompt,) if isinstance(prompt, str) else prompt
        for text in texts:
            check_unicode(text)
        return texts, salt

    def _from_ids(self, ids: list[int], options: Tokenization) -> Encoded:
        for name in "prompt_name", "instruction":
            if getattr(options, name):
                raise ValueError(f"{name} needs inputs that are text; leave it out")
        if keep := options.kept_tokens(self.max_model_len):
            side = options.truncation_side or self.pooling.recipe.truncation_side
            ids = ids[:keep] if side == "right" else ids[-keep:]
        check_token_ids(ids, self.model.vocab_size, "the input")
        return Encoded(array("i", ids))

    def _checked(self, encoded: Encoded | TooLong) -> Encoded:
        if isinstance(encoded, TooLong):
            raise self._too_long(f"{encoded.characters:,} characters")
        tokens = encoded.tokens
        while len(tokens) > 1 and tokens[-1] == self.pooling.padding_token:
            tokens.pop()
        if not tokens:
            raise ValueError("The input is empty; give it at least one token")
        if len(tokens) > self.max_model_len:
            raise self._too_long(f"{len(tokens)} tokens")
        if len(tokens) > self._capacity:
            raise ValueError(
                f"The input has {len(tokens)} tokens, but the whole KV cache holds "
                f"{self._capacity}; shorten it, or enlarge the cache with kv_cache_memory_bytes"
            )
        if max(tokens) >= self.model.vocab_size:
            check_token_ids(tokens.tolist(), self.model.vocab_size, "the input")
        return encoded

    def _too_long(self, size: str) -> ValueError:
        """Clients recognise a full context by OpenAI's first sentence."""
        return ValueError(
            f"This model's maximum context length is {self.max_model_len} tokens. The input has "
            f"{size}; split it, or pass truncate_prompt_tokens=-1 to cut it to fit"
        )


def _for_each(
    action: Callable[[T], R], items: Sequence[T], numbers: Sequence[int] | None
) -> list[R]:
    """Like `map`, but an error gives the number of its input."""
    results: list[R] = []
    try:
        for item in items:
            results.append(action(item))
    except ValueError as error:
        if numbers is None:
            raise
        raise ValueError(f"Input {numbers[len(results)]}: {error}") from None
    return results
