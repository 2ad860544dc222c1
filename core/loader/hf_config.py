"""Reading and checking a model's config.json and generation_config.json."""

from __future__ import annotations

import copy
import functools
import json
import logging
import math
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import importlib_metadata

from core.errors import suggestion
from core.loader.hub import GGUF_HINT
from core.models import ENCODERS, FAMILIES
from core.models.base import MAX_LAYERS
from core.models.overrides import ROPE_KEYS, overridden
from core.sampling_params import SamplingParams
from core.utils import disk_cache
from core.utils.json_files import read_object
from core.utils.locks import TRANSFORMERS

log = logging.getLogger(__name__)

T = TypeVar("T")

# Where quantisers describe their work: keys of config.json, and files beside it.
QUANTISATION_KEYS = ["quantization_config", "compression_config", "quantization"]
QUANTISATION_FILES = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"]

# Bounded because transformers and the families allocate by these sizes before any weight is read.
LIMITS = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], MAX_LAYERS),
    **dict.fromkeys(["num_experts", "num_local_experts", "head_dim"], 1 << 16),
    **dict.fromkeys(["hidden_size", "n_embd", "num_labels", "dim", "hidden_dim"], 1 << 20),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "n_heads"], 1 << 16),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner"], 1 << 20),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 1 << 30),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 1 << 24),
    **dict.fromkeys([
        "n_routed_experts", "n_shared_experts", "global_head_dim", "num_global_key_value_heads",
        "hidden_size_per_layer_input", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim",
        "qk_rope_head_dim", "v_head_dim", "linear_num_key_heads", "linear_num_value_heads",
        "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim", "conv_L_cache",
        "conv_kernel", "mamba_d_conv", "mamba_n_heads", "mamba_num_heads", "mamba_d_head",
        "mamba_head_dim", "mamba_n_groups", "n_groups", "mamba_d_state", "ssm_state_size",
        "type_vocab_size", "relative_attention_num_buckets", "mamba_expand",
        "block_multiple_of", "block_ffn_dim_multiplier",
    ], 1 << 16),
    **dict.fromkeys([
        "intermediate_size_mlp", "shared_intermediate_size", "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size", "moe_latent_size", "block_ff_dim",
    ], 1 << 20),
}  # fmt: skip
MAX_INTEGER = (1 << 63) - 1

OTHER_KEYS = [
    *LIMITS, *QUANTISATION_KEYS, *ROPE_KEYS, "model_type", "auto_map", "text_config", "dtype",
    "torch_dtype", "eos_token_id", "per_layer_config", "hidden_activation", "use_sliding_window",
    "partial_rotary_factor", "original_max_position_embeddings", "rope_local_base_freq",
    "no_rope_layer_interval", "_remove_final_layer_norm", "full_attention_interval",
    "full_attn_idxs", "hybrid_override_pattern", "interleave_moe_layer_step", "norm_eps",
]  # fmt: skip
"""Keys of config.json that take effect, besides the fields of the model families."""
MIXED_CASE_KEYS = {"conv_L_cache"}

SCALED_BY_DEFAULT = ("gpt_oss", "ministral3")
"""The families to which transformers gives YaRN if their config has no RoPE settings."""

SPECIAL_FLOATS = {"Infinity": math.inf, "-Infinity": -math.inf, "NaN": math.nan}

SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
GENERATION_KEYS = [*SAMPLING_DEFAULTS, "do_sample", "eos_token_id", "suppress_tokens"]
NOT_APPLIED = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "typical_p": 1,
    "bad_words_ids": [],
}  # fmt: skip
"""Settings of transformers' own `generate`, each with the value that disables it."""


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if (folder / "adapter_config.json").is_file():
        raise ValueError(
            f"{folder} holds an adapter, where a whole model is needed; merge it into its base "
            "model, and save that in a folder without adapter_config.json"
        )
    if not path.is_file():
        raise ValueError(
            f"{folder} has no config.json; pass a model saved by transformers. {GGUF_HINT}"
        )
    config: dict[str, Any] = _with_special_floats(read_object(path))
    text = config.get("text_config")
    _refuse_wrong_case([*config, *(text if isinstance(text, dict) else ())], _config_keys(), path)
    return config


