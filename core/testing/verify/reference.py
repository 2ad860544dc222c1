"""The reference worker on the host. It runs one op at a time, and so holds one op's weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from core.config import EngineConfig
from core.graph import ops
from core.models.transformers_config import fallback_op
from core.plugin import Capabilities, Graph, Node, Parts, PhiloxGenerator, Rank, Worker
from core.plugin.step import Floats, Ints
from core.testing.verify.pieces import Piece, Replayer, Values
from core.testing.verify.precision import Precision
from core.testing.verify.steps import Steps

Compute = Callable[[Node, Values, Steps], Floats]


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def reference_worker() -> Worker:
    parts = Parts(rank=Rank(), attention=None, generator=PhiloxGenerator(), communicator=None)
    if not has_torch():
        from core.numpy_reference import NumpyWorker

        return NumpyWorker(parts)
    from core.reference import TorchAttention, TorchWorker

    offered = Capabilities(dtypes=("float32", "bfloat16", "float16"), kv_cache_dtypes=("fp8",))
    return TorchWorker(replace(parts, attention=TorchAttention()), offered)


class Reference:
    """Computes a model in float32: exactly, or with the rounding that `precision` allows."""

    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph, self.precision = graph, precision
        nodes = graph.nodes
        last = max((i for i, n in enumerate(nodes) if isinstance(n.op, ops.Linear)), default=0)
        self.trunk = nodes[:last]
        self.head = Piece(nodes[last:])
        """The nodes that are as wide as the vocabulary, and so never run on all rows at once."""

    def exact(self, node: Node, given: Values, steps: Steps) -> Floats:
        return self.values(Piece((node,)), given, steps, None)

    def noisy(self, node: Node, given: Values, steps: Steps) -> Floats:
        return np.concatenate(list(self._rounding(Piece((node,)), given, steps, None)))

    def values(self, piece: Piece, given: Values, steps: Steps, rows: Ints | None) -> Floats:
        return np.concatenate(list(self._run(piece, given, steps, rows)))

    def noisy_values(self, piece: Piece, given: Values, steps: Steps, rows: Ints) -> Floats:
        if piece.end in self.head.nodes:
            return np.concatenate(list(self._rounding(piece, given, steps, rows)))
        values = dict(given)
        for node in piece.nodes:
            values[node] = self.noisy(node, values, steps)
        return values[piece.end][rows]

    def walk(
        self, steps: Steps, compute: Compute, needs: Callable[[Node], Sequence[Node]] | None = None
    ) -> Iterator[tuple[Node, Values]]:
        """Each node in turn, with its value if it is in the trunk, and those of what it `needs`."""
        last_use = {
            source: node
            for node in self.trunk
            for source in (*node.inputs, *(needs(node) if needs else ()))
        }
        kept = set(self.head.sources)
        values: dict[Node, Floats] = {}
        for node in self.trunk:
            is_pick = isinstance(node.op, ops.Pick)
            values[node] = values[node.inputs[0]] if is_pick else compute(node, values, steps)
            if not np.isfinite(values[node]).all():
                names = [weight.name for weight in ops.weights_of(node.op)[:1]]
                raise ValueError(
                    f"Even the reference's {' of '.join([node.op.name, *names])} is not finite in "
                    "float32, so the checkpoint is damaged; download or convert it again"
                )
            yield node, values
            for source in [x for x in values if last_use.get(x) is node and x not in kept]:
                del values[source]
        for node in self.head.nodes:
            yield node, values

    def logits(self, sequences: Sequence[Sequence[int]], noisy: bool = False) -> Iterator[Floats]:
        """The logits after every token of `sequences`, a few rows at a time."""
        steps = Steps.prefilling(sequences)
        *_, (_, given) = self.walk(steps, self.noisy if noisy else self.exact)
        rows = np.arange(steps.starts[-1], dtype=np.int32)
        run = self._rounding if noisy else self._run
        return run(self.head, given, steps, rows)

    def _rounding(
        self, piece: Piece, given: Values, steps: Steps, rows: Ints | None
    ) -> Iterator[Floats]:
        """Rounds what enters the piece, its weights and its result, but nothing in between."""
        precision, options = self.precision, {}
        moved = {source: source for source in piece.sources}
        fed = {source: given[source] for source in moved}
        if fallback_op(self.graph):  # Its ops are out of reach, so it runs in the dtype itself.
            cache = "fp8" if precision.cache in ("fp8", "int8") else "auto"
            options = {"dtype": precision.dtype, "kv_cache_dtype": cache}
        else:
            for node in piece.nodes:
                held = precision.with_weights(node)
                moved[node] = replace(held, inputs=tuple(moved[x] for x in node.inputs))
                if all(source in fed for source in node.inputs):
                    inputs = precision.inputs(node, [fed[source] for source in node.inputs])
                    fed |= zip(node.inputs, inputs, strict=True)
            piece = Piece(tuple(moved[node] for node in piece.nodes))
        for values in self._run(piece, fed, steps, rows, **options):
            yield precision.rounded(values)

    def _run(
        self, piece: Piece, given: Values, steps: Steps, rows: Ints | None, **options: str
    ) -> Iterator[Floats]:
        in_turn = piece.end in self.head.nodes or any(node.op.cache for node in piece.nodes)
        steps = steps.compact if in_turn else steps.merged
        return _replayer(steps, **options).by_step(piece, given, steps, rows)


def _replayer(steps: Steps, **options: Any) -> Replayer:
    config = EngineConfig(
        model="reference",
        device="reference",
        dequantize=True,
        block_size=steps.batches[0].block_size,
        max_model_len=int(steps.positions.max()) + 1,
        max_num_seqs=max(len(batch.cached) for batch in steps.batches),
        max_num_batched_tokens=int(np.diff(steps.starts).max()),
        **{"dtype": "float32", **options},
    )
    return Replayer(reference_worker, config, named_inputs=True)
