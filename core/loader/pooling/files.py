"""The JSON files of sentence-transformers. A setting that core cannot honour is refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from core.models.pooler import Mode

MAX_MODULES = 64
TORCH_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "Softmax")


def activation_name(reference: object, where: object) -> str:
    """Our name for a class of torch's, such as `torch.nn.modules.activation.Tanh`."""
    name = str(reference).rpartition(".")[2]
    if not str(reference).startswith("torch.") or name not in TORCH_ACTIVATIONS:
        raise ValueError(
            f"{where} names the activation {reference!r:.100}; core has only torch's "
            f"{', '.join(TORCH_ACTIVATIONS)}"
        )
    return name.lower()


class Part(BaseModel, protected_namespaces=(), defer_build=True):
    """A file, or a part of one, in which null stands for the default.

    Its validator is built on first use, since most models have none of these files.
    """

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields and (meant := key.strip().lower()) in cls.model_fields:
                raise ValueError(f"keys must match exactly; write {meant!r} for {key!r}")
        return {key: value for key, value in given.items() if value is not None}


class Strict(Part, extra="forbid"):
    """One whose keys all reach a constructor, so that an unknown one may change the result."""


class Module(Part):
    path: str = Field(pattern=r"^(\w[\w.-]{0,99})?$")
    type: str

    @property
    def kind(self) -> str:
        """The name of its class, if that is one of sentence-transformers' own."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else ""


class ModulesFile(Part):
    """modules.json."""

    modules: list[Module] = Field(min_length=1, max_length=MAX_MODULES)


class ModelFile(Part):
    """config_sentence_transformers.json."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    @model_validator(mode="after")
    def _has_its_default_prompt(self) -> ModelFile:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"prompts lacks the default_prompt_name {self.default_prompt_name!r}")
        return self


class TokenizerFile(Part):
    """tokenizer_config.json."""

    model_max_length: float | None = Field(default=None, ge=1)
    truncation_side: Literal["left", "right"] = "right"
    model_input_names: list[str] | None = None
    tokenizer_class: str | None = None

    @property
    def marks_pairs(self) -> bool:
        """Whether transformers would tell the model which tokens are of a pair's second text."""
        if self.model_input_names is None:
            return self.tokenizer_class != "TokenizersBackend"
        return "token_type_ids" in self.model_input_names


class TokenizerArguments(Strict):
    model_max_length: PositiveInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    padding_side: Any = None
    trust_remote_code: Any = None


class ModelArguments(Strict):
    """None of these changes the hidden states, but for their precision, which is an option."""

    dtype: Any = None
    torch_dtype: Any = None
    attn_implementation: Any = None
    add_pooling_layer: Any = None
    trust_remote_code: Any = None


class Lengths(Strict):
    """How a call of the tokenizer pads and cuts. core never pads, and cuts only when asked."""

    max_length: PositiveInt | None = None
    truncation: bool | Literal["longest_first", "do_not_truncate"] = True
    padding: Any = None
    pad_to_multiple_of: Any = None


class TemplateArguments(Lengths, extra="allow"):
    """The others are the template's variables."""

    chat_template: str | None = None
    restore_suffix: bool = True
    tokenize: None = None


class Processing(Strict):
    text: Lengths = Field(default_factory=Lengths)
    common: Lengths = Field(default_factory=Lengths)
    chat_template: TemplateArguments = Field(default_factory=TemplateArguments)
    image: Any = None
    audio: Any = None
    video: Any = None


class Modality(Strict):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Literal["flat", "structured"] = "flat"


class Modalities(Part):
    text: Modality | None = None
    message: Modality | None = None
    """Set if texts go through the chat template."""


def _or_older(name: str, older: str, default: Callable[[], Any]) -> Any:
    return Field(default_factory=default, validation_alias=AliasChoices(older, name))


class TransformerFile(Strict):
    """sentence_bert_config.json."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal[
        "feature-extraction", "sequence-classification", "text-generation"
    ] = "feature-extraction"
    modality_config: Modalities = Field(default_factory=Modalities)
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: Processing = Field(default_factory=Processing)
    config_kwargs: dict[str, Any] = _or_older("config_kwargs", "config_args", dict)
    model_kwargs: ModelArguments = _or_older("model_kwargs", "model_args", ModelArguments)
    processor_kwargs: TokenizerArguments = _or_older(
        "processor_kwargs", "tokenizer_args", TokenizerArguments
    )
    unpad_inputs: Any = None
    query_length: Any = None
    document_length: Any = None
    """These two say where `encode_query` and `encode_document` cut, which core has not."""

    @property
    def max_length(self) -> int | None:
        calls = self.processing_kwargs
        return (
            calls.chat_template.max_length
            or calls.text.max_length
            or calls.common.max_length
            or self.processor_kwargs.model_max_length
            or self.max_seq_length
        )


class PoolingFile(Strict):
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None
    include_prompt: bool = True
    pooling_mode: Mode | list[Mode] | None = Field(default=None, min_length=1)
    # Older files have a switch for each mode. Their results are concatenated in this order.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> tuple[Mode, ...]:
        if named := self.pooling_mode:
            return (named,) if isinstance(named, str) else tuple(named)
        switches: dict[Mode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return tuple(mode for mode, is_on in switches.items() if is_on) or ("mean",)


class NormalizeFile(Part):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class DenseFile(Part):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"
    use_residual: Literal[False] = False


class NormFile(Part):
    dimension: PositiveInt


class LogitsFile(Part):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(t for t in (self.false_token_id, self.true_token_id) if t is not None)
