"""Each family's processor: its options, and the tokens that an image of a given size becomes.

The tokens are worked out from the size alone, so limits are checked before any pixel is touched.
transformers' whole processors cannot do that, and most of them need torchvision.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, with_config
from typing_extensions import Self, TypedDict

from core.loader.images.family import Family, Layout
from core.loader.images.limits import MAX_PIXELS

Count = Annotated[int, Field(ge=1, lt=2**53)]
Edge = Annotated[int, Field(ge=1, le=math.isqrt(MAX_PIXELS))]


@with_config(ConfigDict(extra="forbid"))
class Longest(TypedDict):
    longest_edge: Edge


@with_config(ConfigDict(extra="forbid"))
class Exact(TypedDict):
    height: Edge
    width: Edge


@with_config(ConfigDict(extra="forbid"))
class Area(TypedDict):
    shortest_edge: Annotated[int, Field(ge=1, le=MAX_PIXELS)]
    longest_edge: Count


def _bounds(size: Mapping[str, Any]) -> tuple[int, int]:
    """The width and height of a `Longest` or an `Exact`."""
    return size.get("width") or size["longest_edge"], size.get("height") or size["longest_edge"]


class Idefics3(Family):
    """Square tiles, and then the whole image at the size of one."""

    processor = "Idefics3ImageProcessor"
    adjustable = frozenset({"size", "do_image_splitting", "do_resize"})
    outer = ("image_seq_len", "fake_image_token", "global_image_token")
    MAX_EDGE: ClassVar[int] = 4096

    size: Longest | Exact = Longest(longest_edge=1456)
    max_image_size: Longest = Longest(longest_edge=364)
    do_image_splitting: bool = True
    image_seq_len: Edge = 169
    fake_image_token: str = "<fake_token_around_image>"
    global_image_token: str = "<global-img>"

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"do_pad": False}  # The tiles of one image need none.

    def layout(self, width: int, height: int) -> Layout:
        edge = self.max_image_size["longest_edge"]
        rows, columns = self._tiles(width, height) if self.do_image_splitting else (1, 1)
        fake, tile, text, count = self.fake_image_token, "{0}" * self.image_seq_len, "", 1
        if rows * columns > 1:
            for row in range(1, rows + 1):
                text += "".join(f"{fake}<row_{row}_col_{n + 1}>{tile}" for n in range(columns))
                text += "\n"
            text, count = text + "\n", rows * columns + 1
        text += f"{fake}{self.global_image_token}{tile}{fake}"
        return Layout(text, count * self.image_seq_len, (1, count, 3, edge, edge))

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        def scaled(long: int) -> tuple[int, int]:
            """To that longer side, rounded as transformers does."""
            ratio = width / height
            return (long, int(long / ratio)) if width >= height else (int(long * ratio), long)

        edge, size = self.max_image_size["longest_edge"], self.size
        if self.do_resize and "width" in size:
            width, height = _bounds(size)
        elif self.do_resize:
            short = min(scaled(long := max(_bounds(size))))
            short = max(short + short % 2, 1)
            width, height = (long, short) if width >= height else (short, long)
            if max(width, height) > self.MAX_EDGE:
                width, height = (max(side, 1) for side in scaled(self.MAX_EDGE))
        width, height = scaled(math.ceil(max(width, height) / edge) * edge)
        return math.ceil(height / edge), math.ceil(width / edge)


class SmolVLM(Idefics3):
    processor = "SmolVLMImageProcessor"


class Qwen(Family):
    """The image keeps its size, within bounds on its area."""

    processor = "Qwen2VLImageProcessor"
    adjustable = frozenset({"min_pixels", "max_pixels", "size", "do_resize"})
    in_chat = "<|vision_start|>{}<|vision_end|>"

    size: Area = Area(shortest_edge=3136, longest_edge=1003520)
    patch_size: Edge = 14
    merge_size: Edge = 2
    temporal_patch_size: Edge = 2

    @classmethod
    def _merged(cls, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """Each bound has two names, and may come without the other bound."""
        if not isinstance(given := new.pop("size", {}), Mapping):
            return old | new | {"size": given}
        size = {**old.get("size", cls.model_fields["size"].default), **given}
        for holder in size, new:
            for name, bound in ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"):
                if name in holder:
                    size[bound] = holder.pop(name)
        return old | new | {"size": size}

    def arguments(self) -> dict[str, Any]:
        """transformers 4 reads the bounds only under these names."""
        bounds = {"min_pixels": self.size["shortest_edge"], "max_pixels": self.size["longest_edge"]}
        return super().arguments() | bounds

    def layout(self, width: int, height: int) -> Layout:
        cell = self.patch_size * self.merge_size
        sizer = self._resized if self.do_resize else self._unresized
        columns, rows = (side // self.patch_size for side in sizer(width, height, cell))
        tokens = rows * columns // self.merge_size**2
        shape = rows * columns, 3 * self.temporal_patch_size * self.patch_size**2
        return Layout("{0}" * tokens, tokens, shape, (rows, columns))

    def _resized(self, width: int, height: int, cell: int) -> tuple[int, int]:
        least, most, sides = self.size["shortest_edge"], self.size["longest_edge"], (width, height)
        cells = [round(side / cell) for side in sides]
        if math.prod(cells) * cell**2 > most:
            shrink = math.sqrt(width * height / most)
            cells = [max(math.floor(side / shrink / cell), 1) for side in sides]
        elif math.prod(cells) * cell**2 < least:
            growth = math.sqrt(least / (width * height))
            cells = [math.ceil(side * growth / cell) for side in sides]
        return cells[0] * cell, cells[1] * cell


class Gemma3(Family):
    """One square, and with pan and scan a few crops of a long image."""

    processor = "Gemma3ImageProcessor"
    adjustable = frozenset({
        "do_pan_and_scan", "pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    })  # fmt: skip
    outer = ("image_seq_length", "boi_token", "eoi_token")
    has_margins = True

    size: Exact = Exact(height=224, width=224)
    image_seq_length: Edge = 256
    boi_token: str = "<start_of_image>"
    eoi_token: str = "<end_of_image>"
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: Annotated[int, Field(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @classmethod
    def of(cls, settings: Mapping[str, Any], outer: Mapping[str, Any], source: str) -> Self:
        """transformers' processor overrides what the file says of pan and scan."""
        kept = {name: value for name, value in settings.items() if name not in cls.adjustable}
        return super().of(kept, outer, source)

    @property
    def placeholder(self) -> str:
        return self.boi_token

    def layout(self, width: int, height: int) -> Layout:
        text = f"\n\n{self.boi_token}{'{0}' * self.image_seq_length}{self.eoi_token}\n\n"
        if crops := self._crops(max(width, height), min(width, height)):
            text = (
                f"Here is the original image {text} and here are some crops to help you see better "
                + " ".join([text] * crops)
            )
        shape = 1 + crops, 3, self.size["height"], self.size["width"]
        return Layout(text, (1 + crops) * self.image_seq_length, shape)

    def _crops(self, long: int, short: int) -> int:
        least = self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        crops = max(min(int(long / short + 0.5), long // least), 2)
        crops = min(crops, self.pan_and_scan_max_num_crops)
        return crops if min(math.ceil(long / crops), short) >= least else 0


class Pixtral(Family):
    """Rows of tokens, each of which ends in a token of text."""

    processor = "PixtralImageProcessor"
    adjustable = frozenset({"size", "do_resize"})
    outer = ("patch_size", "spatial_merge_size", "image_break_token", "image_end_token")

    size: Longest | Exact = Longest(longest_edge=1024)
    patch_size: Edge = 16
    spatial_merge_size: Edge = 1
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"

    def arguments(self) -> dict[str, Any]:
        cell = self.patch_size * self.spatial_merge_size
        return super().arguments() | {"patch_size": {"height": cell, "width": cell}}

    def layout(self, width: int, height: int) -> Layout:
        merge, cell = self.spatial_merge_size, self.patch_size * self.spatial_merge_size
        widest, highest = _bounds(self.size)
        if not self.do_resize:
            self._unresized(width, height, cell)
        elif (shrink := max(width / widest, height / highest)) > 1:
            width, height = math.floor(width / shrink), math.floor(height / shrink)
        rows, columns = math.ceil(height / cell), math.ceil(width / cell)
        text = self.image_break_token.join(["{0}" * columns] * rows) + self.image_end_token
        shape = 1, 3, rows * cell, columns * cell
        return Layout(text, rows * columns, shape, (rows * merge, columns * merge))


FAMILIES: dict[str, type[Family]] = {
    "Idefics3": Idefics3,
    "SmolVLM": SmolVLM,
    "Gemma3": Gemma3,
    "Pixtral": Pixtral,
    **dict.fromkeys(["Qwen2VL", "Qwen2_5_VL", "Qwen3VL"], Qwen),
}
"""By how `image_processor_type` begins."""
