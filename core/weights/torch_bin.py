"""Reading the index of a `pytorch_model.bin` checkpoint, in its zip form or the older flat one.

`torch.load` would read every tensor at once, and before torch 2.6 its `weights_only` mode can be
made to run code. Here the pickle can reach only the inert stand-ins below, on any torch.
"""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from core.utils import disk_cache
from core.utils.json_files import MAX_BYTES
from core.weights import unpickler
from core.weights.digests import pieces, stamp
from core.weights.dtypes import STORAGE
from core.weights.safetensors import MAX_AXES
from core.weights.stored import Stored

FLAT_MAGIC = 0x1950A86A20F9469CFC6C

STORAGE_TYPES = {
    "FloatStorage": ("float32", 4),
    "BFloat16Storage": ("bfloat16", 2),
    "HalfStorage": ("float16", 2),
    "DoubleStorage": ("float64", 8),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}


class Storage(NamedTuple):
    key: str
    dtype: str
    itemsize: int
    elements: int


class Tensor(NamedTuple):
    storage: Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class ForbiddenGlobal(Exception):
    pass


def _stand_in(module: str, name: str) -> Any:
    match module, name:
        case "collections", "OrderedDict":
            return _ordered_dict
        case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
            return lambda *fields: Tensor(*fields[:4])
        case "torch._utils", "_rebuild_parameter":
            return lambda tensor, *_: tensor
        case "torch", _ if name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
    raise ForbiddenGlobal(f"{module:.80}.{name:.80}")


def _ordered_dict(pairs: Any = ()) -> dict[str, Any]:
    """Python 2 saved the items as a list. It is consumed, so a pickle cannot copy it repeatedly."""
    return unpickler.as_dict(pairs.pop(0) for _ in range(len(pairs)))


def _load(file: IO[bytes]) -> tuple[Any, dict[str, Storage]]:
    """The next pickle, and the storages that it names."""
    storages: dict[str, Storage] = {}

    def storage(fields: Any) -> Storage:
        _, kind, key, _, elements, *view = fields[:6]
        is_sound = isinstance(key, str) and isinstance(elements, int) and not any(view)
        if not is_sound or kind not in STORAGE_TYPES.values():
            raise ValueError("unknown kind of storage")
        return storages.setdefault(key, Storage(key, kind[0], kind[1], elements))

    return unpickler.load(file, _stand_in, storage), storages


Extents = dict[str, tuple[int, int]]
"""Where each storage starts in the file, and its length, in bytes."""


def _read_zip(file: IO[bytes]) -> tuple[Any, Extents]:
    archive = zipfile.ZipFile(file)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if members["data.pkl"].file_size > MAX_BYTES:
        raise ValueError(f"its index is larger than {MAX_BYTES >> 20} MiB")
    if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    with archive.open(members["data.pkl"]) as index:  # Its stated size may be false.
        state, storages = _load(io.BytesIO(index.read(members["data.pkl"].file_size)))
    extents = {}
    for key in storages:
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after torch saved it")
        file.seek(info.header_offset)
        signature, *lengths = struct.unpack("<4s22xHH", file.read(30))  # Name and extra field.
        if signature != b"PK\3\4":
            raise ValueError("a tensor is not where the archive's index says")
        extents[key] = info.header_offset + 30 + sum(lengths), info.file_size
    _check_sums(Path(file.name), {extents[key]: members[f"data/{key}"].CRC for key in storages})
    return state, extents


def _check_sums(path: Path, sums: dict[tuple[int, int], int]) -> None:
    """Verify the CRCs, once per version of a file. A zero means that torch computed no CRC."""
    key = str(path.resolve()), stamp(path), path.stat().st_ctime_ns
    if disk_cache.get("checked", key):
        return
    for extent, expected in sums.items():
        found = 0
        for piece in pieces(path, *extent) if expected else ():
            found = zlib.crc32(piece, found)
        if found != expected:
            raise ValueError("a tensor fails its checksum")
    disk_cache.put("checked", key, {"sound": True})


def _read_flat(file: IO[bytes]) -> tuple[Any, Extents]:
    head = io.BytesIO(file.read(MAX_BYTES // 8))
    if _load(head)[0] != FLAT_MAGIC:
        raise ValueError("it was not written by torch.save")
    for _ in ("protocol version", "system information"):
        _load(head)
    (state, storages), (keys, _) = _load(head), _load(head)
    if not all(isinstance(key, str) for key in keys):
        raise ValueError("a storage has no name")
    position, extents = head.tell(), {}
    for key in keys:  # Each storage follows an 8-byte count of its elements.
        storage = storages[key]
        extents[key] = (position + 8, storage.elements * storage.itemsize)
        file.seek(position)
        if int.from_bytes(file.read(8), "little") != storage.elements:
            raise ValueError("a tensor is not where the index says")
        position = sum(extents[key])
    if position != file.seek(0, io.SEEK_END):
        raise ValueError("it does not end with its last tensor")
    return state, extents


def _locate(tensor: Tensor, extents: Extents, path: Path) -> Stored:
    storage, first, shape, strides = tensor
    if not isinstance(storage, Storage) or not len(shape) == len(strides) <= MAX_AXES:
        raise ValueError("a tensor is malformed")
    if not all(isinstance(n, int) and 0 <= n < 1 << 63 for n in (first, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    start, length = extents[storage.key]
    stored = Stored(path, start, storage.dtype, tuple(shape), tuple(strides))
    size = STORAGE[storage.dtype].itemsize if storage.dtype in STORAGE else 0
    if (first + stored.span) * size > length or not 0 <= start <= path.stat().st_size - length:
        raise ValueError("a tensor lies beyond the end of the data")
    return replace(stored, offset=start + first * size)


def read_contents(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        read = _read_zip if file.read(2) == b"PK" else _read_flat
        file.seek(0)
        try:
            state, extents = read(file)
            return {
                name: _locate(tensor, extents, path)
                for name, tensor in state.items()
                if isinstance(name, str) and isinstance(tensor, Tensor)
            }
        except ForbiddenGlobal as error:
            raise ValueError(
                f"{path} is a pickle that holds more than weights ({error}), and core runs no "
                "code from a checkpoint; save the weights alone, or as safetensors"
            ) from None
        except Exception as error:  # A damaged pickle can fail in any way at all.
            raise ValueError(
                f"{path} is truncated or is not a PyTorch checkpoint "
                f"({type(error).__name__}: {error!s:.200}); download it again"
            ) from error
