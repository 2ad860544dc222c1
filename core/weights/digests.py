"""Hashing model files. An mtime is not enough: a write through mmap may leave it unchanged."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

PIECE = 1 << 18
"""Bytes read at once, which stay in the processor's cache until they are hashed."""


def pieces(path: Path, start: int = 0, length: int | None = None) -> Iterator[memoryview]:
    """Part of a file, or all of it. Each piece is valid until the next is asked for."""
    with path.open("rb", buffering=0) as file:
        left = os.fstat(file.fileno()).st_size if length is None else length
        buffer = memoryview(bytearray(min(left, PIECE)))
        file.seek(start)
        while left and (count := file.readinto(buffer[:left])):
            left -= count
            yield buffer[:count]


def digest(path: Path, start: int = 0, length: int | None = None) -> str:
    """A fast hash of a file's bytes. It detects accidents, but is not cryptographic."""
    state = xxhash.xxh3_128()
    for piece in pieces(path, start, length):
        state.update(piece)
    return state.hexdigest()


class Extent(NamedTuple):
    path: Path
    start: int
    length: int


def covering_digests(extents: Iterable[Extent], threads: int) -> dict[Extent, str]:
    """For each extent, the digest of a stretch that covers it and all those that overlap it."""
    stretches: list[Extent] = []
    covered_by: dict[Extent, int] = {}
    for extent in sorted(set(extents)):
        last = stretches[-1] if stretches else None
        if last and last.path == extent.path and extent.start < last.start + last.length:
            length = max(last.length, extent.start + extent.length - last.start)
            stretches[-1] = last._replace(length=length)
        else:
            stretches.append(extent)
        covered_by[extent] = len(stretches) - 1
    with ThreadPoolExecutor(threads) as pool:
        digests = list(pool.map(lambda stretch: digest(*stretch), stretches))
    return {extent: digests[index] for extent, index in covered_by.items()}


def stamp(path: Path) -> tuple[int, int, int]:
    """The file's inode, size and mtime, which change when it is overwritten."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class ModelFiles:
    """The files that a model is made from, each stamped before it is first read."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, int, int]] = {}

    def track(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: stamp(path) for path in paths if path.is_file()} | self._stamps

    def check_unchanged(self) -> None:
        for path, before in self._stamps.items():
            if not path.is_file() or stamp(path) != before:
                raise ValueError(f"{path} changed while the model loaded; start again")

    def digest(self) -> str:
        """A hash of the contents, whatever the paths. Batch results store it: do not change it."""
        with ThreadPoolExecutor(8) as pool:
            digests = sorted(pool.map(digest, self._stamps))
        return xxhash.xxh3_128_hexdigest("".join(digests).encode())
