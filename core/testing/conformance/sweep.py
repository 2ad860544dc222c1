"""Runs many of the catalogue's graphs for the price of one, and finds the one that is wrong."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from core.graph import functions as f
from core.graph.rewrites import with_weights
from core.plugin import DType, Graph, Node, TooLittleMemory, Weight
from core.testing.conformance import maths
from core.testing.conformance.bench import Bench
from core.testing.conformance.catalogue import Catalogue, Sizes
from core.testing.conformance.check import Failure
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.maths import Array
from core.testing.conformance.sequence import BenchSeq


@dataclass(frozen=True)
class Sweep:
    """The graphs `names` at `sizes`, and the steps to run them through."""

    about: str
    names: Sequence[str]
    sizes: Sizes
    steps: Callable[[SweepBench], None]
    suspect: str
    """What is likely wrong with an op that fails here, though it passes at small sizes."""
    options: dict[str, Any] = field(default_factory=dict)
    """For `Bench`."""
    tolerance: float = 0
    """If it is more than the dtype's."""
    twins: bool = False
    """Whether each graph comes with its twin."""
    store: Callable[[Weight], Weight] | None = None
    """Gives each weight another form."""


class SweepBench(Bench):
    """The sum of some of a sweep's graphs. Its sequences get their named inputs by token id."""

    def __init__(self, device: Device, dtype: DType, sweep: Sweep, names: Sequence[str]) -> None:
        graphs, self._named, expected = _build(sweep.sizes, tuple(sweep.names), sweep.twins)
        self._expected = expected.setdefault((*names, sweep.store), {})
        output = functools.reduce(operator.add, [x for name in names for x in graphs[name]])
        if sweep.store:
            output = with_weights(Graph.ending_at(output), sweep.store).output
        about = f"{' + '.join(_title(name, graphs[name][0]) for name in names)}, {sweep.about},"
        options: dict[str, Any] = {"context": sweep.sizes.context, "sequences": 2, "room": 2}
        try:
            super().__init__(device, output, about, dtype, **options | sweep.options)
        except Failure as failure:
            if isinstance(failure.__cause__, TooLittleMemory):
                raise Skip(f"the device is too small: {failure.__cause__}") from None
            raise
        self.sizes, self.suspect, self.mixes = sweep.sizes, sweep.suspect, device.mixes_batches
        self.tolerance, self._alone = max(self.tolerance, sweep.tolerance), len(names) == 1

    def sequence(self, length: int, prefix: Iterable[int] = (), **named: Array) -> BenchSeq:
        length = min(length, self.settings.max_model_len)
        return self.at(np.arange(length), self.allocate(length), prefix)

    def at(self, positions: Array, blocks: list[int], prefix: Iterable[int] = ()) -> BenchSeq:
        """A sequence that has tokens only at these positions."""
        drawn = self._rng.integers(self.sizes.vocabulary, size=len(positions)).tolist()
        tokens = [*prefix, *drawn][: len(positions)]
        used = self.graph.inputs.keys() & self._named.keys()
        named = {label: self._named[label][tokens] for label in used}
        if (key := (*tokens, *positions.tolist())) not in self._expected:
            self._expected[key] = maths.evaluate(self.graph, tokens, named, positions)
        return BenchSeq(tokens, blocks, self._expected[key], positions, named)

    def explain(self, sequence: BenchSeq, rows: Array, actual: Array) -> str | None:
        """The search for a mistake takes time, which is better spent on one graph alone."""
        return super().explain(sequence, rows, actual) if self._alone else self.suspect


class _Built(NamedTuple):
    graphs: dict[str, list[Node]]
    named: dict[str, Array]
    expected: dict[Hashable, dict[Hashable, Array]]
    """By sum of graphs, and then by sequence."""


@functools.lru_cache(maxsize=1)  # The next check is the same in another dtype.
def _build(sizes: Sizes, names: tuple[str, ...], twins: bool) -> _Built:
    catalogues = [Catalogue(sizes, twin) for twin in (False, True)[: 1 + twins]]
    graphs = {name: [f.pick(each.graph(name)) for each in catalogues] for name in names}
    named = {label: rows for each in catalogues for label, rows in each.named.items()}
    return _Built(graphs, named, {})


def _title(name: str, picked: Node) -> str:
    op = (picked.inputs[0] if picked.op.name == "pick" else picked).op.name
    return name if op == name or name == "route" else f"{op} ({name.replace('_', ' ')})"


def run_sweep(device: Device, dtype: DType, sweep: Sweep) -> None:
    """Check the sum of the graphs that the device can run. If it is wrong, check each alone."""

    def check(names: Sequence[str]) -> None:
        with SweepBench(device, dtype, sweep, names) as bench:
            sweep.steps(bench)

    device.require_dtype(dtype)
    sizes = replace(sweep.sizes, head_size=device.head_size(sweep.sizes.head_size))
    sweep = replace(sweep, sizes=sizes)
    graphs = _build(sizes, tuple(sweep.names), sweep.twins).graphs
    names = [name for name in sweep.names if device.runs(graphs[name][0])]
    if sweep.options.get("batch_invariant"):  # An op that runs by its reference promises no bits.
        names = [name for name in names if device.has_kernels(graphs[name][0])]
    try:
        check(names or sweep.names)  # With none to run, this skips, and says which ops are lacking.
    except Failure:
        for name in names if len(names) > 1 else ():
            check([name])
        raise
