"""The engine's options: the arguments of `LLM` and `AsyncLLM`, and the flags that mirror them."""

from __future__ import annotations

import os
import sys
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from core.pooling_params import PoolerConfig
from core.utils.validation import Arguments, refuse_unsupported
from core.vllm_options import drop_idle

QuantizationName = Literal[
    "int8", "int4", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq",
    "moe_wna16", "auto-round", "inc", "fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4",
    "gpt_oss_mxfp4", "modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed",
]  # fmt: skip
"""Two precisions to round to at load, and vLLM's names for what a checkpoint may already be."""

SCHEMA_SWITCHES = ("disable_any_whitespace", "disable_additional_properties")
NO_SPECULATION = {"num_speculative_tokens": 0}
"""The `speculative_config` that turns speculative decoding off, whatever the device's default."""
MODALITIES = frozenset({"image", "video", "audio", "vision_chunk"})
MAX_IMAGES = 64
DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class SpeculativeConfig(Arguments):
    """The keys of `speculative_config`, under vLLM's names."""

    label: ClassVar[str] = "speculative_config"
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"draft_tensor_parallel_size": (1,)}

    method: Literal["ngram", "draft_model"]
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    quantization: QuantizationName | None = None
    num_speculative_tokens: int = Field(ge=0, le=64)
    prompt_lookup_min: int = Field(default=2, ge=1, le=64)
    prompt_lookup_max: int = Field(default=8, ge=1, le=64)

    @classmethod
    def _translate(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments.pop("max_model_len", None)  # The draft's limit in vLLM; affects only speed.
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if isinstance(model := arguments.get("model"), os.PathLike):
            arguments["model"] = os.fspath(model)
        elif model in ("ngram", "[ngram]"):
            arguments = {"method": "ngram", **arguments, "model": None}
        if arguments.get("model") or arguments.get("quantization"):
            arguments.setdefault("method", "draft_model")
        off = arguments.get("num_speculative_tokens") in (0, "0")
        arguments.setdefault("method", "ngram" if off else None)
        arguments.setdefault("num_speculative_tokens", 16 if arguments["method"] == "ngram" else 4)
        return arguments

    @model_validator(mode="after")
    def _consistent(self) -> SpeculativeConfig:
        if (self.method == "draft_model") != bool(self.model or self.quantization):
            raise ValueError(
                'give either method="ngram", or a draft model as "model", "quantization" or both'
            )
        if self.quantization and not self.model:
            if self.quantization not in ("int8", "int4"):
                raise ValueError('a model drafts for itself with quantization="int4" or "int8"')
            if self.revision:
                raise ValueError('revision is that of a draft model; name one as "model"')
        if self.prompt_lookup_min > self.prompt_lookup_max:
            if {"prompt_lookup_min", "prompt_lookup_max"} <= self.model_fields_set:
                raise ValueError("prompt_lookup_min is above prompt_lookup_max; change either")
            given = "prompt_lookup_min" in self.model_fields_set
            length = self.prompt_lookup_min if given else self.prompt_lookup_max
            self.prompt_lookup_min = self.prompt_lookup_max = length
        return self


class EngineConfig(Arguments):
    """Each description is also the help of the command-line flag of the same name."""

    label: ClassVar[str] = "LLM"

    model: str = Field(min_length=1, description="a Hugging Face name, folder or GGUF file")
    tokenizer: str | None = Field(default=None, description="another source for the tokenizer")
    tokenizer_mode: Literal["auto", "slow"] = Field(
        default="auto", description="slow asks transformers for its Python tokenizer"
    )
    skip_tokenizer_init: bool = Field(default=False, description="work on token ids alone")
    revision: str | None = Field(default=None, description="the model's branch, tag or commit")
    tokenizer_revision: str | None = Field(default=None, description="the tokenizer's revision")
    download_dir: str | None = Field(default=None, description="where downloads are kept")
    hf_token: str | bool | None = Field(default=None, repr=False, description="for gated models")
    trust_remote_code: bool = Field(default=False, description="run the model's own code")
    model_impl: Literal["auto", "vllm", "transformers"] = Field(
        default="auto",
        description="vllm is core's own implementation, transformers is slower, and auto "
        "prefers the first",
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto",
        description="pooling embeds, scores or classifies texts; auto goes by the model's files",
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        default="auto", description="use the model as an embedder, or as a classifier or reranker"
    )
    pooler_config: dict[str, Any] | None = Field(
        default=None,
        description="a pooling model's task, pooling_type, use_activation and dimensions",
    )
    hf_overrides: dict[str, Any] = Field(default={}, description="changes to config.json")
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="dummy uses random weights, for benchmarks"
    )
    chat_template: str | None = Field(default=None, description="a Jinja template, or its file")
    generation_config: str = Field(
        default="auto",
        description="source of default sampling: auto (the model's), vllm (none) or a folder",
    )
    override_generation_config: dict[str, Any] = Field(
        default={}, description="changes to the default sampling"
    )
    structured_outputs_config: dict[str, Any] = Field(
        default={},
        description="disable_any_whitespace and disable_additional_properties, for every request",
    )

    device: str = Field(default="auto", min_length=1, description="a plugin's name, or auto")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="auto keeps the checkpoint's precision"
    )
    quantization: QuantizationName | None = Field(
        default=None,
        description="int8 or int4 quantises the weights at load: faster, smaller, less exact. "
        "A quantised checkpoint needs no value",
    )
    dequantize: bool = Field(
        default=False, description="hold quantised weights as floats: larger, and may be faster"
    )
    kv_cache_dtype: Literal["auto", "float16", "int8", "fp8"] = Field(
        default="auto", description="8 bits about halve a 16-bit KV cache, but are less exact"
    )
    enforce_eager: bool = Field(default=False, description="do not capture or compile steps")
    batch_invariant: bool = Field(
        default=False, description="give bit-identical results in any batch; may cost speed"
    )
    seed: int = Field(default=0, description="seeds the requests that have no seed of their own")
    max_logprobs: int = Field(
        default=20, ge=-1, description="the most logprobs per token; -1 for no limit"
    )
    logprobs_mode: Literal[
        "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"
    ] = Field(default="raw_logprobs", description="what the logprobs of output tokens report")
    max_model_len: int | None = Field(
        default=None, ge=1, description="context length, prompt plus output (default: the model's)"
    )
    max_num_seqs: int | None = Field(
        default=None, ge=1, description="most sequences per step (default: the device's)"
    )
    max_num_batched_tokens: int | None = Field(
        default=None,
        ge=1,
        description="most tokens per step, for chunked prefill (default: the device's)",
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        default="fcfs",
        description="fcfs serves requests in their order of arrival; priority serves those with "
        "the lowest priority value first",
    )

    speculative_config: dict[str, Any] | None = Field(
        default=None,
        description='speculative decoding: {"method": "ngram"}, {"model": DRAFT}, {"quantization": '
        '"int4"} for a rounded copy as the draft, or {"num_speculative_tokens": 0} for none '
        "(default: the device's)",
    )

    enable_lora: bool = Field(default=False, description="let each request name a LoRA adapter")
    max_loras: int = Field(
        default=4, ge=1, le=256, description="adapters in one step; any more take turns"
    )
    max_lora_rank: int = Field(default=16, ge=1, le=1024, description="an adapter's highest rank")
    lora_target_modules: list[str] | None = Field(
        default=None, description="the only layers that adapters may change, such as q_proj"
    )
    enable_sleep_mode: bool = Field(
        default=False, description="for vLLM's scripts: sleep works without it"
    )

    language_model_only: bool = Field(
        default=False, description="take no images, and do not load the vision tower"
    )
    limit_mm_per_prompt: dict[str, Any] = Field(
        default={}, description='the most images in a prompt, as {"image": 4} (default: 64)'
    )
    mm_processor_kwargs: dict[str, Any] = Field(
        default={}, description="options of transformers' image processor, such as max_pixels"
    )
    mm_processor_cache_gb: float = Field(
        default=1, ge=0, description="host memory for images that were seen before, in GiB"
    )
    allowed_media_domains: list[str] = Field(
        default=[], description="hosts from which image URLs may be fetched (default: none)"
    )
    allowed_local_media_path: str | None = Field(
        default=None, description="a folder under which file:// images may be read"
    )

    block_size: int | None = Field(
        default=None, ge=1, description="tokens in a KV cache block (default: the device's)"
    )
    enable_prefix_caching: bool = Field(default=True, description="reuse the KV cache of prefixes")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="share of device memory to use (default: up to 0.9)"
    )
    kv_cache_memory_bytes: int | None = Field(
        default=None, ge=1, description="KV cache size, such as 4G"
    )
    num_gpu_blocks_override: int | None = Field(
        default=None, ge=1, description="KV cache size, in blocks"
    )

    tensor_parallel_size: int = Field(default=1, ge=1, description="ranks to shard layers over")
    pipeline_parallel_size: int = Field(default=1, ge=1, description="pipeline stages")
    data_parallel_size: int = Field(
        default=1, ge=1, le=256, description="replicas of the model, for serve and run-batch"
    )
    distributed_executor_backend: Literal["mp", "ray", "external_launcher"] | None = Field(
        default=None,
        description="start ranks as local processes (mp) or on a Ray cluster; with "
        "external_launcher, this process is the only rank",
    )
    distributed_timeout_seconds: float = Field(
        default=300, gt=0, description="seconds that a rank may take for a step before it fails"
    )

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """What the user asked for. None if that is nothing, or if the device is to decide."""
        asked = SpeculativeConfig(**self.speculative_config) if self.speculative_config else None
        return asked if asked and asked.num_speculative_tokens else None

    @field_validator("speculative_config")
    @classmethod
    def _valid_speculative_config(cls, value: dict[str, Any]) -> dict[str, Any]:
        if value:
            SpeculativeConfig(**value)
        return value

    @field_validator("pooler_config", mode="before")
    @classmethod
    def _valid_pooler_config(cls, value: Any) -> Any:
        value = PoolerConfig(**value) if isinstance(value, dict) else value
        return value.model_dump(exclude_none=True) if isinstance(value, PoolerConfig) else value

    @field_validator("structured_outputs_config")
    @classmethod
    def _only_switches(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in given.items() if name != "backend"}
        refuse_unsupported(given, {"reasoning_parser": ("",), "enable_in_reasoning": (False,)})
        if given.keys() - SCHEMA_SWITCHES or not all(type(each) is bool for each in given.values()):
            raise ValueError(f"it takes backend, and booleans for {' and '.join(SCHEMA_SWITCHES)}")
        return {name: True for name in given if given[name]}

    @field_validator("limit_mm_per_prompt")
    @classmethod
    def _counts(cls, given: dict[str, Any]) -> dict[str, Any]:
        """vLLM's longer form also has the sizes with which it profiles memory."""
        counts = {
            k: v.get("count", MAX_IMAGES) if isinstance(v, dict) else v for k, v in given.items()
        }
        if counts.keys() - MODALITIES or not all(
            type(n) is int and n >= 0 for n in counts.values()
        ):
            raise ValueError('give a count for "image", "video" or "audio", as in {"image": 4}')
        return counts

    @property
    def max_images(self) -> int:
        """The most images in one prompt."""
        return 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", MAX_IMAGES)

    @property
    def rounding(self) -> Literal["int8", "int4"] | None:
        """The precision to which weights are quantised at load, if any."""
        name = self.quantization
        return name if name == "int8" or name == "int4" else None

    @classmethod
    def _translate(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return drop_idle(arguments)

    @field_validator(
        *("model", "tokenizer", "download_dir", "chat_template", "generation_config"),
        "allowed_local_media_path",
        mode="before",
    )
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _fp8_is_e4m3(cls, value: Any) -> Any:
        return "fp8" if value == "fp8_e4m3" else value

    @field_validator("device", "dtype", mode="before")
    @classmethod
    def _torch_object_as_name(cls, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.dtype | torch.device):
            value = str(value)
        if not isinstance(value, str):
            return value
        name = value.strip().lower().removeprefix("torch.").removesuffix(":0")
        if ":" in name:
            raise ValueError("name only the kind of device; its vendor's variable picks the index")
        return DTYPE_ALIASES.get(name, name)
