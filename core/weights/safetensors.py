"""Reading the header of a safetensors checkpoint.

The safetensors library maps the whole file and does not tell where a tensor lies, which workers
need in order to read it a strip at a time.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from core.utils.json_files import MAX_BYTES, parse_object
from core.utils.validation import FailFastDict, explain
from core.weights.dtypes import ELEMENTS
from core.weights.stored import Stored, packed_strides

DTYPES = {
    "F32": "float32", "BF16": "bfloat16", "F16": "float16", "I8": "int8", "U8": "uint8",
    "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
MAX_AXES = 16
AGAIN = "download it again"

Count = Annotated[int, Field(ge=0, le=(1 << 63) - 1)]


class Entry(BaseModel):
    dtype: str
    shape: Annotated[tuple[Count, ...], Field(max_length=MAX_AXES, fail_fast=True)]
    data_offsets: tuple[Count, Count]


ENTRIES: TypeAdapter[dict[str, Entry]] = TypeAdapter(Annotated[dict[str, Entry], FailFastDict])


def read_contents(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_BYTES):
            raise ValueError(f"{path} is truncated or is not a safetensors file; download it again")
        header = parse_object(file.read(length), f"The header of {path}")
    header.pop("__metadata__", None)
    try:
        entries = ENTRIES.validate_python(header)
    except ValidationError as error:
        raise ValueError(f"{path} is damaged ({explain(error)}); download it again") from None

    tensors = {}
    for name, entry in entries.items():
        begin, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size:
            raise ValueError(
                f"{path} is truncated: it has {size:,} bytes, but {name} ends at {end:,}; {AGAIN}"
            )
        dtype = DTYPES.get(entry.dtype, entry.dtype)
        if dtype in ELEMENTS and end - begin != math.prod(entry.shape) * ELEMENTS[dtype].itemsize:
            raise ValueError(f"{path} is damaged: {name} has the wrong size; download it again")
        tensors[name] = Stored(path, begin, dtype, entry.shape, packed_strides(entry.shape))
    end = 0
    for begin, next_end in sorted(entry.data_offsets for entry in entries.values()):
        if begin != end:
            raise ValueError(f"{path} is damaged: its tensors overlap or leave a gap; {AGAIN}")
        end = next_end
    if (expected := 8 + length + end) != size:  # A badly resumed download repeats some bytes.
        raise ValueError(f"{path} is damaged: it has {size:,} bytes, not {expected:,}; {AGAIN}")
    return tensors
