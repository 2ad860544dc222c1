"""Running a compiled graph again without tracing it again.

In its lazy mode torch-xla records every op of every step, only to find that it has compiled them
before. Its `torch.compile` backend avoids that, but copies the KV cache at each step. `Replay`
makes that backend's calls, and also donates the cache's memory to the graph's outputs.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from core.plugin import Batch
from core_plugin_neuron import compiler
from core_plugin_neuron.runtime import Xla

Values = tuple[Tensor, ...]
Forward = Callable[..., Values]

REPLAYING = (
    *("_check_tensor_need_materialization", "_get_graph_hash", "_replace_xla_tensor"),
    *("_get_tensors_xla_device_data_node", "_run_cached_graph", "_set_all_reduce_token"),
    *("_xla_sync_multi", "_xla_wait_device_ops", "_xla_warm_up_cache"),
)
"""The private calls that replay a graph, which torch-xla 2.1 already has."""
DONATING = (
    "_set_buffer_donation",
    "_xla_get_enable_alias_with_buffer_donor_config",
    "_xla_set_enable_alias_with_buffer_donor_config",
)
"""Those by which a replay writes in place, from 2.7. Before, only a traced graph can."""

_compiled: set[bytes] = set()
"""The graphs of this process, by hash."""


def has_calls(xla: Xla, names: Sequence[str]) -> bool:
    return all(hasattr(xla.module._XLAC, name) for name in names)


def stand_in(form: Tensor) -> Tensor:
    """Zeros in a buffer of their own, made without a graph."""
    return torch.zeros(form.shape, dtype=form.dtype).to(form.device)


class Replay:
    """Like `forward`, for inputs of the shapes of `example`, once `compile_all` has had it.

    It may write to the inputs at the places `caches`. `batch` is named if the compiler fails.
    """

    def __init__(
        self, xla: Xla, forward: Forward, example: Values, caches: list[int], batch: Batch | None
    ) -> None:
        self._native: Any = xla.module._XLAC
        native = self._native
        self._materialise(example)
        native._xla_wait_device_ops([])  # Buffers are told apart only once they are filled.
        self.batch, given = batch, set(map(id, example))
        before = {place: example[place].clone() for place in caches}
        inputs = [before.get(place, x) for place, x in enumerate(example)]  # Clones copy no data.
        try:
            outputs = forward(*example)
            written = native._check_tensor_need_materialization([example[at] for at in before])
            self._written = list(itertools.compress(before, written))
            # A graph gives each value once, and none that it was given, but named outputs may.
            computed = {id(x): x for x in outputs if id(x) not in given}
            known = [*computed, *map(id, example)]
            self._outputs = [known.index(id(x)) for x in outputs]
            self.results = [*(example[at].clone() for at in self._written), *computed.values()]
            """What the graph computes, as lazy tensors. Empty once it is compiled."""
        finally:
            for place, old in before.items():  # Tracing must change no cache.
                native._replace_xla_tensor(example[place], old)
            # The last collective's token would make this graph a part of the next.
            native._set_all_reduce_token(str(example[0].device), None)

        buffers = native._get_tensors_xla_device_data_node  # Their ids, and their tensors.
        places = {buffers([x])[0][0]: place for place, x in enumerate(inputs)}
        self._arguments: list[int | Tensor] = [
            places.get(key, constant) for key, constant in zip(*buffers(self.results), strict=True)
        ]
        """For each buffer that the graph reads: its place among the inputs, or a constant."""
        self.donors = [before[place] for place in self._written]
        self.reads_only = len(self._written) < len(before)
        """Whether it has a cache that it does not write."""
        self.hash = b""

    def __call__(self, *inputs: Tensor) -> Values:
        """Until it is compiled, this gives zeros, with which the next graph can be traced."""
        if self.results:
            results: Iterator[Tensor] = map(stand_in, self.results[len(self._written) :])
        else:
            results = self._run(inputs)
        known = [*results, *inputs]
        return tuple(known[place] for place in self._outputs)

    def _run(self, inputs: Values) -> Iterator[Tensor]:
        if not self.hash:  # It computes nothing.
            return iter(())
        self._materialise(inputs)
        native, caches = self._native, [inputs[place] for place in self._written]
        arguments = [inputs[each] if isinstance(each, int) else each for each in self._arguments]
        # Running destroys the old caches. So the run and the storing of the new caches are one call
        # into C, which Ctrl-C cannot interrupt.
        runs = map(native._run_cached_graph, [self.hash], [arguments])
        results = itertools.chain.from_iterable(runs)
        list(map(native._replace_xla_tensor, caches, results))
        return results

    def _materialise(self, inputs: Values) -> None:
        """What a collective on the host gave may still await a cast or a slice."""
        if any(self._native._check_tensor_need_materialization(inputs)):
            self._native._xla_sync_multi(inputs, devices=[], wait=True, sync_xla_data=True)


def compile_all(xla: Xla, replays: Sequence[Replay], jobs: int) -> None:
    """Compile up to `jobs` graphs at a time. torch-xla holds no lock while it compiles."""
    native, waiting = xla.module._XLAC, [replay for replay in replays if replay.results]

    def compile_one(replay: Replay) -> None:
        with compiler.explained(replay.batch):
            native._xla_warm_up_cache(replay.results, [])

    # Donation is a mark on the buffer, so one graph's would give away what another only reads.
    together = [replay for replay in waiting if not replay.reads_only]
    for group in together, *([replay] for replay in waiting if replay.reads_only):
        with _donating(native, [cache for replay in group for cache in replay.donors]):
            graphs: dict[bytes, Replay] = {}
            for replay in group:
                replay.hash = native._get_graph_hash(replay.results)
                graphs.setdefault(replay.hash, replay)
            # Old versions run a graph that they already have, so all ranks must keep one order.
            for key in [key for key in graphs if key in _compiled]:
                compile_one(graphs.pop(key))
            with ThreadPoolExecutor(jobs) as pool:  # A failure cancels those that have not begun.
                list(pool.map(compile_one, graphs.values()))
        _compiled.update(graphs)
        for replay in group:
            replay.results, replay.donors = [], []


@contextlib.contextmanager
def _donating(native: Any, caches: list[Tensor]) -> Iterator[None]:
    if not caches:
        yield
        return
    before = native._xla_get_enable_alias_with_buffer_donor_config()
    try:
        native._xla_set_enable_alias_with_buffer_donor_config(True)
        for cache in caches:
            native._set_buffer_donation(cache, True)
        yield
    finally:
        for cache in caches:
            native._set_buffer_donation(cache, False)
        native._xla_set_enable_alias_with_buffer_donor_config(before)
