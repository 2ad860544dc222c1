"""vLLM's helpers with which a script reads and encodes its own images. They need Pillow."""

from __future__ import annotations

import base64
import io
import urllib.request
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

TIMEOUT = 30
MAX_BYTES = 256 << 20


def convert_image_mode(
    image: Image, to_mode: str, background_color: Sequence[int] = (255, 255, 255)
) -> Image:
    """For RGB, what is transparent gets the background's colour."""
    from PIL.Image import alpha_composite, new

    if to_mode == "RGB" and image.has_transparency_data:
        background = new("RGBA", image.size, tuple(background_color))
        image = alpha_composite(background, image.convert("RGBA"))
    return image.convert(to_mode)


def fetch_image(image_url: str) -> Image:
    """It opens any URL, a file's too, so never give it one that a stranger chose."""
    from PIL import Image, ImageOps

    with urllib.request.urlopen(image_url, timeout=TIMEOUT) as response:
        data = response.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"The image is larger than the limit of {MAX_BYTES >> 20} MiB")
    return convert_image_mode(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), "RGB")


def encode_image_url(image: Image, *, image_mode: str | None = "RGB", format: str = "PNG") -> str:
    data = io.BytesIO()
    (convert_image_mode(image, image_mode) if image_mode else image).save(data, format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"
