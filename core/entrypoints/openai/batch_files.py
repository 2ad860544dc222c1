"""OpenAI's batch files, in JSON Lines: reading the requests, writing and resuming the results."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import to_json

from core.entrypoints.serving.body import MAX_IMAGE_BODY_BYTES

RESULT_START = b'{"id":"batch_req_'
RESULT_ID = re.compile("batch_req_([0-9a-f]{32})")
REMEDY = "name another output file, or remove this one"


def digest_of(*request: Any) -> str:
    """Results store this digest and later releases compare it, so the recipe must never change."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


def check_input(file: io.BufferedReader, path: Path) -> None:
    """Refuse, before the model loads, a file in which every line would fail."""
    start = file.peek().decode("utf-8-sig", "replace").lstrip()
    if "\0" in start[:4]:
        raise ValueError(
            f"{path} is not UTF-8 (it looks like UTF-16); save it as UTF-8, "
            "for example with iconv -f UTF-16 -t UTF-8"
        )
    if start.startswith("["):
        raise ValueError(f"{path} is a JSON array; save it with one request on each line")


def numbered_lines(file: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    """Yield each non-blank line with its number. An overlong line is cut just past the limit."""
    # Bytes that are not UTF-8 pass through, so that they fail only their own line.
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
    number = 0
    while line := text.readline(MAX_IMAGE_BODY_BYTES + 1):
        number += 1
        rest = line
        while len(rest) > MAX_IMAGE_BODY_BYTES and not rest.endswith("\n"):
            rest = text.readline(MAX_IMAGE_BODY_BYTES + 1)
        if line.strip() or len(line) > MAX_IMAGE_BODY_BYTES:
            yield number, line.encode(errors="surrogateescape")
    text.detach()


class Success(NamedTuple):
    request: str
    """The digest of the request that the result answers."""
    fingerprint: str | None
    """Identifies the weights and settings that were used. Release 0.1.0 recorded none."""


class Results:
    """The output file, which is also the only record of what has been done.

    Opening it changes nothing, and raises if any line is not one that core wrote.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: dict[str, Success] = {}
        """The results that succeeded in earlier runs, by `custom_id`."""
        self._kept: list[bool] = []
        self._is_clean = True
        if path.exists() and not path.is_file():  # A pipe or a terminal.
            self._file: BinaryIO = path.open("wb")
            return
        self._file = _locked(path)
        try:
            self._kept = [self._is_success(n, line) for n, line in enumerate(self._lines(), 1)]
        except BaseException:
            self.close()
            raise

    def drop_failures(self) -> None:
        """Remove failed results, and a last line that a crash cut short, so that they are rerun."""
        if all(self._kept) and self._is_clean:
            return
        path = self.path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        os.close(descriptor)
        with contextlib.ExitStack() as undo:
            undo.callback(os.unlink, name)
            fresh = undo.enter_context(_locked(Path(name)))
            kept = (line for line, keep in zip(self._lines(), self._kept, strict=True) if keep)
            fresh.writelines(line.removesuffix(b"\n") + b"\n" for line in kept)
            fresh.flush()
            os.fsync(fresh.fileno())
            shutil.copymode(path, name)
            os.replace(name, path)
            undo.pop_all()
        self._file.close()
        self._file = fresh

    def write(self, custom_id: str | None, id: str, status: int, body: dict[str, Any]) -> None:
        error = body.get("error")
        result = {
            "id": f"batch_req_{id}",
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": body.get("id", id), "body": body},
            "error": error and {"code": error["type"], "message": error["message"]},
        }
        self._file.write(to_json(result) + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _lines(self) -> Iterator[bytes]:
        """Only a result is read past the limit: the file may be anything, named by mistake."""
        self._file.seek(0)
        while line := self._file.readline(MAX_IMAGE_BODY_BYTES):
            is_cut = not line.endswith(b"\n") and line.startswith(RESULT_START)
            yield line + self._file.readline() if is_cut else line

    def _is_success(self, number: int, line: bytes) -> bool:
        try:
            result = json.loads(line)
        except (ValueError, RecursionError):
            # A power cut can leave zeros after earlier results.
            if _is_blank_or_cut(line.rstrip(b"\0") if self.earlier else line):
                return False
            result = None
        match result:
            case {
                "id": str(id),
                "custom_id": str() | None as custom_id,
                "response": {"status_code": status, "request_id": request_id, "body": dict(body)},
                "error": _,
                **others,
            } if (own := RESULT_ID.fullmatch(id)) and request_id == body.get("id", own[1]):
                if status == 200 and custom_id is not None:
                    self.earlier[custom_id] = Success(own[1], body.get("system_fingerprint"))
                    self._is_clean &= line.endswith(b"\n")
                    return True
                if not others:  # Anything more is someone's note, which would be lost.
                    return False
        raise ValueError(f"Line {number} of {self.path} is not a batch result of core's; {REMEDY}")


def _is_blank_or_cut(line: bytes) -> bool:
    """Whether a line is blank, or a result that a crash cut short, which can only be the last."""
    if not line.strip():
        return True
    if line.endswith(b"\n") or not RESULT_START.startswith(line[: len(RESULT_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False  # A whole result, with someone's text after it.


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"Another run is writing {path}; wait for it, or name another") from None
    return file
