"""The metadata and the table of contents of a GGUF file.

The gguf library names the formats and decodes them. Its reader of headers is not used: it trusts
every count, so a damaged file can hang it, and it takes seconds over a vocabulary.
"""

from __future__ import annotations

import math
import mmap
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    dequantize,
)

from core.weights.gguf_blocks import Blocks
from core.weights.stored import Stored, packed_strides

MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16
MAX_ITEMS = 1 << 21
"""The limit for all metadata arrays together. The largest vocabularies need under half of it."""

DTYPES = {"F16": "float16", "BF16": "bfloat16"}
SCALARS = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.BOOL: "?",
    GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.FLOAT32: "f",
    GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q", GGUFValueType.FLOAT64: "d",
}  # fmt: skip


@dataclass(frozen=True)
class Contents:
    path: Path
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, Stored] = field(repr=False)
    """Each has `Blocks` as its source."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def can_decode(kind: str) -> bool:
    code = GGMLQuantizationType[kind]
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[code][1]), np.uint8), code)
    except NotImplementedError:
        return False
    return True


def read_contents(paths: list[Path]) -> Contents:
    """Read the headers of a GGUF model, given the paths of its parts in order."""
    parts = [_read_part(each) for each in paths]
    for index, part in enumerate(parts):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (index, len(parts)):
            raise ValueError(
                f"{part.path} is not named as the part of a split model that it is (split.no and "
                f"split.count are {place}); keep names such as NAME-00001-of-00002.gguf"
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    metadata = parts[0].metadata
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ValueError(f"The parts of {paths[0]} do not belong together; download them again")
    return Contents(paths[0], metadata, tensors)


def _read_part(path: Path) -> Contents:
    with path.open("rb") as file:
        magic, version = file.read(4), int.from_bytes(file.read(4), "little")
        if magic != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file; download it again")
        if version not in (2, 3):
            kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
            raise ValueError(f"{path} is {kind} GGUF; use a little-endian file of version 2 or 3")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Header(path, data).read()


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._at, self._end, self._items = 8, min(len(data), MAX_HEADER_BYTES), 0

    def read(self) -> Contents:
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
        metadata = {self._string(): self._value() for _ in range(key_count)}
        entries = {self._string(): self._entry() for _ in range(tensor_count)}
        if (len(entries), len(metadata)) != (tensor_count, key_count):
            raise self._damaged("two tensors or keys have the same name")
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment is {alignment!r:.40}")

        size = len(self._data)
        tensors, start, end = {}, self._at + -self._at % alignment, 0
        for name, (offset, code, shape) in sorted(entries.items(), key=lambda entry: entry[1]):
            if offset < end or offset % alignment:
                raise self._damaged(f"tensor {name:.80} is out of place")
            blocks = self._blocks(name, start + offset, code, shape)
            end = offset + math.prod(shape) // blocks.block_size * blocks.block_bytes
            if start + end > size:
                raise self._damaged(
                    f"it has {size:,} bytes, but {name:.80} ends at {start + end:,}"
                )
            dtype = DTYPES.get(blocks.kind, "float32")
            tensors[name] = Stored(blocks, 0, dtype, shape, packed_strides(shape))
        if tensors and size - start not in (end, end + -end % alignment):
            raise self._damaged(f"it has {size:,} bytes, but its tensors end at {start + end:,}")
        return Contents(self._path, metadata, tensors)

    def _blocks(self, name: str, offset: int, code: int, shape: tuple[int, ...]) -> Blocks:
        if code not in GGML_QUANT_SIZES:
            raise ValueError(
                f"Tensor {name:.80} of {self._path} has type {code}, which the gguf library does "
                "not know; upgrade it, or use a file in another quantisation"
            )
        kind = GGMLQuantizationType(code)
        size, nbytes = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % size:
            raise self._damaged(f"{name:.80} cannot be {kind.name} with shape {list(shape)}")
        return Blocks(self._path, offset, kind.name, size, nbytes, shape[-1])

    def _entry(self) -> tuple[int, int, tuple[int, ...]]:
        (axes,) = self._numbers("I")
        if not 1 <= axes <= 4:
            raise self._damaged(f"a tensor has {axes:,} axes")
        shape, (code,), (offset,) = self._numbers("Q", axes), self._numbers("I"), self._numbers("Q")
        return offset, code, shape[::-1]

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"it claims an array of {count:,} items")
        return self._values(kind, count)

    def _values(self, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in SCALARS:
            raise self._damaged(f"a value has type {kind}")
        return list(self._numbers(SCALARS[kind], count))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """One loop that calls no method of ours, since a vocabulary has 300,000 strings or more."""
        data, at, end, length = self._data, self._at, self._end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > end or (at := start + length(data, at)[0]) > end:
                raise self._damaged(f"its header runs past byte {end:,}")
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, count: int) -> bytes:
        start = self._at
        self._at = stop = start + count
        if stop > self._end:
            raise self._damaged(f"its header runs past byte {self._end:,}")
        return self._data[start:stop]

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self._path} is truncated or damaged: {reason}; download it again")
