"""An adapter as the model: the files of its base model, with the adapter merged in at load."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from core.config import EngineConfig
from core.loader import hf_config
from core.loader.adapters.merging import Merger
from core.loader.adapters.names import has_vocabulary
from core.loader.adapters.saved import check_depth, naming, read_adapter, weight_file
from core.loader.adapters.settings import CONFIG, MERGE_WITH_PEFT
from core.loader.files import Files
from core.loader.hub import ModelSource
from core.loader.pooling.recipe import Recipe
from core.loader.tokenizer import Tokenizer
from core.loader.updates.names import common_form
from core.models.base import Model
from core.models.transformers_config import Fallback
from core.weights.checkpoint import Checkpoint
from core.weights.digests import ModelFiles
from core.weights.dtypes import DType
from core.weights.quant.scheme import Quantization

log = logging.getLogger(__name__)

T = TypeVar("T")

TASKS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
MODEL_FILES = "model*.safetensors", "pytorch_model*.bin"
SCORE_HEADS = "score.weight", "classifier.weight", "classifier.out_proj.weight"


class AdapterModel:
    """Whatever the adapter's folder holds, such as a tokenizer, comes before the base model's."""

    def __init__(
        self,
        source: ModelSource,
        own: Files,
        open_base: Callable[[ModelSource], Files],
        tracked: ModelFiles,
    ) -> None:
        self._name, self._own, self.path = source.name, own, own.path
        with naming(self._name):
            tracked.track([self.path / CONFIG, file := weight_file(source, self.path)])
            self._saved = read_adapter(file)
            settings = self._saved.settings
            if not (name := settings.base_model_name_or_path):
                raise ValueError(f"it names no base model; set base_model_name_or_path in {CONFIG}")
            try:
                self.base = open_base(replace(source, name=name, revision=settings.revision))
                self._base_config = self.base.config()
            except ValueError as error:
                raise ValueError(f"for base_model_name_or_path in its {CONFIG}: {error}") from None
            has_model = any(path for each in MODEL_FILES for path in self.path.glob(each))
            if has_model and self.base.path.resolve() != self.path.resolve():
                raise ValueError(
                    "its folder also holds a whole model, which may or may not have the adapter "
                    f"merged in; remove {CONFIG} to run that model, or give the adapter a folder "
                    "of its own"
                )
        log.info("Merging the adapter %s into %s", self._name, name)
        self._rows = {common_form(key): each.shape[0] for key, each in self._saved.whole.items()}
        self._labels = next((self._rows[key] for key in SCORE_HEADS if key in self._rows), None)
        self._task = TASKS.get(settings.task_type or "")

    def quantization(self, config: EngineConfig) -> Quantization | None:
        return self.base.quantization(config)

    def config(self) -> dict[str, Any]:
        """The base model's, with the vocabulary and the head that the adapter saved."""
        given = dict(self._base_config)
        if size := next((rows for key, rows in self._rows.items() if has_vocabulary(key)), None):
            if isinstance(text := given.get("text_config"), dict):
                given["text_config"] = text | {"vocab_size": size}
            else:
                given["vocab_size"] = size
        if (labels := self._labels) and (task := self._task):
            if len(given.get("id2label") or ()) != labels:
                given.pop("id2label", None)
            given |= {"architectures": [task], "num_labels": labels}
        return given

    @property
    def has_recipe(self) -> bool:
        return self._own.has_recipe or self.base.has_recipe

    def recipe(self) -> Recipe:
        if self._own.has_recipe:
            return self._own.recipe()
        recipe = self.base.recipe()
        if self._labels and self._task and not recipe.is_cross_encoder:
            return Recipe(tokenizer=recipe.tokenizer)  # A classifier replaces the base's pooling.
        return recipe

    def model(
        self, given: dict[str, Any], config: EngineConfig, pools: bool = False
    ) -> tuple[Model | Fallback, dict[str, Any]]:
        self._model, self._settings = self.base.model(given, config, pools)
        self._dtype = None if config.dtype == "auto" else config.dtype
        return self._model, self._settings

    def stored_dtype(self, settings: dict[str, Any]) -> DType:
        return self.base.stored_dtype(settings)

    def trace(self, tracer: Callable[[Checkpoint], T], quantization: Quantization | None) -> T:
        def trace_merged(base: Checkpoint) -> T:
            traced = tracer(merged := self._merged(base))
            with naming(self._name):
                check_depth(self._saved, merged.taken)
            return traced

        return self.base.trace(trace_merged, quantization)

    def _merged(self, base: Checkpoint) -> Checkpoint:
        model, settings = self._model, self._settings
        is_native = isinstance(model, Model)
        tied = bool(getattr(model, "tie_word_embeddings", settings.get("tie_word_embeddings")))
        with naming(self._name):
            merger = Merger(base, self._saved, settings["model_type"], tied, self._dtype)
            merged = merger.merged()
            if merger.has_untied and not is_native:
                raise ValueError(
                    "it changes the LM head and the embedding apart, which this model ties; "
                    + MERGE_WITH_PEFT
                )
        return merged

    def generation_config(self) -> dict[str, Any]:
        return hf_config.read_generation_config(self.path) or self.base.generation_config()

    def tokenizer(self, config: EngineConfig) -> Tokenizer | None:
        if tokenizer := self._own.tokenizer(config):
            return tokenizer
        if (template := self.path / "chat_template.jinja").is_file() and not config.chat_template:
            log.warning(
                "%s has no tokenizer beside it; to use it, pass it as chat_template", template
            )
        return self.base.tokenizer(config)
