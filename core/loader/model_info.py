"""Loading a model: its config, tokenizer and graph, all checked before a worker reads a weight."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from core.config import EngineConfig
from core.graph.nodes import Graph
from core.loader import hf_config
from core.loader.files import Files
from core.loader.gguf.locate import find_gguf
from core.loader.graphs import NO_IMAGES, Graphs, generator_tracer, pooling_tracer
from core.loader.hub import ADAPTER_CONFIG, ModelSource
from core.loader.pooling.keys import pools, split_keys
from core.loader.pooling.model import Pooling, PoolingModel
from core.loader.pooling.recipe import LISTING, Recipe, RecipeReader
from core.loader.quantization.methods import check_option, read_quantization
from core.loader.registry import open_model
from core.loader.tokenizer import Tokenizer, has_tokenizer
from core.loader.tokenizer_cache import open_tokenizer, tokenizer_paths
from core.loader.updates.tracing import Tracing
from core.models.base import Model
from core.models.transformers_config import Fallback
from core.utils.collector import collector_paused
from core.weights.checkpoint import Checkpoint
from core.weights.digests import ModelFiles
from core.weights.dtypes import DType
from core.weights.dummy import DummyCheckpoint
from core.weights.quant.scheme import Quantization

if TYPE_CHECKING:
    from core.models.vision import Vision

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelInfo:
    graph: Graph
    vocab_size: int
    max_model_len: int
    tokenizer: Tokenizer | None
    eos_token: int | None
    """The main EOS token: the only one of `eos_token_ids` that has no `stop_reason`."""
    eos_token_ids: frozenset[int]
    generation_defaults: dict[str, Any]
    output_limit: int | None = None
    """The operator's cap on `max_tokens` for requests to the server."""
    pooling: Pooling | None = None
    """Set if the model embeds, scores or classifies. Its graph then ends at the hidden states."""
    files: ModelFiles = field(default_factory=ModelFiles)
    commits: dict[str, str] = field(default_factory=dict)
    """`revision` and `tokenizer_revision`, pinned to the Hub commits that were loaded."""
    vision: Vision | None = None
    images_refusal: str | None = NO_IMAGES
    """Why a prompt may not have images, or None if it may."""
    tracing: Tracing | None = None
    source: ModelSource | None = None
    path: Path | None = None
    """The folder in which to look for an image processor, or the GGUF file."""


@collector_paused()
def load_model_info(config: EngineConfig) -> ModelInfo:
    source, tracked = _source(config), ModelFiles()
    files = _open_files(source, tracked)
    path = _processor_folder(files)
    quantization = files.quantization(config)
    check_option(config, quantization)
    given, recipe = files.config(), None
    if pools(config, given, files.has_recipe):
        recipe = files.recipe()
        keys, config, given = split_keys(config, given | recipe.transformer.config_kwargs)
    model, settings = files.model(given, config, recipe is not None)
    settings = _with_text_config(settings)
    if config.max_model_len and config.max_model_len > model.context_length:
        raise ValueError(
            f"max_model_len={config.max_model_len} is beyond the model's context of "
            f"{model.context_length} tokens; lower it, or leave it out"
        )
    tokenizer, tokenizer_commit = _find_tokenizer(config, source, files, tracked)
    commits = {"revision": source.commit_of(files.path), "tokenizer_revision": tokenizer_commit}

    length = model.context_length
    if recipe is None:
        tracer = generator_tracer(model, settings, config, has_towers=path.is_dir())
    else:
        assert isinstance(model, Model)
        pooled = PoolingModel(model, keys, recipe, config, tokenizer, settings.get("pad_token_id"))
        tracer, length = pooling_tracer(pooled), int(min(length, recipe.max_length or length))

    def trace(checkpoint: Checkpoint) -> tuple[Checkpoint, Graphs]:
        return checkpoint, tracer(checkpoint)

    if config.load_format == "dummy":
        checkpoint, graphs = trace(DummyCheckpoint({}, dtype=files.stored_dtype(settings)))
    else:
        checkpoint, graphs = files.trace(trace, quantization)
    if graphs.lost_images:
        log.warning("%s", graphs.images_refusal)
    tied = bool(getattr(model, "tie_word_embeddings", settings.get("tie_word_embeddings")))

    generation = files.generation_config()
    defaults = _generation_defaults(config.generation_config, generation)
    overrides = config.override_generation_config
    defaults = hf_config.overridden_generation(defaults, overrides)
    eos_ids = hf_config.eos_token_ids(generation, defaults, _with_text_config(config.hf_overrides))
    eos_ids = eos_ids or hf_config.eos_token_ids(settings)
    operator_settings = overrides if config.generation_config == "auto" else defaults
    eos = tokenizer.eos_token if tokenizer else min(eos_ids, default=None)
    return ModelInfo(
        graph=graphs.text,
        vocab_size=model.vocab_size,
        max_model_len=config.max_model_len or length,
        tokenizer=tokenizer,
        eos_token=eos,
        eos_token_ids=frozenset(
            t for t in (*eos_ids, eos) if t is not None and 0 <= t < model.vocab_size
        ),
        generation_defaults=defaults,
        output_limit=operator_settings.get("max_new_tokens"),
        pooling=graphs.pooling,
        files=tracked,
        commits={option: commit for option, commit in commits.items() if commit},
        vision=graphs.vision,
        images_refusal=graphs.images_refusal,
        tracing=Tracing(checkpoint, lambda w: tracer(w).parts, graphs.parts, settings, tied),
        source=source,
        path=path,
    )


