"""A disposable cache of packed weights on disk: a file for each model, format and build.

A lost or damaged file only costs time. `csrc/packed.h` describes the file format.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from core.plugin import Graph, Weight, cache_folder, fingerprints, host_cores, matrix_roles
from core_plugin_cpu import native, options
from core_plugin_cpu.codings import Coding

log = logging.getLogger(__name__)

MIN_PARAMETERS = 1 << 24
"""Models with fewer parameters pack too quickly to be worth caching."""
NOT_SAVED = 0


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


class PackedCache:
    """Restores matrices in creation order. After any miss, `__exit__` rewrites the whole file.

    What is made from a weight in memory stays out of the file. If that is more than a small
    table, the model is being trained, and there is no file at all.
    """

    def __init__(
        self, engine: native.Engine, graph: Graph, codings: Mapping[Weight, Coding], isa: str
    ) -> None:
        self._engine, self._limit = engine, options.cache_bytes()
        self._keys = array.array("Q")
        self._unread: NDArray[np.uint8] | None = None
        """The unread part of the cache file; None after the first miss."""
        self._path: Path | None = None
        self._fingerprints: dict[Weight, str | None] = {}
        if self._limit and sum(weight.size for weight in codings) >= MIN_PARAMETERS:
            self._fingerprints = fingerprints(codings, host_cores())
        in_memory = [weight for weight, key in self._fingerprints.items() if key is None]
        roles = matrix_roles(graph) if in_memory else {}
        if self._fingerprints and all(roles.get(weight, "head") is None for weight in in_memory):
            build = os.stat(native.library()._name)
            matrices = [(self._fingerprints[weight], coding) for weight, coding in codings.items()]
            name = _digest((build.st_size, build.st_mtime_ns, isa, engine.dtype, matrices))
            self._path = cache_folder() / "cpu" / f"{name}.packed"

    def __enter__(self) -> PackedCache:
        if self._path:
            with contextlib.suppress(OSError, ValueError):  # ValueError: the file is empty.
                self._unread = _map(self._path)
                os.utime(self._path)  # Eviction is least recently used first.
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._path and self._unread is None and not error:
            try:
                self._save(self._path)
            except (OSError, ValueError) as failure:
                log.info("Could not write the cache %s: %s", self._path, failure)

    def restore(
        self,
        matrix: int,
        groups: Sequence[Sequence[Weight]],
        coding: Coding,
        gain: Weight | None,
    ) -> bool:
        """`gain` is that of the norm by which the matrix is smoothed, if it is."""
        if not self._path:
            return False
        if (smoothed := gain is None or gain.fingerprint) is None:
            self._path = None
            return False
        sources = [[self._fingerprints[weight] for weight in group] for group in groups]
        if not all(map(all, sources)):
            self._keys.append(NOT_SAVED)
            return False
        self._keys.append(int(_digest((self._path.name, sources, coding, smoothed))[:16], 16))
        if self._unread is None:
            return False
        taken = self._engine.restore(matrix, self._keys[-1], self._unread)
        self._unread = self._unread[taken:] if taken else None
        if not taken:
            log.info("Packing the weights again, since the cache %s is damaged", self._path)
        return taken > 0

    def _save(self, path: Path) -> None:
        size = self._engine.call("cpu_allocated_bytes")  # A little more than the weights.
        if size > self._limit:
            raise OSError("it would be larger than CORE_CPU_CACHE_GIB")
        path.parent.mkdir(parents=True, exist_ok=True)
        _evict(path.parent, self._limit - size)
        if 2 * size > shutil.disk_usage(path.parent).free:
            raise OSError("it would take more than half of the disk's free space")
        file, name = tempfile.mkstemp(".partial", dir=path.parent)
        try:
            self._engine.call("cpu_save", file, self._keys.tobytes(), len(self._keys))
            os.fchmod(file, 0o400)  # A process that has it mapped would see any change.
            os.replace(name, path)
        finally:
            os.close(file)
            Path(name).unlink(missing_ok=True)


def _map(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # Small pages are slower, not wrong.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _evict(folder: Path, room: int) -> None:
    """Evict the oldest files until the rest fit in `room`, abandoned partial files included."""
    files = []
    for path in (*folder.glob("*.packed"), *folder.glob("*.partial")):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            files.append((path.stat(), path))
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
