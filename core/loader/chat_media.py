"""The parts of a message that hold an image, in the forms of OpenAI, Anthropic and transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

IMAGE_TYPES = "image", "image_url", "input_image", "image_pil"
OTHER_MEDIA = {
    **dict.fromkeys(["video", "video_url", "input_video", "video_embeds"], "video"),
    **dict.fromkeys(["audio", "audio_url", "input_audio", "audio_embeds"], "audio"),
    "image_embeds": "embeddings",
}


@dataclass(frozen=True, eq=False, repr=False)
class ImagePart:
    source: Any
    """A URL, or anything else that `multi_modal_data` takes."""


def is_image(part: Any) -> bool:
    return _type_of(part) in IMAGE_TYPES


def read_media(part: Any) -> ImagePart | None:
    """The image in a part, or None if the part is not media. Video and audio are refused."""
    if isinstance(part, ImagePart):
        return part
    if (kind := _type_of(part)) in OTHER_MEDIA:
        raise ValueError(
            f"a part of the type {kind!r} is not supported, since core takes no "
            f"{OTHER_MEDIA[kind]}; send only text and images"
        )
    if kind not in IMAGE_TYPES:
        return None
    match {key: value for key, value in part.items() if value is not None}:
        case {"image_url": {"url": str(url)} | str(url)} | {"url": str(url)}:
            return ImagePart(url)
        case {"source": {"type": "url", "url": str(url)}}:
            return ImagePart(url)
        case {"source": {"type": "base64", "data": str(data)}} | {"base64": str(data)}:
            return ImagePart(data if data.startswith("data:") else f"data:;base64,{data}")
        case {"path": str() | Path() as path}:
            return ImagePart(Path(path))
        case {"image": str(name)}:
            return ImagePart(name if ":" in name[:6] else Path(name))
        case {"image": image} | {"image_pil": image}:
            return ImagePart(image)
    raise ValueError(
        f"a part of the type {kind!r} has no image in it; give a URL or base64 data, "
        "since no files are stored here"
    )


def _type_of(part: Any) -> str | None:
    """vLLM lets a part go without its type."""
    if not isinstance(part, Mapping):
        return None
    if isinstance(kind := part.get("type"), str):
        return kind
    return next((key for key in ("image_url", "image_pil", *OTHER_MEDIA) if key in part), None)
