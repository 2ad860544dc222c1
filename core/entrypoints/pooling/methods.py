"""The methods of `LLM` for pooling models, with the arguments and results of vLLM's."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypedDict, TypeVar

from typing_extensions import Unpack

from core.engine.pooling.processor import Pair, PoolingProcessor
from core.engine.prompts import prompt_list
from core.engine.shared_engine import SharedEngine
from core.entrypoints.pooling.offline import Job, Pooled
from core.entrypoints.pooling.scoring import plan_scoring
from core.errors import suggestion
from core.loader.chat_template import read_template
from core.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from core.pooling_params import PoolingParams, PoolingTask, Tokenization
from core.sampling_params import Prompt
from core.utils.validation import refuse_unsupported
from core.vllm_options import UNSUPPORTED_PER_REQUEST

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Params = PoolingParams | Sequence[PoolingParams] | None

PLAIN = Tokenization()


class Options(TypedDict, total=False):
    """The keyword arguments that all four methods take."""

    use_tqdm: bool | Callable[..., Any]
    truncate_prompt_tokens: int | None
    prompt_name: str | None
    instruction: str | None
    tokenization_kwargs: dict[str, Any] | None
    lora_request: None


OPTIONS = Options.__annotations__.keys()


class PoolingMethods:
    _shared: SharedEngine
    _pooling: PoolingProcessor | None
    _chat_template: str | None

    def embed(
        self, prompts: Prompts, *, pooling_params: Params = None, **options: Unpack[Options]
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text, in input order, as `.outputs.embedding`."""
        results = self._pool("embed", prompt_list(prompts), pooling_params, options)
        return _outputs(results, EmbeddingRequestOutput, EmbeddingOutput)

    def classify(
        self,
        prompts: Prompts | Iterable[tuple[str, str]],
        *,
        pooling_params: Params = None,
        **options: Unpack[Options],
    ) -> list[ClassificationRequestOutput]:
        """The probability of each class for each text, or pair of texts, as `.outputs.probs`."""
        inputs = _with_pairs(prompt_list(prompts))
        results = self._pool("classify", inputs, pooling_params, options)
        return _outputs(results, ClassificationRequestOutput, ClassificationOutput)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        pooling_task: PoolingTask | None = None,
        **options: Unpack[Options],
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Whatever the model's task gives, as the torch tensor `.outputs.data`."""
        results = self._pool(pooling_task, prompt_list(prompts), pooling_params, options)
        from core.reference.tensors import as_tensor  # It brings in torch.

        return _outputs(results, PoolingRequestOutput, lambda data: PoolingOutput(as_tensor(data)))

    def score(
        self,
        queries: Prompts,
        documents: Prompts,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        chat_template: str | None = None,
        **options: Unpack[Options],
    ) -> list[ScoringRequestOutput]:
        """How well each document fits its query, or the only query, as `.outputs.score`."""
        pooler = self._pooling_processor().pooler
        scoring = plan_scoring(pooler, prompt_list(queries), prompt_list(documents))
        if chat_template and pooler.task != "classify":
            raise ValueError(f"{pooler.description}, which reads no pairs; leave out chat_template")
        results = self._pool(None, scoring.prompts, pooling_params, options, chat_template)
        scores = scoring.scores([result.data for result in results])
        return [
            ScoringRequestOutput(
                results[own[-1]].request_id,
                ScoringOutput(score),
                sum((results[i].tokens for i in own), array("i")),
                sum(results[i].cached for i in own),
            )
            for own, score in zip(scoring.sources, scores, strict=True)
        ]

    def _pooling_processor(self) -> PoolingProcessor:
        if self._pooling is None:
            raise ValueError(
                'This model generates text; to embed or classify, load it with runner="pooling"'
            )
        return self._pooling

    def _pool(
        self,
        task: PoolingTask | None,
        prompts: list[Any],
        params: Params,
        options: Options,
        template: str | None = None,
    ) -> list[Pooled]:
        processor = self._pooling_processor()
        if task:
            processor.pooler.check_task(task)
        template = read_template(template) or self._chat_template
        job = Job(processor, prompts, params, _tokenization(options), template)
        return job.run(self._shared, options.get("use_tqdm", True))


def _tokenization(options: Options) -> Tokenization:
    given: dict[str, Any] = dict(options)
    for name in given.keys() - OPTIONS:
        raise TypeError(f"There is no argument {name!r}{suggestion(name, OPTIONS)}")
    refuse_unsupported(given, UNSUPPORTED_PER_REQUEST)
    given.pop("use_tqdm", None)
    if not isinstance(nested := given.pop("tokenization_kwargs", None) or {}, dict):
        raise ValueError(f"tokenization_kwargs must be a dict, not {nested!r:.100}")
    merged = nested | {name: value for name, value in given.items() if value is not None}
    return Tokenization(**merged) if merged else PLAIN


def _with_pairs(prompts: list[Any]) -> list[Any]:
    """A classifier may read two texts as one input, such as a premise and a hypothesis."""

    def read(prompt: Any) -> Any:
        match prompt:
            case [str(first), str(second)]:
                return Pair(first, second)
        return prompt

    return [*map(read, prompts)]


def _outputs(results: list[Pooled], kind: Callable[..., T], wrap: Callable[[Any], Any]) -> list[T]:
    return [kind(id, wrap(data), tokens, n) for id, data, tokens, n in results]
