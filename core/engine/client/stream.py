"""Passes outputs from the threads that receive them to the coroutine that reads them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from core.outputs import RequestOutput

UNREAD = 1 << 15
UNREAD_PER_CHOICE = 256
"""A stream's requests are paused above `UNREAD` unread entries, plus this many per choice."""
OUTPUT_COST = 4
"""The memory that a `RequestOutput` itself takes, in entries."""


class Stream:
    """The outputs of some requests. A slow reader never blocks the sender.

    Args:
        emptied: Called when a reader that had fallen behind has caught up.
    """

    def __init__(self, requests: int, choices: int, emptied: Callable[[Stream], None]) -> None:
        self._limit, self._emptied = UNREAD + UNREAD_PER_CHOICE * choices, emptied
        self._added = self._read = 0
        """Counts of entries. Each has one writer, so they need no lock."""
        self.paused = False
        self.loop = asyncio.get_running_loop()
        self.pending: deque[RequestOutput | Exception] = deque()
        self._unfinished = requests
        self._arrived = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._added - self._read > self._limit

    def add(self, output: RequestOutput | Exception) -> None:
        """Queue an output. The caller must then call `wake`."""
        if isinstance(output, RequestOutput):
            self._added += OUTPUT_COST + entries(output)
        self.pending.append(output)

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> list[RequestOutput]:
        """All the outputs that have arrived since the last call."""
        if not self._unfinished:
            raise StopAsyncIteration
        while not self.pending:
            self._arrived.clear()
            if self.paused:
                self._emptied(self)
            await self._arrived.wait()
        if isinstance(self.pending[0], Exception):
            raise self.pending[0]
        outputs = []
        while self.pending and isinstance(output := self.pending[0], RequestOutput):
            outputs.append(output)
            self._unfinished -= output.finished
            self._read += OUTPUT_COST + entries(output)
            self.pending.popleft()
        return outputs


def entries(output: RequestOutput) -> int:
    """Count an output's tokens and logprobs, each of which takes about 130 bytes."""
    return sum([len(o.token_ids) + sum(map(len, o.logprobs or ())) for o in output.outputs])


def wake(streams: Iterable[Stream]) -> None:
    """Wake the streams' readers from any thread, with one call into each event loop."""
    events = defaultdict(list)
    for stream in streams:
        events[stream.loop].append(stream._arrived)
    for loop, own in events.items():
        with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody is waiting.
            loop.call_soon_threadsafe(_set_all, own)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


def join(whole: RequestOutput | None, piece: RequestOutput) -> RequestOutput:
    """Append a delta output to the accumulated one, in place. Returns the accumulated output."""
    if whole is None:
        return piece
    whole.finished, whole.metrics = piece.finished, piece.metrics
    whole.prompt_logprobs = whole.prompt_logprobs or piece.prompt_logprobs
    earlier = {output.index: output for output in whole.outputs}
    for new in piece.outputs:
        if (old := earlier.get(new.index)) is None:
            whole.outputs.append(new)
            continue
        old.text += new.text
        old.token_ids += new.token_ids
        if old.logprobs is not None:
            old.logprobs += new.logprobs or []
        old.cumulative_logprob = new.cumulative_logprob
        old.finish_reason, old.stop_reason = new.finish_reason, new.stop_reason
    if len(whole.outputs) > len(earlier):
        whole.outputs.sort(key=lambda output: output.index)
    return whole


def snapshot(whole: RequestOutput) -> RequestOutput:
    """Copy an accumulated output, so that a later `join` does not change the copy."""
    outputs = [
        replace(each, token_ids=each.token_ids[:], logprobs=each.logprobs and each.logprobs[:])
        for each in whole.outputs
    ]
    return replace(whole, outputs=outputs)
