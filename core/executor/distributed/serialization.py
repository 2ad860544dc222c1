"""Serialising step plans, results and graphs for other processes."""

from __future__ import annotations

import dataclasses
import functools
import io
import operator
import pickle
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from core.plugin import BIAS, DRAW, Batch, Scores, StepPlan, StepResult
from core.weights.digests import digest, stamp

RECORDS = (StepPlan, Batch, StepResult, Scores)
DTYPES = (*map(np.dtype, (np.int32, np.uint32, np.float32)), DRAW, BIAS)

_RECORD_CODES = {
    kind: (code, operator.attrgetter(*(field.name for field in dataclasses.fields(kind))))
    for code, kind in enumerate(RECORDS)
}
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def flatten(record: Any) -> list[Any]:
    """Convert one of `RECORDS` to built-in values, which pickle several times faster."""
    code, fields = _RECORD_CODES[type(record)]
    flat: list[Any] = [code]
    for value in fields(record):
        if type(value) is np.ndarray and (dtype := _DTYPE_CODES.get(value.dtype)) is not None:
            flat.append((value.shape, dtype, bytearray(value.tobytes())))
        else:
            flat.append(flatten(value) if type(value) in _RECORD_CODES else (value,))
    return flat


def restore(flat: list[Any]) -> Any:
    fields = []
    for value in flat[1:]:
        if type(value) is list:
            fields.append(restore(value))
        elif len(value) == 1:
            fields.append(value[0])
        else:
            fields.append(np.ndarray(value[0], DTYPES[value[1]], value[2]))
    return RECORDS[flat[0]](*fields)


def dumps_with_files(messages: list[Any], other_hosts: bool) -> list[bytes]:
    """Pickles that load only where every `Path` in them names the same file as it does here.

    Other hosts compare a digest of the whole file: two fine-tunes may differ in a single tensor.
    """
    identify = digest if other_hosts else stamp
    cached_identity = functools.cache(identify)

    class FilePickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Path):
                return _same_file, (str(value.absolute()), identify, cached_identity(value))
            return NotImplemented

    buffers = [io.BytesIO() for _ in messages]
    for buffer, message in zip(buffers, messages, strict=True):
        FilePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(message)
    return [buffer.getvalue() for buffer in buffers]


def _same_file(name: str, identify: Callable[[Path], object], expected: object) -> Path:
    path = Path(name)
    if not path.is_file() or identify(path) != expected:
        raise ValueError(
            f"The node {socket.gethostname()} has {'a different' if path.is_file() else 'no'} "
            f"{path}; put the model's files at the same path on every node, or on shared storage"
        )
    return path
