"""The transformers fallback, for decoders that core does not define: checks on the config.

`core.reference.transformers` runs the model, and makes the checks that need its weights.
"""

from __future__ import annotations

import copy
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from core.graph import ops
from core.graph.nodes import Graph, Node
from core.models.overrides import ROPE_KEYS, Config, in_decoder, no_single_rope
from core.utils.locks import TRANSFORMERS
from core.utils.optional_torch import INSTALL_TORCH, has_torch
from core.weights.checkpoint import Checkpoint, all_weights
from core.weights.dummy import DummyCheckpoint
from core.weights.weight import as_floats

OLDEST_TRANSFORMERS = 5
"""Older versions silently misread newer configs, and lack the hooks for attention and its mask."""

PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention"}
# With these, a config could have transformers fetch kernels from the Hub, or read other files.
IGNORED_KEYS = (
    "attn_implementation", "_attn_implementation", "experts_implementation",
    "_experts_implementation", "fusion_config", "transformers_weights",
)  # fmt: skip


def refuse(model_type: object, reason: str) -> NoReturn:
    raise ValueError(
        f"core cannot run this {model_type!r} model through transformers: {reason}. "
        "docs/models.md says which models run"
    )


@TRANSFORMERS.held()
def make_config(folder: str, given: dict[str, Any], remote_code: bool) -> Any:
    """The config object of transformers."""
    from transformers import AutoConfig
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    given = {key: value for key, value in copy.deepcopy(given).items() if key not in IGNORED_KEYS}
    model_type = given.pop("model_type", None)
    for part in given, given.get("text_config"):
        if isinstance(part, dict):  # Core reads quantised weights itself, and hands over floats.
            part.pop("quantization_config", None)
    try:
        if remote_code and "AutoConfig" in given["auto_map"]:
            return get_class_from_dynamic_module(given["auto_map"]["AutoConfig"], folder)(**given)
        if model_type == "mistral" and "layer_types" in given:  # As AutoConfig reads such a file.
            model_type = "ministral"
        return AutoConfig.for_model(model_type, **given)
    except Exception as error:  # Its checks raise many types, and remote code any.
        raise ValueError(f"transformers rejects {Path(folder, 'config.json')}: {error}") from error