def _processor_folder(files: Files) -> Path:
    """An adapter uses its base model's image processor, unless it has its own."""
    own = any(files.path.glob("*processor_config.json"))
    return files.path if own else getattr(files, "base", files).path


def _with_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A model with towers may give such keys as `eos_token_id` and `dtype` only for its decoder."""
    text = config.get("text_config")
    outer = {key: value for key, value in config.items() if value is not None}
    return text | outer if isinstance(text, dict) else config


class _Folder:
    """A model as transformers saves it. `GgufModel` has the same methods."""

    def __init__(self, source: ModelSource, tracked: ModelFiles) -> None:
        self._source, self._tracked, self.path = source, tracked, source.folder()
        tracked.track([self.path / "config.json", self.path / "generation_config.json"])

    def quantization(self, config: EngineConfig) -> Quantization | None:
        self._tracked.track(self.path / name for name in hf_config.QUANTISATION_FILES)
        found = read_quantization(self.path, config.hf_overrides)
        if found and found.schemes and config.load_format == "dummy":
            log.warning(
                'load_format="dummy" makes floats, not %s weights, so its speed and memory are not '
                'those of the checkpoint; quantization="int4" or "int8" comes closer',
                found.method,
            )
        elif found and found.quantizes_activations:
            log.info(
                "Only the weights of this %s checkpoint are quantised: its settings and scales for "
                "activations and the KV cache are not used",
                found.method,
            )
        return found

    def config(self) -> dict[str, Any]:
        return hf_config.read_config(self.path)

    @property
    def has_recipe(self) -> bool:
        return (self.path / LISTING).is_file()

    def recipe(self) -> Recipe:
        return RecipeReader(self._source, self.path, self._tracked).read()

    def model(
        self, given: dict[str, Any], config: EngineConfig, pools: bool = False
    ) -> tuple[Model | Fallback, dict[str, Any]]:
        return open_model(self.path, given, config, pools)

    def stored_dtype(self, settings: dict[str, Any]) -> DType:
        name = settings.get("dtype") or settings.get("torch_dtype")
        return "bfloat16" if name == "bfloat16" else "float16" if name == "float16" else "float32"

    def trace(self, tracer: Callable[[Checkpoint], T], quantization: Quantization | None) -> T:
        self._tracked.track(paths := self._source.weight_files(self.path))
        return tracer(Checkpoint.open(paths, quantization))

    def generation_config(self) -> dict[str, Any]:
        return hf_config.read_generation_config(self.path)

    def tokenizer(self, config: EngineConfig) -> Tokenizer | None:
        if not has_tokenizer(self.path):
            return None
        self._tracked.track(tokenizer_paths(self.path))
        slow = config.tokenizer_mode == "slow"
        return open_tokenizer(self.path, slow=slow, trust_remote_code=config.trust_remote_code)


def _source(config: EngineConfig) -> ModelSource:
    trusted = config.trust_remote_code
    return ModelSource(config.model, config.revision, config.download_dir, config.hf_token, trusted)


def _open_files(source: ModelSource, tracked: ModelFiles) -> Files:
    # An adapter's folder may also hold its conversion to GGUF.
    is_adapter = source.is_local and (source.folder() / ADAPTER_CONFIG).is_file()
    own = _Folder(source, tracked) if is_adapter else _open_whole(source, tracked)
    if not (own.path / ADAPTER_CONFIG).is_file():
        return own
    from core.loader.adapters.model import AdapterModel  # Slow to import.

    return AdapterModel(source, own, lambda base: _open_whole(base, tracked), tracked)


def _open_whole(source: ModelSource, tracked: ModelFiles) -> Files:
    if not (parts := find_gguf(source)):
        return _Folder(source, tracked)
    tracked.track(parts)
    from core.loader.gguf.model import GgufModel  # Only GGUF models pay for importing gguf.

    return GgufModel(parts)


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """The tokenizer that `load_model_info` would give, without the model."""
    source, tracked = _source(config), ModelFiles()
    return _find_tokenizer(config, source, _open_files(source, tracked), tracked)[0]


def _find_tokenizer(
    config: EngineConfig, model: ModelSource, files: Files, tracked: ModelFiles
) -> tuple[Tokenizer | None, str | None]:
    """The tokenizer, and its commit if it came from the Hub."""
    if config.skip_tokenizer_init:
        return None, None
    name = config.tokenizer or model.name
    revision = config.tokenizer_revision or (model.revision if name == model.name else None)
    source = replace(model, name=name, revision=revision)
    if source != model:
        # A folder's own tokenizer files take precedence over any GGUF file in it.
        is_plain = source.is_local and has_tokenizer(source.folder())
        files = _Folder(source, tracked) if is_plain else _open_files(source, tracked)
    if tokenizer := files.tokenizer(config):
        return tokenizer, source.commit_of(files.path)
    if name != model.name:
        raise ValueError(f"tokenizer={name!r} holds no tokenizer files; check the name")
    log.warning("%s has no tokenizer: prompts must be token ids, and outputs have no text", name)
    return None, None


def _generation_defaults(choice: str, from_model: dict[str, Any]) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return from_model if choice == "auto" else {}
    if not Path(choice, "generation_config.json").is_file():
        raise ValueError(
            f'generation_config={choice!r} must be "auto", "vllm", '
            "or a folder that holds a generation_config.json"
        )
    return hf_config.read_generation_config(Path(choice))
