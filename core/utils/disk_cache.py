"""A disposable cache on disk. A failed read or write counts as a miss."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from core.utils.json_files import read_limited
from core.version import __version__

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Where disposable files go. A plugin keeps to a subfolder with its device's name."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CORE_CACHE_DIR") or Path(home, "core"))


def _path(kind: str, key: object) -> Path:
    digest = hashlib.sha256(repr((__version__, key)).encode()).hexdigest()
    return cache_folder() / kind / f"{digest[:32]}.entry"


def _checksum(data: bytes) -> bytes:
    """An entry's first line. Without it, a changed digit could pass for a valid entry."""
    return b"%08x" % zlib.crc32(data)


def get(kind: str, key: object) -> dict[str, Any]:
    """The value that this version of core stored under `repr(key)`; empty on a miss."""
    try:
        checksum, _, data = read_limited(_path(kind, key)).partition(b"\n")
        value = json.loads(data) if checksum == _checksum(data) else None
        return value if isinstance(value, dict) else {}
    except (OSError, ValueError):
        return {}


def put(kind: str, key: object, value: dict[str, Any]) -> None:
    path, data = _path(kind, key), json.dumps(value).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "entry").write_bytes(_checksum(data) + b"\n" + data)
            Path(scratch, "entry").replace(path)
    except OSError as error:
        log.info("Could not write the cache %s: %s", path, error)