def _with_special_floats(value: Any) -> Any:
    """transformers writes a number that JSON lacks as `{"__float__": "Infinity"}`."""
    match value:
        case {"__float__": str(name), **others} if name in SPECIAL_FLOATS and not others:
            return SPECIAL_FLOATS[name]
        case dict():
            return {key: _with_special_floats(each) for key, each in value.items()}
        case list():
            return [_with_special_floats(each) for each in value]
    return value


def _config_keys() -> Iterator[str]:
    """A generator, so that the families are imported only if some key is not in lower case."""
    yield from OTHER_KEYS
    for family in (FAMILIES | ENCODERS).values():
        yield from pkgutil.resolve_name(family).model_fields


def _refuse_wrong_case(keys: Iterable[str], known: Iterable[str], path: Path) -> None:
    """transformers would ignore a key such as `Rope_Theta`, and silently use the default."""
    keys = (key for key in keys if key not in MIXED_CASE_KEYS)
    suspects = {name: key for key in keys if (name := key.strip().lower()) != key}
    for name in sorted(suspects.keys() & known) if suspects else ():
        raise ValueError(
            f"{path} has the key {suspects[name]!r}, but keys must match exactly; write {name!r}"
        )


def refuse_huge(config: dict[str, Any], path: Path) -> None:
    for key, value in config.items():
        limit = LIMITS.get(key, MAX_INTEGER)
        if isinstance(value, dict):
            refuse_huge(value, path)
        elif (key in LIMITS or isinstance(value, int)) and _magnitude(value) > limit:
            raise ValueError(f"The {key} of {path} is beyond the limit of {limit:,}; correct it")


def _magnitude(value: Any) -> float:
    """A size may be written as 1e9 or as "1000000000". A non-number is refused later."""
    try:
        return abs(value if isinstance(value, int) else float(value))
    except (TypeError, ValueError):
        return 0


@functools.cache
def transformers_version() -> str:
    """Parsing the whole of a distribution's metadata would add milliseconds to every start."""
    installed = importlib_metadata.distribution("transformers")
    found = re.search(r"^Version: *(\S+)", installed.read_text("METADATA") or "", re.MULTILINE)
    return found[1] if found else installed.version  # An egg has no such file.


def _ask_transformers(question: object, kind: type[T], answer: Callable[[], T]) -> T:
    """Importing transformers takes seconds, so its answers are cached on disk, as JSON."""
    key = transformers_version(), question
    if isinstance(cached := disk_cache.get("configs", key).get("answer"), kind):
        return cached
    with TRANSFORMERS.held():
        fresh: T = json.loads(json.dumps(answer(), default=str))  # The same as a cache hit.
    disk_cache.put("configs", key, {"answer": fresh})
    return fresh


def is_known(model_type: str) -> bool:
    def answer() -> bool:
        from transformers import CONFIG_MAPPING

        # The answer is cached, so it must exclude types that only this process has registered.
        known = model_type in CONFIG_MAPPING
        return known and CONFIG_MAPPING[model_type].__module__.startswith("transformers.")

    return _ask_transformers(("model_type", model_type), bool, answer)


def has_class(name: str) -> bool:
    def answer() -> bool:
        import transformers

        return name in dir(transformers)

    return _ask_transformers(("class", name), bool, answer)


