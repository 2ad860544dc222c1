"""A worker's graphs: which are replayed and which traced, and when they are compiled."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from core.plugin import Batch
from core.reference import Pieces
from core_plugin_neuron import compiler
from core_plugin_neuron.replay import (
    DONATING,
    REPLAYING,
    Forward,
    Replay,
    Values,
    compile_all,
    has_calls,
)
from core_plugin_neuron.runtime import Xla

log = logging.getLogger(__name__)

LAYERS = 4
"""In one graph. The compiler's time grows with them, and the runtime's launches shrink."""


class Graphs:
    """Runs up to `jobs` compilers at once, and calls `meet` before it runs what they made."""

    def __init__(self, xla: Xla, jobs: int, meet: Callable[[], None]) -> None:
        self._xla, self._jobs, self._meet = xla, jobs, meet
        self.replays = has_calls(xla, REPLAYING)
        self._donates = self.replays and has_calls(xla, DONATING)
        self.pieces = Pieces(LAYERS) if self._donates else Pieces(apart=True)
        self._waiting: list[Replay] = []
        self._defers = False
        self._batch: Batch | None = None

    @property
    def description(self) -> str:
        if self._donates:
            return ""
        return f", tracing {'attention at ' if self.replays else ''}every step"

    def warn_of_tracing(self) -> None:
        if not self._donates:
            log.warning(
                "torch-xla %s lacks the calls that replay a graph%s, so every step traces %s "
                "again. That takes the host about %d ms for each layer; torch-xla 2.7 to 2.9 "
                "spare it",
                self._xla.version,
                *((" in place", "attention", 1) if self.replays else ("", "the model", 4)),
            )

    def capture(self, forward: Forward, example: Values, caches: Sequence[Tensor] = ()) -> Forward:
        """`forward` may write to those of its inputs that are in `caches`."""
        writable = set(map(id, caches))
        places = [place for place, x in enumerate(example) if id(x) in writable]
        if places and not self._donates:
            return self._traced(forward, places)
        replay = Replay(self._xla, forward, example, places, self._batch)
        if self._defers:
            self._waiting.append(replay)
        else:
            self._compile([replay])
        return replay

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What is captured inside gives zeros, and is compiled at the end, side by side."""
        self._defers = True
        try:
            yield
        finally:
            self._defers = False
        self._compile(self._waiting)
        self._waiting = []

    @contextlib.contextmanager
    def of(self, batch: Batch) -> Iterator[None]:
        """Blame this bucket for a graph that is captured inside, whenever its compiler fails."""
        self._batch = batch
        try:
            with compiler.explained(batch):
                yield
        finally:
            self._batch = None

    def _compile(self, replays: list[Replay]) -> None:
        if replays:
            compile_all(self._xla, replays, self._jobs)
            self._meet()

    def _traced(self, forward: Forward, caches: list[int]) -> Forward:
        """torch-xla finds the graph by its ops, so the layers still share one compilation."""
        sync = self._xla.module._XLAC._xla_sync_multi

        def traced(*inputs: Tensor) -> Values:
            outputs = forward(*inputs)
            results = [*(inputs[place] for place in caches), *outputs]
            sync(results, devices=[], wait=False, sync_xla_data=True)
            return outputs

        return traced
