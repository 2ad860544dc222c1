"""Decodes an image as people see it: upright, in RGB, and on white where it is transparent."""

from __future__ import annotations

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from core.loader.images import limits
from core.utils.locks import ProcessLock

Image.init()
FORMATS = [*filter(Image.OPEN.get, ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])]
"""Pillow knows dozens more, which are seldom fuzzed, and for EPS it runs Ghostscript."""
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `exif_transpose` also rewrites the tags, and fails on some cameras' own."""
CHANNELS = 1, 3, 4
Decoder = Callable[[], Image.Image]
_LOADING = ProcessLock()
"""A caller may give one `Image.open` to several threads, which would share its file."""


class Picture(NamedTuple):
    """An image whose size has been checked, and which may not be decoded yet."""

    size: tuple[int, int]
    """As it is stored, before any rotation."""
    capture: Callable[[], tuple[bytes, Decoder]]
    """Its digest, and a decoder of just what was hashed, whatever the caller changes later."""


def open_picture(source: Any) -> Picture:
    """`source` is a file's bytes, a PIL image, an array or a tensor."""
    if isinstance(source, bytes):
        with _header(source) as header:
            size = header.size
        return Picture(size, lambda: (hashlib.sha256(source).digest(), lambda: _read(source)))
    read: Callable[[Any], Image.Image]
    if isinstance(source, Image.Image):
        if source.format == "EPS" and getattr(source, "tile", None):
            raise ValueError("it is EPS, whose decoder runs Ghostscript; convert it")
        size, read = source.size, _loaded
    elif hasattr(source, "shape"):
        size, read = _size_of_array(tuple(source.shape)), _from_array
    else:
        raise ValueError(
            f"it is a {type(source).__name__}; give a PIL image, an array, bytes or a URL"
        )
    _check_size(*size)
    return Picture(size, lambda: _captured(_as_seen(read(source))))


def _captured(image: Image.Image) -> tuple[bytes, Decoder]:
    size, data = image.size, image.tobytes()
    digest = hashlib.sha256(data).digest() + b"%d by %d" % size
    return digest, lambda: Image.frombytes("RGB", size, data)


def _check_size(width: int, height: int) -> None:
    if width * height > limits.MAX_PIXELS:
        raise _too_large(f"{width} by {height} pixels")
    if not 0 < max(width, height) <= limits.MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(
            f"it has {width} by {height} pixels, and one side may be at most "
            f"{limits.MAX_ASPECT_RATIO} times the other; crop it"
        )


def _too_large(size: str) -> ValueError:
    return ValueError(f"it has {size}, over the limit of {limits.MAX_PIXELS:,}; scale it down")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(FORMATS)}; convert it") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large("too many pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ValueError(f"it cannot be decoded ({error!s:.200}); send it again, whole") from None


def _header(data: bytes) -> Image.Image:
    with _decoding():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    _check_size(*image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its decoder allocates a whole tile.
        tags = TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH
        width, height = (image.tag_v2.get(tag, 1) for tag in tags)
        if not (type(width) is type(height) is int and width * height <= limits.MAX_PIXELS):
            raise _too_large("tiles of too many pixels")
    if image.info.get("progressive") and data.count(b"\xff\xda") > limits.MAX_JPEG_SCANS:
        raise ValueError(f"it has over {limits.MAX_JPEG_SCANS} scans; save it as a baseline JPEG")
    return image


def _read(data: bytes) -> Image.Image:
    image = _header(data)
    with _decoding():
        image.load()
    return _as_seen(image)


def _loaded(image: Image.Image) -> Image.Image:
    with _LOADING.held(), _decoding():
        image.load()
        _orientation(image)  # This may read the file too.
    return image


def _orientation(image: Image.Image) -> Image.Transpose | None:
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture as it is stored if its EXIF is broken.
        return None


def _as_seen(image: Image.Image) -> Image.Image:
    turn = _orientation(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white.
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    with _decoding():
        if image.has_transparency_data:
            image = image.convert("LA") if image.mode == "La" else image
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _size_of_array(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNELS):
        return shape[1], shape[0]
    if len(shape) == 3 and shape[0] in CHANNELS:
        return shape[2], shape[1]
    raise ValueError(
        f"it has the shape {shape}; give [height, width, 3] or [3, height, width]. "
        "Embeddings of images are not supported"
    )


def _from_array(array: Any) -> Image.Image:
    if hasattr(array, "detach"):  # A tensor. numpy lacks some of its float types.
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).numpy()
    array = np.asarray(array)
    if array.ndim == 3:
        array = array if array.shape[2] in CHANNELS else np.moveaxis(array, 0, 2)
        array = array[:, :, 0] if array.shape[2] == 1 else array
    return Image.fromarray(np.ascontiguousarray(_as_bytes(array)))


def _as_bytes(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if values.dtype == np.uint8:
        return values
    kind = values.dtype.kind
    if kind not in "biuf" or not 0 <= values.min() <= values.max() < (
        256 if kind == "f" else 65536
    ):
        raise ValueError("its values must be bytes, 16-bit levels, or floats from 0 to 1 or to 255")
    if kind in "bf":
        values = np.rint(np.minimum(values * (255.0 if values.max() <= 1 else 1), 255))
    elif (kind == "u" and values.itemsize == 2) or values.max() > 255:
        values = values >> 8
    return values.astype(np.uint8)