@dataclass(frozen=True)
class Fallback:
    """A model that transformers runs. The loader uses it in place of a `Model`."""

    folder: str
    given: dict[str, Any]
    """config.json, with any overrides."""
    remote_code: bool
    settings: dict[str, Any]
    """The decoder's config, with the defaults that transformers gives it."""

    @classmethod
    @TRANSFORMERS.held()
    def open(
        cls, folder: Path, given: dict[str, Any], overrides: Config, remote_code: bool
    ) -> Fallback:
        import transformers

        given = in_decoder(given, overrides, _change_all_but_rope)
        name = given.get("model_type")
        if not has_torch():
            refuse(name, f"that needs torch, which is not installed; {INSTALL_TORCH}")
        if int(transformers.__version__.partition(".")[0]) < OLDEST_TRANSFORMERS:
            refuse(
                name,
                f"that needs transformers {OLDEST_TRANSFORMERS} or later, and "
                f"{transformers.__version__} is installed",
            )
        config = make_config(str(folder), given, remote_code)
        if overrides:
            rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None)
            given = in_decoder(given, overrides, functools.partial(_change_rope, rope))
            config = make_config(str(folder), given, remote_code)
        if reason := _unsupported_reason(config, str(folder), remote_code):
            refuse(name, reason)
        outer = {key: value for key, value in config.to_dict().items() if value is not None}
        text = config.get_text_config(decoder=True)
        # These sizes may be properties, or go by other names in the file.
        sizes = {key: getattr(text, key, None) for key in ("vocab_size", "max_position_embeddings")}
        for key, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                refuse(name, f"its config has {key}={size!r}; give one in hf_overrides")
        return cls(str(folder), given, remote_code, text.to_dict() | outer | sizes)

    @TRANSFORMERS.held()
    def knows(self, key: str, original: dict[str, Any]) -> bool:
        """Whether the model may read a key, given config.json as it was before any override."""
        if key in (*ROPE_KEYS, "head_dim", "model_type", "quantization_config"):
            return True  # These are optional, so a config may lack them.
        original = original | {"model_type": self.given["model_type"]}
        config = make_config(self.folder, original, remote_code=False)
        has_it = hasattr(config, key) or hasattr(config.get_text_config(decoder=True), key)
        return has_it and key not in IGNORED_KEYS

    @property
    def vocab_size(self) -> int:
        return int(self.settings["vocab_size"])

    @property
    def context_length(self) -> int:
        """The context ends where the RoPE frequencies would change and invalidate the KV cache."""
        length = self.settings["max_position_embeddings"]
        rope = self.settings.get("rope_parameters") or {}
        lengths = []
        for each in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
            kind, factor = each.get("rope_type"), each.get("factor") or 1
            original = each.get("original_max_position_embeddings") or length
            stretched = {"longrope": original, "yarn": max(length, original * factor)}
            lengths.append(stretched.get(str(kind), length))
        return int(min(lengths))

    def trace(self, checkpoint: Checkpoint) -> Graph:
        dummy = isinstance(checkpoint, DummyCheckpoint)
        weights = [checkpoint.weight(self.vocab_size)] if dummy else all_weights(checkpoint)
        config, floats = json.dumps(self.given, default=str), tuple(map(as_floats, weights))
        op = ops.Transformers(self.folder, config, self.remote_code, dummy, floats)
        return Graph((), (Node(op, (), self.vocab_size, picked=True),))


def fallback_op(graph: Graph) -> ops.Transformers | None:
    op = graph.output.op
    return op if isinstance(op, ops.Transformers) else None


def _without_rope(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in ROPE_KEYS}


def _change_all_but_rope(config: Config, override: Config) -> Config:
    return config | _without_rope(override)


def _change_rope(rope: Any, config: Config, override: Config) -> Config:
    """Override RoPE as `rope_parameters`, since the older keys' names differ between models."""
    if override.keys().isdisjoint(ROPE_KEYS):
        return config
    return _without_rope(config) | {"rope_parameters": _overridden_rope(rope, override)}


def _overridden_rope(rope: Any, override: Config) -> Any:
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        if "rope_parameters" not in override:
            raise no_single_rope()
        return override["rope_parameters"]
    for key in "rope_scaling", "rope_parameters":
        if key in override:
            if not isinstance(override[key] or {}, dict):
                raise ValueError(f"{key}={override[key]!r} must be a dict")
            kept = {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
            rope = kept | (override[key] or {})
    return rope | {k: override[k] for k in ["rope_theta"] if k in override}


def _unsupported_reason(config: Any, folder: str, remote_code: bool) -> str | None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    if not remote_code and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "it is not a causal language model"
    model: Any
    try:
        if remote_code:
            model = get_class_from_dynamic_module(config.auto_map["AutoModelForCausalLM"], folder)
        else:
            model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except Exception as error:  # Importing a model's code can raise anything.
        return f"importing its code raised {type(error).__name__}: {error}"
    # BERT and its kin have a causal class too, but a checkpoint saved without it lacks its head.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    if is_encoder and model.__name__ not in (config.architectures or [model.__name__]):
        return "it is an encoder, such as an embedding model or a reranker, and generates no text"
    layers = set(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())
    if others := sorted(layers - PLAIN_LAYERS):
        return f"it has {' and '.join(others)} layers, and core has only full and sliding attention"
    if not layers and getattr(model, "_is_stateful", False):
        return "it has recurrent layers, whose state is no KV cache"
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():
        return "its code does not let the attention function be replaced"
    return None
