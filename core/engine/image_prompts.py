"""What `InputProcessor` needs for a prompt that has images."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from core.config import EngineConfig
from core.loader.model_info import ModelInfo

if TYPE_CHECKING:
    from core.loader.images import ImageProcessor

log = logging.getLogger(__name__)


def open_images(model: ModelInfo, config: EngineConfig) -> ImageProcessor | str:
    """The processor, or why there is none. Only a wrong option stops the model taking text."""
    if model.images_refusal or not (model.vision and model.path and model.tokenizer):
        return model.images_refusal or "Images need the model's tokenizer; let it load one"
    from core.loader.images import ImageProcessor, read_processor_files

    try:
        files = read_processor_files(model.path, model.tokenizer, model.vision)
    except ValueError as error:
        log.warning("This model takes only text. %s", error)
        return str(error)
    return ImageProcessor(files, model.vision, config)


def split_images(prompt: Any) -> tuple[Any, Any, Any]:
    """A prompt without its images, the images or None, and the options of their processor."""
    if not isinstance(prompt, Mapping):
        return prompt, None, None
    rest = dict(prompt)
    media, options = rest.pop("multi_modal_data", None), rest.pop("mm_processor_kwargs", None)
    rest.pop("multi_modal_uuids", None)  # They would only spare hashing the images.
    if media is None:
        return rest, None, None
    if not isinstance(media, Mapping):
        raise ValueError(f'multi_modal_data must be {{"image": image}}, not {type(media).__name__}')
    given = {
        k: v for k, v in media.items() if not (v is None or (isinstance(v, list | tuple) and not v))
    }
    if other := next(iter(given.keys() - {"image"}), None):
        raise ValueError(f'multi_modal_data has {other!r:.100}, but core takes only "image"')
    return rest, given.get("image"), options
