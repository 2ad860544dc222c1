"""Fetches images from the hosts that the operator allows, within limits of time and bytes."""

from __future__ import annotations

import asyncio
import re
import time
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from aiohttp.client import URL  # type: ignore[attr-defined]

from core.loader.images import limits
from core.version import __version__

PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(?:[/?#][^\x00-\x1f\x7f\\]*)?", re.IGNORECASE)
"""It has no user or password, and nothing on which parsers of URLs disagree."""
MAX_URL = 16384
REDIRECTS = 301, 302, 303, 307, 308
CONNECTIONS = 8
HEADERS = {"User-Agent": f"core/{__version__}", "Accept": "image/*", "Accept-Encoding": "identity"}


class Fetcher:
    """Serves one prompt. It uses no proxy, no .netrc and no cookies."""

    def __init__(self, hosts: Iterable[str], allowance: limits.Allowance) -> None:
        self._hosts, self._allowance = {host.lower() for host in hosts}, allowance

    def fetch(self, urls: Mapping[int, str]) -> Mapping[int, bytes | ValueError]:
        """All the files, or else at least one error."""
        for index, url in urls.items():
            try:
                self._allowed(url)
            except ValueError as error:
                return {index: error}
        start = time.monotonic()
        with ThreadPoolExecutor(1, "fetch") as thread:  # This thread may have a loop running.
            results = thread.submit(asyncio.run, self._fetch_all(urls)).result()
        self._allowance.seconds -= time.monotonic() - start
        return results

    def _allowed(self, text: str, subject: str = "its URL") -> URL:
        if len(text) > MAX_URL or not PLAIN_URL.fullmatch(text):
            raise ValueError(f"{subject} must be a plain http(s) URL, with no user or password")
        url = URL(text)
        host = url.raw_host or ""
        if self._hosts.isdisjoint((host, url.host, f"{host}:{url.port}")):
            raise ValueError(
                f"{subject} names the host {host!r:.260}, which is not in allowed_media_domains "
                "(--allowed-media-domains); add it there, or send a data URL"
            )
        return url

    async def _fetch_all(self, urls: Mapping[int, str]) -> dict[int, bytes | ValueError]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=HEADERS,
            auto_decompress=False,
        ) as session:
            tasks = {url: asyncio.create_task(self._get(session, url)) for url in {*urls.values()}}
            done, late = await asyncio.wait(
                tasks.values(), timeout=self._allowance.seconds, return_when=asyncio.FIRST_EXCEPTION
            )
            for task in late:
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
        for index, url in urls.items():
            if tasks[url] in done and isinstance(error := tasks[url].exception(), ValueError):
                return {index: error}
        results: dict[int, bytes | ValueError] = {
            index: tasks[url].result() for index, url in urls.items() if tasks[url] in done
        }
        slow = ValueError(f"it did not come within {limits.FETCH_SECONDS} seconds; send a data URL")
        return dict.fromkeys(urls, slow) | results

    async def _get(self, session: aiohttp.ClientSession, text: str) -> bytes:
        """Errors name only the host, since the rest of a URL may be a secret."""
        url = self._allowed(text)
        for _ in range(1 + limits.MAX_REDIRECTS):
            try:
                async with session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await self._body(response)
                    status, target = response.status, response.headers.get("Location")
            except (aiohttp.ClientError, OSError, zlib.error) as error:
                cause = type(error).__name__
                raise ValueError(f"fetching it from {url.host} failed with {cause}") from None
            if not (target and status in REDIRECTS):
                raise ValueError(f"{url.host} answered with the status {status}; check the URL")
            url = self._allowed(str(url.join(URL(target))), "a redirect")
        raise ValueError(f"its URL redirects more than {limits.MAX_REDIRECTS} times")

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        self._allowance.take(0, response.content_length or 0)
        is_packed = response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate")
        unpacker, body = zlib.decompressobj(zlib.MAX_WBITS | 32), bytearray()
        async for piece in response.content.iter_any():
            if is_packed:
                self._allowance.take(len(piece), 0)
                piece = unpacker.decompress(piece, limits.MAX_FILE_BYTES + 1 - len(body))
            body += piece
            self._allowance.take(len(piece), len(body))
        return bytes(body)
