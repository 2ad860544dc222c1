"""The files of a model's processor, which are read without Pillow or transformers."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.loader.hf_config import transformers_version
from core.loader.images.families import FAMILIES, Family
from core.loader.images.placeholders import Placeholders
from core.loader.tokenizer import Tokenizer, read_template_file
from core.utils.json_files import read_object

NAMES = "preprocessor_config.json", "processor_config.json", "chat_template.json"
OLDEST_TRANSFORMERS = 4, 57


@dataclass(frozen=True)
class ProcessorFiles:
    family: Family
    placeholders: Placeholders
    chat_template: str | None
    """The processor's own. A tokenizer's may know nothing of images."""


def read_processor_files(folder: Path, tokenizer: Tokenizer, image_token: int) -> ProcessorFiles:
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
    family = FAMILIES[name].of(settings, outer, f"The processor's settings in {folder}")
    placeholders = Placeholders(tokenizer, image_token, family)
    return ProcessorFiles(family, placeholders, template if isinstance(template, str) else None)


def check_installed() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise ValueError("Images need Pillow; run: pip install 'core[images]'")
    version = transformers_version()
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ValueError(
            f"Images need transformers {oldest} or later, not {version}; "
            "run: pip install 'core[images]'"
        )
