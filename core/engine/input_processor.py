"""Turns prompts into requests: tokenises and validates them before they reach the scheduler."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
import operator
import os
import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from core.config import EngineConfig
from core.engine.image_prompts import open_images, split_images
from core.engine.prompt_encoder import PromptEncoder
from core.engine.prompts import read_salt, text_and_ids
from core.engine.request import Request
from core.engine.resolved_params import ResolvedParams, check_token_ids
from core.loader.model_info import ModelInfo
from core.loader.tokenizer import SEAM, Tokenizer
from core.lora_request import LoRARequest
from core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from core.loader.adapters import Adapter, AdapterLoader
    from core.loader.images import ImageProcessor, Intake
    from core.models.vision.prompt_image import PromptImage

log = logging.getLogger(__name__)

LoRARequests = LoRARequest | Iterable[LoRARequest | None] | None
"""One adapter for all prompts, or one for each. None is the base model."""


class Tokenized(NamedTuple):
    text: str | None
    tokens: list[int]
    images: tuple[PromptImage, ...] = ()


class InputProcessor:
    def __init__(
        self, model: ModelInfo, config: EngineConfig, max_model_len: int, capacity: int
    ) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.capacity = capacity
        self._config = config
        self._ids = itertools.count()
        self._seeds, self._process = random.Random(config.seed), os.getpid()
        self._images = open_images(model, config)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.model.tokenizer is None:
            raise ValueError(
                'This LLM has no tokenizer: pass prompts as {"prompt_token_ids": [...]}, '
                "or make the LLM with tokenizer="
            )
        return self.model.tokenizer

    @property
    def cache_tokens(self) -> int | None:
        """The size of the KV cache, or None for an encoder."""
        return None if self.model.graph.is_encoder else self.capacity

    @property
    def images_refusal(self) -> str | None:
        """Why this engine takes no images, and the remedy. None if it takes them."""
        return self._images if isinstance(self._images, str) else None

    @property
    def images(self) -> ImageProcessor:
        if isinstance(self._images, str):
            raise ValueError(self._images)
        return self._images

    def prepare_to_send(self) -> None:
        """Call this if the engine has a process of its own, before the first request."""
        try:
            if not self.images_refusal:
                self.images.prepare_to_send()
        except (ImportError, RuntimeError) as error:  # transformers may raise either.
            self._images = f"Images need Pillow and transformers, which failed to load: {error}"
            log.warning("This model takes only text. %s", self._images)

    @functools.cached_property
    def adapters(self) -> AdapterLoader:
        if not self._config.enable_lora:
            raise ValueError("lora_request needs enable_lora=True (--enable-lora)")
        from core.loader.adapters import AdapterLoader

        return AdapterLoader(self.model, self._config)

    def check_generates(self) -> None:
        if self.model.pooling:
            self.model.pooling.pooler.check_task("generate")

    def admit(
        self,
        prompts: list[Any],
        params: list[SamplingParams],
        *,
        add_special_tokens: bool | None = True,
        priority: int | Iterable[int] | None = None,
        lora_request: LoRARequests = None,
    ) -> list[Request]:
        """Make a request of every prompt, or raise without using up any id or seed.

        `add_special_tokens` is as for `PromptEncoder`. `priority` is one for all, or one for each.
        """
        priorities = self.priorities(priority, len(prompts))
        self.check_generates()
        adapters = self._adapters_of(lora_request, len(prompts))
        if self._process != os.getpid():  # Reseed, or all forked children would sample alike.
            self._seeds, self._process = random.Random(), os.getpid()
        distinct = {id(each): each for each in params}
        resolved = {
            key: ResolvedParams(each, self.model, self._config) for key, each in distinct.items()
        }
        encoder = functools.cache(lambda: PromptEncoder(self.tokenizer, add_special_tokens))
        requests, intake = [], functools.cache(lambda: self.images.intake())
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            own = resolved[id(each)]
            try:
                text, tokens, images = self._tokenize(prompt, own.params, encoder, intake)
                length = self._max_length(len(tokens), own.params)
                request = Request("", text, tokens, own, length, salt=read_salt(prompt))
                self._attach(request, adapters[index], images)
                requests.append(request)
            except ValueError as error:
                if len(prompts) == 1:
                    raise
                raise ValueError(f"Prompt {index}: {error}") from None
        for request, level in zip(requests, priorities, strict=True):
            own = request.resolved
            request.id, request.priority = str(next(self._ids)), level
            request.seed = (
                self._seeds.getrandbits(64) if own.params.seed is None else own.params.seed
            )
            if own.prompt_logprobs >= 0:
                request.prompt_logprobs = [None]
        return requests

    def priorities(self, given: Any, count: int) -> list[int]:
        try:
            each = given if isinstance(given, Iterable) else [0 if given is None else given] * count
            priorities = [operator.index(priority) for priority in each]
        except TypeError:
            raise ValueError(
                f"priority must be an integer, or one for each prompt, not {given!r:.100}"
            ) from None
        if len(priorities) != count:
            raise ValueError(
                f"There are {count} prompts but {len(priorities)} priorities; "
                "pass one for all, or one for each"
            )
        if not all(-(2**63) <= priority < 2**63 for priority in priorities):
            raise ValueError("priority must fit in a signed integer of 64 bits")
        if self._config.scheduling_policy != "priority" and any(priorities):
            raise ValueError(
                f"priority={next(filter(None, priorities))} is not supported, since priority "
                'scheduling is not enabled; leave it out, or set scheduling_policy="priority" '
                "(--scheduling-policy priority)"
            )
        return priorities

    def _adapters_of(self, given: Any, count: int) -> list[Adapter | None]:
        each = list(given) if isinstance(given, list | tuple) else [given] * count
        if not all(isinstance(one, LoRARequest | None) for one in each):
            raise ValueError(f"lora_request must be core.LoRARequest, not {given!r:.100}")
        if len(each) != count:
            raise ValueError(
                f"There are {count} prompts but {len(each)} LoRARequests; "
                "pass one for all, or one for each"
            )
        distinct = {id(one): one for one in each}
        loaded = {key: self.adapters.get(one) if one else None for key, one in distinct.items()}
        return [loaded[id(one)] for one in each]

    def _attach(
        self, request: Request, adapter: Adapter | None, images: tuple[PromptImage, ...]
    ) -> None:
        if images and adapter and adapter.images_refusal:
            raise ValueError(adapter.images_refusal)
        if adapter:
            request.adapter = adapter
            request.salt = hashlib.blake2s(
                request.salt + adapter.digest, person=b"adapter"
            ).digest()
        if images and (vision := self.model.vision):
            request.images = images
            request.token_inputs = vision.token_inputs(len(request.prompt_tokens), images)
            if vision.unbroken_tokens:
                request.unbroken = tuple(run for each in images for run in each.runs)

    def _tokenize(
        self,
        prompt: Any,
        params: SamplingParams,
        encoder: Callable[[], PromptEncoder],
        intake: Callable[[], Intake],
    ) -> Tokenized:
        prompt, images, options = split_images(prompt)
        text, ids = text_and_ids(prompt)
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = self.max_model_len - (params.max_tokens or 1)
            if keep < 1:
                raise ValueError(
                    f"truncate_prompt_tokens=-1 leaves no room for a prompt when max_tokens is "
                    f"max_model_len={self.max_model_len} or more; lower max_tokens"
                )
        given = (text or "") if ids is None else ids
        tokenize = functools.partial(self._ids_of, encoder, keep, params.truncation_side)
        if images is None:
            return Tokenized(text, tokenize(given))
        if ids:  # Expanding them may decode a few.
            check_token_ids(ids, self.model.vocab_size, "the prompt")

        def check_length(tokens: int, of_images: int) -> None:
            if (least := max(min(tokens, keep or tokens), of_images)) > self.max_model_len:
                raise self._too_long(
                    f"at least {least} tokens, {of_images} of them for images, whose size "
                    "mm_processor_kwargs can lower"
                )

        ids, found = self.images.expand(given, images, options, tokenize, check_length, intake())
        return Tokenized(text and text.replace(SEAM, ""), ids, tuple(found))

    def _ids_of(
        self,
        encoder: Callable[[], PromptEncoder],
        keep: int | None,
        side: str,
        prompt: str | list[int],
    ) -> list[int]:
        if isinstance(prompt, str):
            context = self.max_model_len
            if (keep is None or keep > context) and encoder().exceeds(prompt, context):
                raise self._too_long(f"{len(prompt):,} characters, far more than that can hold")
            ids = encoder().encode(prompt, keep, side)
        else:
            ids = prompt if not keep else prompt[-keep:] if side == "left" else prompt[:keep]
        if not ids:
            raise ValueError("The prompt is empty; give it at least one token")
        if min(ids) < 0 or max(ids) >= self.model.vocab_size:
            check_token_ids(ids, self.model.vocab_size, "the prompt")
        return ids

    def _too_long(self, size: str) -> ValueError:
        """Clients recognise a full context by OpenAI's first sentence."""
        return ValueError(
            f"This model's maximum context length is {self.max_model_len} tokens. The prompt has "
            f"{size}; shorten it, or raise max_model_len if the model allows. In the API, "
            "truncate_prompt_tokens cuts it to fit"
        )

    def _max_length(self, prompt: int, params: SamplingParams) -> int:
        # The last token chosen is never fed back, so it needs no position and no cache slot.
        context = self.max_model_len + (prompt == self.max_model_len and params.max_tokens == 1)
        if prompt >= context:
            raise self._too_long(f"{prompt} tokens, which leaves no room for output")
        fits = self.capacity + 1
        length = min(context, prompt + params.max_tokens if params.max_tokens else fits)
        if not prompt < length <= fits:
            raise ValueError(
                f"The prompt's {prompt} tokens and its output need {max(length - 1, prompt)} "
                f"slots, but the whole KV cache has {self.capacity}; shorten the prompt or "
                "max_tokens, or enlarge the cache with kv_cache_memory_bytes"
            )
        return length
