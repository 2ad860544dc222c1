"""The files of a model's processor, which are read without Pillow or transformers."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import importlib_metadata

from core.loader.hf_config import transformers_version
from core.loader.images.families import FAMILIES
from core.loader.images.family import Family
from core.loader.images.placeholders import Placeholders
from core.loader.tokenizer import Tokenizer, read_template_file
from core.utils.json_files import read_object

if TYPE_CHECKING:
    from core.models.vision import Vision

NAMES = "preprocessor_config.json", "processor_config.json", "chat_template.json"
OLDEST = {"Pillow": "10.1", "transformers": "4.57"}
REMEDY = "run: pip install " + " ".join(f"'{name}>={oldest}'" for name, oldest in OLDEST.items())


@dataclass(frozen=True)
class ProcessorFiles:
    family: Family
    placeholders: Placeholders
    chat_template: str | None
    """The processor's own. A tokenizer's may know nothing of images."""


def read_processor_files(folder: Path, tokenizer: Tokenizer, vision: Vision) -> ProcessorFiles:
    """Raises `ValueError`, with the remedy, if images cannot be prepared for this model."""
    check_installed()
    inner, outer, legacy = (
        read_object(path) if path.is_file() else {} for path in map(folder.joinpath, NAMES)
    )
    settings = outer.get("image_processor") or inner
    if not settings or not isinstance(settings, dict):
        raise ValueError(f"Images need the model's {NAMES[0]}, which {folder} lacks; add it")
    kind = str(settings.get("image_processor_type"))
    if (name := kind.partition("ImageProcessor")[0]) not in FAMILIES:
        raise ValueError(f"core cannot prepare images with the image_processor_type {kind!r:.100}")
    template: Any = outer.get("chat_template") or legacy.get("chat_template")
    if not template and (path := folder / "chat_template.jinja").is_file():
        template = read_template_file(path)
    outer = vision.model.processor_defaults | tokenizer.special_tokens | outer
    family = FAMILIES[name].of(settings, outer, f"The processor's settings in {folder}")
    placeholders = Placeholders(tokenizer, vision.image_token, family)
    return ProcessorFiles(family, placeholders, template if isinstance(template, str) else None)


def check_installed() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise ValueError(f"Images need Pillow; {REMEDY}")
    installed = {"transformers": transformers_version()}
    if pillow := next(iter(importlib_metadata.distributions(name="pillow")), None):
        installed["Pillow"] = pillow.version
    for name, version in installed.items():
        if _numbers(version) < _numbers(OLDEST[name]):
            raise ValueError(f"Images need {name} {OLDEST[name]} or later, not {version}; {REMEDY}")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
