"""Gets the bytes that a URL names: from itself, from an allowed folder or from an allowed host."""

from __future__ import annotations

import base64
import contextlib
import os
import stat
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path

from core.config import EngineConfig
from core.loader.images import limits

MAX_PATH = 4096


@contextlib.contextmanager
def numbered(index: int) -> Iterator[None]:
    """Say in any `ValueError` which image of the prompt it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Image {index + 1} cannot be used: {error}") from None


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._hosts = config.allowed_media_domains
        folder = config.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        if self._folder and not self._folder.is_dir():
            raise ValueError(f"allowed_local_media_path={folder!r} is not a folder; check the path")

    def read(
        self, given: Mapping[int, str | os.PathLike[str] | bytes], allowance: limits.Allowance
    ) -> dict[int, bytes]:
        """The files of one prompt, by their images' numbers."""
        files, remote = {}, {}
        for index, source in given.items():
            with numbered(index):
                source = source.strip() if isinstance(source, str) else source
                if isinstance(source, str) and source[:6].lower().startswith(("http:", "https:")):
                    remote[index] = source
                else:
                    files[index] = data = self._local(source)
                    allowance.take(len(data), len(data))
        if remote:
            from core.loader.images.fetching import Fetcher

            for index, result in Fetcher(self._hosts, allowance).fetch(remote).items():
                with numbered(index):
                    if isinstance(result, ValueError):
                        raise result
                    files[index] = result
        return files

    def _local(self, source: str | os.PathLike[str] | bytes) -> bytes:
        if isinstance(source, bytes):
            return source
        if not isinstance(source, str):
            return self._file(os.fspath(source))
        scheme = source[:5].lower()
        if scheme == "data:":
            return _from_data_url(source)
        if scheme == "file:":
            url = urllib.parse.urlsplit(source)
            if url.netloc in ("", "localhost") and url.path.startswith("/"):
                return self._file(urllib.parse.unquote(url.path))
        raise ValueError(
            "its URL must begin with data:image/...;base64, with https://, http:// or file:///"
        )

    def _file(self, name: str) -> bytes:
        if self._folder is None:
            raise ValueError(
                "no local file is read unless allowed_local_media_path "
                "(--allowed-local-media-path) names its folder; or send a data URL"
            )
        if len(name) > MAX_PATH:
            raise ValueError(f"its path is over the limit of {MAX_PATH} characters")
        try:
            path = Path(os.path.realpath(name))
            if not path.is_relative_to(self._folder):
                raise ValueError("its file is not under allowed_local_media_path; move it there")
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError("it is not a regular file")
            with open(path, "rb", opener=_without_following) as file:
                return file.read(limits.MAX_FILE_BYTES + 1) or b""
        except OSError as error:
            raise ValueError(f"its file cannot be read ({error.strerror}); check it") from None


def _without_following(path: str, flags: int) -> int:
    """The file may have become a link or a pipe since it was checked."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _from_data_url(url: str) -> bytes:
    """The bytes say what format they are in, since clients often give the wrong type."""
    head, comma, _ = url[:256].partition(",")
    if not (comma and head.lower().endswith(";base64")):
        raise ValueError("a data URL must begin as data:image/png;base64, does")
    text = url[len(head) + 1 :].encode("ascii", "replace").translate(None, b" \t\r\n")
    for escape in b"%2B", b"%2F", b"%3D", b"%2b", b"%2f", b"%3d":
        text = text.replace(escape, bytes.fromhex(escape[1:].decode()))
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("its data is not valid base64; encode the file's bytes") from None
