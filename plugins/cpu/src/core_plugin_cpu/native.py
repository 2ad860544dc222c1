"""The native library, through ctypes, which releases the GIL for each call. Mirrors `api.h`."""

from __future__ import annotations

import ctypes
import enum
import functools
import importlib.metadata
import struct
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from numpy.typing import NDArray

from core.plugin import Rank

ABI_VERSION = 10
LIBRARY_NAME = "libcore_cpu.so"
NONE = -1
BROKEN_LINK = -2
PANEL = 16
"""Rows of activations are padded to a multiple of this."""
STRIP = 64
"""Outputs are packed in strips of this many, and a view of a buffer starts at a multiple of it."""

FORMATS = {"float32": 0, "bfloat16": 1, "float16": 2}


class Collective(enum.IntEnum):
    ALL_REDUCE = 0
    ALL_GATHER = enum.auto()
    SEND = enum.auto()
    RECEIVE = enum.auto()


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Coding(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "bits group stretch split rotated bounding minimums factored shared"),
        *_fields(c_int32, "zeros row_scales fp8 paired scale_format index_bits"),
        ("levels", ctypes.c_int8 * 16),
    )


class AdaptedLayer(ctypes.Structure):
    _fields_ = tuple(_fields(c_int32, "outputs rank"))


class CacheGroup(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "blocks table"), ("block_bytes", c_int64))


class Peer(ctypes.Structure):
    _fields_ = (("mailbox", c_void_p), ("lifeline", c_int32))


Remote = ctypes.CFUNCTYPE(c_bool, c_int32, POINTER(c_float), POINTER(c_float), c_int32, c_int32)

PLAN_ARRAYS, RESULT_ARRAYS = 14, 7
SIZES = struct.Struct(f"{PLAN_ARRAYS + RESULT_ARRAYS}q")

SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "error": (c_char_p, []),
    "instruction_sets": (c_char_p, []),
    "declarations": (c_char_p, []),
    "create": (c_void_p, [c_char_p, c_int32, c_int32, c_int32, c_int32, c_int32]),
    "destroy": (None, [c_void_p]),
    "operand_format": (c_int32, [c_void_p]),
    "prefers_pairs": (c_int32, [c_void_p]),
    "allocated_bytes": (c_int64, [c_void_p]),
    "buffer": (c_int32, [c_void_p, c_int32, c_int32, c_int32, c_int32]),
    "vector": (c_int32, [c_void_p, c_char_p, c_int32]),
    "matrix": (c_int32, [c_void_p, c_int32, c_int32, POINTER(Coding)]),
    "adapters": (c_int32, [c_void_p, c_int32, c_int32, c_int32, POINTER(AdaptedLayer), c_int32]),
    "fill_vector": (c_int32, [c_void_p, c_int32, c_char_p, c_int32]),
    "fill_adapter": (c_int32, [c_void_p, c_int32, c_int32, c_int32, c_int32, c_void_p, c_int64]),
    "pack": (c_int32, [c_void_p, c_int32, c_int32, c_void_p, c_int64, c_int32]),
    "save": (c_int32, [c_void_p, c_int32, c_char_p, c_int32]),
    "restore": (c_int64, [c_void_p, c_int32, c_uint64, c_void_p, c_int64]),
    "emit": (c_int32, [c_void_p, c_int32, c_char_p, c_int64]),
    "start": (c_int32, [c_void_p, POINTER(CacheGroup), c_int32, c_int32]),
    "step": (c_int32, [c_void_p, c_char_p, c_char_p, c_void_p]),
    "profile": (c_int64, [c_void_p, c_void_p, c_int32]),
    "mailbox_bytes": (c_int64, []),
    "connect": (c_void_p, [POINTER(Peer), c_int32, c_int32, c_int32, c_int32, Remote]),
    "disconnect": (None, [c_void_p]),
    "join": (c_int32, [c_void_p, c_void_p]),
    "exchange": (c_int32, [c_void_p, c_int32, c_int32, c_void_p, c_int32, c_void_p, c_int32]),
}


def open_library(path: str) -> ctypes.CDLL:
    remedy = "Build it by installing the plugin: pip install ./plugins/cpu"
    try:
        loaded = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"The native library does not load ({error}). {remedy}") from error
    if loaded.cpu_abi_version() != ABI_VERSION:
        raise ImportError(f"{path} was built from another version of the plugin. {remedy}")
    for name, (result, arguments) in SIGNATURES.items():
        function = getattr(loaded, f"cpu_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    # Where it was installed, not beside this file, which may be a source folder with no library.
    installed = importlib.metadata.distribution("core-plugin-cpu")
    return open_library(str(installed.locate_file(f"core_plugin_cpu/{LIBRARY_NAME}")))


def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, best first."""
    return str(library().cpu_instruction_sets().decode()).split()


class _Handle:
    """Owns a native object, and frees it when garbage collected."""

    def __init__(self, create: str, destroy: str, *arguments: Any) -> None:
        self._library = library()
        self._causes: list[BaseException] = []
        """Exceptions from callbacks, kept to be re-raised once the native call returns."""
        self._handle = getattr(self._library, create)(*arguments)
        if not self._handle:
            raise self._error()
        free = weakref.finalize(self, getattr(self._library, destroy), self._handle)
        free.atexit = False  # A daemon thread may be in a step.

    def call(self, name: str, *arguments: Any) -> int:
        result: int = getattr(self._library, name)(self._handle, *arguments)
        if result == BROKEN_LINK:
            cause = self._causes.pop() if self._causes else None
            reason = self._library.cpu_error().decode() + (f": {cause}" if cause else "")
            raise ConnectionError(f"This rank cannot go on, since {reason}") from cause
        if result < 0:
            raise self._error()
        return result

    def _error(self) -> ValueError:
        return ValueError(f"The CPU plugin refuses this: {self._library.cpu_error().decode()}")


class Links(_Handle):
    """A rank's connections to the others. Keeps `memory`, which owns the mailboxes, alive."""

    def __init__(
        self,
        peers: ctypes.Array[Peer],
        rank: Rank,
        spins: bool,
        remote: Callable[..., None] | None,
        memory: object,
    ) -> None:
        causes: list[BaseException] = []

        def guarded(*arguments: Any) -> bool:
            try:
                assert remote is not None, "Every rank is on this host"
                remote(*arguments)
            except BaseException as error:  # ctypes would print it and carry on.
                causes.append(error)
            return not causes

        self._memory, self._remote = memory, Remote(guarded)
        place = rank.size, rank.index, rank.stages
        super().__init__("cpu_connect", "cpu_disconnect", peers, *place, spins, self._remote)
        self._causes = causes


class Engine(_Handle):
    """A native program, with its caches and thread pool."""

    def __init__(
        self, isa: str, dtype: str, cache_dtype: str, threads: int, max_tokens: int, block_size: int
    ) -> None:
        tokens = min(max_tokens, 2**31 - 1)  # ctypes would wrap round rather than refuse.
        self.dtype = dtype
        arguments = isa.encode(), FORMATS[dtype], FORMATS[cache_dtype], threads, tokens, block_size
        super().__init__("cpu_create", "cpu_destroy", *arguments)

    def restore(self, matrix: int, key: int, data: NDArray[Any]) -> int:
        """Use the start of `data` as the matrix, without copying. Returns the bytes used."""
        self._restored = data
        return self.call("cpu_restore", matrix, key, data.ctypes.data, data.nbytes)

    def join(self, links: Links) -> None:
        self._links, self._causes = links, links._causes
        self.call("cpu_join", links._handle)
