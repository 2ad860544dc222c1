"""Pictures are read as people see them, and broken or huge ones are refused."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
import torch

from tests.images.processors import picture, saved

pytestmark = pytest.mark.slow


def opened(source):
    from core.loader.images.pictures import open_picture

    return open_picture(source)


def seen(source):
    image = opened(source).capture()[1]()
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_turns_a_photo_upright(kind):
    from PIL import Image
    from transformers.image_utils import load_image

    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(picture(30, 20), kind, exif=exif)
        expected = np.asarray(load_image(Image.open(io.BytesIO(data))))
        assert expected.shape[:2] == ((20, 30) if orientation < 5 else (30, 20))
        own = Image.open(io.BytesIO(data))
        for source in data, own, own:
            assert np.array_equal(seen(source), expected)


def test_broken_exif_leaves_a_photo_as_it_is():
    data = saved(picture(30, 20), "PNG", exif=b"Exif\0\0nonsense")
    assert np.array_equal(seen(data), picture(30, 20))


def test_every_usual_mode_shows_its_colours():
    from PIL import Image

    original = picture(30, 20)
    grey = np.asarray(original.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    for data in saved(Image.fromarray(grey), "PNG"), saved(deep, "PNG"), saved(deep, "TIFF"):
        assert np.array_equal(seen(data), np.dstack([grey] * 3))
    for kind, image, options in [
        ("JPEG", original.convert("CMYK"), {"quality": 100}),
        ("JPEG", original, {"quality": 100, "progressive": True, "subsampling": 0}),
        ("MPO", original, {"save_all": True, "append_images": [picture(30, 20, 1)], "quality": 99}),
        ("GIF", original, {"save_all": True, "append_images": [picture(30, 20, 1)]}),
        ("PNG", original.quantize(), {}),
        ("BMP", original, {}),
        ("AVIF", original, {"quality": 100}),
    ]:
        assert np.abs(seen(saved(image, kind, **options)) - original).mean() < 9, kind


def test_what_is_transparent_is_white():
    from PIL import Image

    white = [[[255, 255, 255]]]
    for data in (
        saved(Image.new("RGBA", (1, 1), (9, 9, 9, 0)), "PNG"),
        saved(Image.new("LA", (1, 1), (9, 0)), "PNG"),
        saved(Image.new("P", (1, 1), 0), "GIF", transparency=0),
        saved(Image.new("RGB", (1, 1), (9, 9, 9)), "PNG", transparency=(9, 9, 9)),
    ):
        assert seen(data).tolist() == white
    assert seen(Image.new("RGBA", (1, 1), (255, 0, 0, 102))).tolist() == [[[255, 153, 153]]]


def test_arrays_and_tensors_are_the_same_image():
    array = np.array(picture(30, 20))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = array, array / 255, array.astype(int), tensor, tensor.float(), tensor.bfloat16()
    assert {opened(each).capture()[0] for each in forms} == {opened(picture(30, 20)).capture()[0]}
    assert opened(array.reshape(30, 20, 3)).capture()[0] != opened(array).capture()[0]
    for wrong, reason in [
        (array / 255 - 0.5, "its values"),
        (array * np.nan, "its values"),
        (torch.zeros(2, 64, 576), "Embeddings"),
        (array[:0], "0 pixels"),
        ({"pixel_values": array}, "it is a dict"),
    ]:
        with pytest.raises(ValueError, match=reason):
            seen(wrong)


def claiming(width, height):
    """A PNG whose header has that size, and whose data has one pixel."""
    data = saved(picture(1, 1), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore:Image size")
def test_limits_are_checked_before_decoding():
    assert opened(claiming(9248, 6936)).size == (9248, 6936)
    progressive = saved(picture(30, 20), "JPEG", progressive=True)
    scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    tiled = saved(picture(8, 8), "TIFF", tiffinfo={65000: 1 << 15, 65001: 1 << 15})
    for private, tile_side in (65000, 322), (65001, 323):
        tiled = tiled.replace(struct.pack("<H", private), struct.pack("<H", tile_side), 1)
    for data, reason in [
        *((claiming(side, side), "over the limit of 67,108,864") for side in (8193, 10**4, 10**6)),
        (claiming(201, 1), "at most 200 times"),
        (progressive[:-2] + scan * 500 + progressive[-2:], "500 scans"),
        (tiled, "tiles"),
    ]:
        with pytest.raises(ValueError, match=reason):
            opened(data)


def test_only_ordinary_formats_are_decoded():
    from PIL import Image

    for data in *(saved(picture(32, 32), kind) for kind in ("EPS", "PCX", "ICO")), b"<svg/>", b"":
        with pytest.raises(ValueError, match="not an image in one of JPEG, PNG"):
            opened(data)
    with pytest.raises(ValueError, match="Ghostscript"):
        opened(Image.open(io.BytesIO(saved(picture(8, 8), "EPS"))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_damaged_file_raises_only_value_errors(kind):
    data, rng = saved(picture(60, 40), kind), random.Random(0)
    with pytest.raises(ValueError, match=r"cannot be decoded|not an image"):
        seen(data[: len(data) * 2 // 3])
    for _ in range(40):
        at = rng.randrange(200)
        try:
            image = opened(data[:at] + rng.randbytes(1) + data[at + 1 :]).capture()[1]()
        except ValueError:
            continue
        assert image.mode == "RGB"
