"""Opening a model: everything is checked here, before a weight is read."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core.config import EngineConfig
from core.graph.nodes import Graph
from core.loader import hf_config
from core.loader.gguf.locate import find_gguf
from core.loader.hub import Source
from core.loader.registry import open_model
from core.loader.tokenizer import Tokenizer, has_tokenizer
from core.loader.tokenizer_cache import open_tokenizer, tokenizer_paths
from core.models.base import Model
from core.models.transformers_config import Fallback
from core.weights.checkpoint import Checkpoint
from core.weights.digests import ModelFiles
from core.weights.dummy import DummyCheckpoint
from core.weights.weight import DType

if TYPE_CHECKING:
    from core.loader.gguf.model import GgufModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelInfo:
    graph: Graph
    vocab_size: int
    max_model_len: int
    tokenizer: Tokenizer | None
    eos_token: int | None
    """The end token that is reported with no `stop_reason`."""
    end_tokens: frozenset[int]
    generation_defaults: dict[str, Any]
    output_limit: int | None = None
    """The most new tokens that the operator lets a request to the server ask for."""
    files: ModelFiles = field(default_factory=ModelFiles)
    commits: dict[str, str] = field(default_factory=dict)
    """The options that ask again for the very files that came from the Hub."""


def load_model_info(config: EngineConfig) -> ModelInfo:
    source = Source(
        config.model,
        config.revision,
        config.download_dir,
        config.hf_token,
        config.trust_remote_code,
    )
    noted = ModelFiles()
    files = _open_files(source, noted)
    model, settings = files.model(config)
    if config.max_model_len and config.max_model_len > model.context_length:
        raise ValueError(
            f"max_model_len={config.max_model_len} is beyond the model's context of "
            f"{model.context_length} tokens; lower it, or leave it out"
        )
    tokenizer, tokenizer_commit = _find_tokenizer(config, source, files, noted)
    commits = {"revision": source.commit_of(files.path), "tokenizer_revision": tokenizer_commit}
    if config.load_format == "dummy":
        graph = model.trace(DummyCheckpoint({}, dtype=files.stored_dtype(settings)))
    else:
        graph = files.trace(model)

    generation = files.generation_config()
    defaults = _generation_defaults(config.generation_config, generation)
    defaults = hf_config.overridden_generation(defaults, config.override_generation_config)
    ends = hf_config.end_tokens(generation, defaults, config.hf_overrides) or hf_config.end_tokens(
        settings
    )
    operators = (
        config.override_generation_config if config.generation_config == "auto" else defaults
    )
    eos = tokenizer.eos_token if tokenizer else min(ends, default=None)
    return ModelInfo(
        graph=graph,
        vocab_size=model.vocab_size,
        max_model_len=config.max_model_len or model.context_length,
        tokenizer=tokenizer,
        eos_token=eos,
        end_tokens=frozenset(
            t for t in (*ends, eos) if t is not None and 0 <= t < model.vocab_size
        ),
        generation_defaults=defaults,
        output_limit=operators.get("max_new_tokens"),
        files=noted,
        commits={option: commit for option, commit in commits.items() if commit},
    )


class _Folder:
    """A model as transformers saves it. `GgufModel` has the same methods."""

    def __init__(self, source: Source, noted: ModelFiles) -> None:
        self._source, self._noted, self.path = source, noted, source.folder()
        noted.note([self.path / "config.json", self.path / "generation_config.json"])

    def model(self, config: EngineConfig) -> tuple[Model | Fallback, dict[str, Any]]:
        return open_model(self.path, config)

    def stored_dtype(self, settings: dict[str, Any]) -> DType:
        return hf_config.stored_dtype(settings)

    def trace(self, model: Model | Fallback) -> Graph:
        self._noted.note(paths := self._source.weight_files(self.path))
        return model.trace(Checkpoint.open(paths))

    def generation_config(self) -> dict[str, Any]:
        return hf_config.read_generation_config(self.path)

    def tokenizer(self, config: EngineConfig) -> Tokenizer | None:
        if not has_tokenizer(self.path):
            return None
        self._noted.note(tokenizer_paths(self.path))
        slow = config.tokenizer_mode == "slow"
        return open_tokenizer(self.path, slow=slow, trust_remote_code=config.trust_remote_code)


def _open_files(source: Source, noted: ModelFiles) -> _Folder | GgufModel:
    if not (parts := find_gguf(source)):
        return _Folder(source, noted)
    noted.note(parts)
    from core.loader.gguf.model import GgufModel  # Other models need not import its library.

    return GgufModel(parts)


def _find_tokenizer(
    config: EngineConfig, model: Source, files: _Folder | GgufModel, noted: ModelFiles
) -> tuple[Tokenizer | None, str | None]:
    """And its commit, if it came from the Hub."""
    if config.skip_tokenizer_init:
        return None, None
    name = config.tokenizer or model.name
    revision = config.tokenizer_revision or (model.revision if name == model.name else None)
    source = replace(model, name=name, revision=revision)
    if source != model:
        # Tokenizer files in a folder are what was meant, whatever else is in it.
        is_plain = source.is_local and has_tokenizer(source.folder())
        files = _Folder(source, noted) if is_plain else _open_files(source, noted)
    if tokenizer := files.tokenizer(config):
        return tokenizer, source.commit_of(files.path)
    if name != model.name:
        raise ValueError(f"tokenizer={name!r} holds no tokenizer files; check the name")
    log.warning("%s has no tokenizer: prompts must be token ids, and outputs have no text", name)
    return None, None


def _generation_defaults(choice: str, the_models: dict[str, Any]) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return the_models if choice == "auto" else {}
    if not Path(choice, "generation_config.json").is_file():
        raise ValueError(
            f'generation_config={choice!r} must be "auto", "vllm", '
            "or a folder that holds a generation_config.json"
        )
    return hf_config.read_generation_config(Path(choice))