def resolve(given: dict[str, Any], overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    """config.json and its overrides, with the defaults that transformers gives them."""
    config = _as_meant(overridden(given, overrides), given)
    family = config["model_type"]
    if not is_known(family):
        if family not in FAMILIES | ENCODERS:  # A plugin's model class supplies its own defaults.
            return {"tie_word_embeddings": True, **config}
        raise ValueError(
            f"{path} has model_type {family!r}, which transformers {transformers_version()} does "
            "not know; upgrade transformers"
        )

    # `Rotary` checks this. Older versions of transformers reject what newer ones save.
    scaling = {"rope_scaling": config.pop("rope_scaling", None)}

    def answer() -> dict[str, Any]:
        from transformers import AutoConfig

        fields = copy.deepcopy(config)  # transformers mutates its arguments.
        fields.pop("quantization_config", None)  # Core reads it, and version 4 fails on a null.
        try:
            made = AutoConfig.for_model(fields.pop("model_type"), **fields)
        except Exception as error:  # Its checks raise different types in each version.
            raise ValueError(f"transformers rejects {path}: {error}") from error
        return {"tie_word_embeddings": made.tie_word_embeddings, **made.to_dict()}

    return {**_ask_transformers(config, dict, answer), **scaling}


def _as_meant(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Respell what transformers would misread in a decoder's config. `given` has no overrides."""
    text, given_text = config.get("text_config"), given.get("text_config")
    if isinstance(text, dict) and isinstance(given_text, dict):
        return config | {"text_config": _as_meant(text, given_text)}
    has_rope = (
        config.get("rope_scaling") or given.get("rope_scaling") or given.get("rope_parameters")
    )
    if has_rope and config.get("model_type") in SCALED_BY_DEFAULT:  # Keep the default's YaRN out.
        config = config | {"rope_parameters": config.get("rope_parameters") or {}}
    if config.get("attn_temperature_tuning") == 4:  # Llama 4's switch, as it was first saved.
        config = config | {"attn_temperature_tuning": True}
    return config


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    generation = read_object(path) if path.is_file() else {}
    _refuse_wrong_case(generation, GENERATION_KEYS, path)
    return generation


def overridden_generation(generation: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for key in overrides:
        if key not in GENERATION_KEYS:
            raise ValueError(
                f"override_generation_config has {key!r}{suggestion(str(key), GENERATION_KEYS)}, "
                f"which would do nothing; it takes {', '.join(GENERATION_KEYS)}"
            )
    samples = overrides.get("do_sample", True if "temperature" in overrides else None)
    if not isinstance(samples, bool | None):
        raise ValueError(f"override_generation_config has do_sample={samples!r}; use true or false")
    merged = generation | overrides | ({} if samples is None else {"do_sample": samples})
    filters = overrides.keys() & {"temperature", "top_p", "top_k", "min_p"}
    if merged.get("do_sample") is False and (active := [key for key in filters if overrides[key]]):
        raise ValueError(
            f"override_generation_config has {min(active)!r}, which would do nothing while "
            'do_sample is false; add "do_sample": true'
        )
    try:
        default_sampling(overrides)
    except ValueError as error:
        raise ValueError(f"override_generation_config is unusable: {error.__cause__}") from None
    unused = [key for key, off in NOT_APPLIED.items() if generation.get(key) not in (None, off)]
    if unused:
        log.warning("As in vLLM, these keys of generation_config.json are not applied: %s", unused)
    return merged


def eos_token_ids(*configs: dict[str, Any]) -> set[int]:
    """Every `eos_token_id`, whether it is given as one id or as a list."""
    tokens = set()
    for config in configs:
        given = config.get("eos_token_id")
        for token in [] if given is None else given if isinstance(given, list) else [given]:
            if not isinstance(token, int):
                raise ValueError(
                    f"eos_token_id={given!r} is not a token id or a list of them; "
                    "fix it in the model's generation_config.json or config.json"
                )
            tokens.add(token)
    return tokens


def default_sampling(generation: dict[str, Any]) -> SamplingParams:
    given = {
        ours: generation[theirs]
        for theirs, ours in SAMPLING_DEFAULTS.items()
        if generation.get(theirs) is not None
    }
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    if isinstance(suppressed := generation.get("suppress_tokens"), list) and suppressed:
        given["logit_bias"] = {str(token): -math.inf for token in suppressed}
    try:
        return SamplingParams(**given)
    except ValueError as error:
        raise ValueError(
            f"generation_config.json holds an unusable default ({error}); "
            'pass SamplingParams, or generation_config="vllm" to ignore it'
        ) from error
