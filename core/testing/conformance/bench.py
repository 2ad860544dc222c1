"""The test bench: runs a graph on a worker, and checks every output against float64 maths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from core.plugin import DType, Graph, Node, Rope, StepPlan, StepResult, Worker
from core.testing.conformance import maths
from core.testing.conformance.check import Failure, as_failure, expect
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.graphs import POISON, TOKENS
from core.testing.conformance.maths import Array
from core.testing.conformance.mistakes import diagnose
from core.testing.conformance.proxy import SHORT_CONTEXT, WorkerProxy
from core.testing.conformance.sequence import BenchSeq
from core.testing.conformance.steps import split
from core.testing.harness import Chunk, Harness


class Bench(Harness):
    """A `Harness` that checks each step. Its limits are small, as each bucket costs a compile.

    `about` names the case in failures, and `room` is how many whole contexts the KV cache holds,
    unless its `blocks` are given. Without `all_shapes`, a worker with static shapes is given only a
    few of its buckets. Without `draws`, it is told that steps run only for their logits.
    """

    suspect: str | None = None
    """The likely cause of a wrong value that no known mistake reproduces."""

    def __init__(
        self,
        device: Device,
        output: Node,
        about: str,
        dtype: DType | None = None,
        *,
        context: int = 128,
        sequences: int = 8,
        tokens: int = 64,
        room: int = 8,
        blocks: int | None = None,
        block_size: int | None = None,
        all_shapes: bool = False,
        draws: bool = False,
        **options: Any,
    ) -> None:
        dtype = dtype or device.dtype
        self.graph, self.about = Graph.ending_at(output), f"{about} in {dtype}"
        device.require_dtype(dtype)
        device.require_ops(self.graph)
        windows = options.get("windows", ())
        if (self.graph.state_bytes or windows) and not device.has_groups:
            # A wrapper passes on the capabilities of its TorchWorker, which grow with core.
            expect(
                not self.graph.state_bytes or device.capabilities.runs_references,
                "A recurrent op is declared, but the worker has no size_groups to make its slots",
            )
            raise Skip("the worker has no size_groups")
        size = block_size or device.capabilities.default_block_size
        limits = device.limits(context, sequences, tokens)
        context = limits.pop("max_model_len")
        options |= {"device": device.name, "dtype": dtype, "block_size": size, **limits}
        options["logits_only"] = not draws
        blocks = blocks or room * -(-context // size)
        self.worker, self._mixed = device.worker(), device.mixes_batches
        limited = (context, limits["max_num_seqs"], limits["max_num_batched_tokens"])
        proxy = WorkerProxy(self.worker, windows, None if all_shapes else limited)
        with as_failure(f"Loading {self.about}, which the capabilities allow,"):
            device.make_room(self.worker)
            super().__init__(cast(Worker, proxy), output, context=context, blocks=blocks, **options)
        self.tolerance = maths.TOLERANCES[dtype]
        self._rng = np.random.default_rng(0)
        self.free: list[int] = (1 + self._rng.permutation(blocks)).tolist()

    def sequence(self, length: int, prefix: Iterable[int] = (), **named: Array) -> BenchSeq:
        """A sequence of random tokens in free blocks, truncated to the context length."""
        length = min(length, self.settings.max_model_len)
        tokens = [*prefix, *self._rng.integers(TOKENS, size=length).tolist()][:length]
        named = {label: values[:length] for label, values in named.items()}
        expected = maths.evaluate(self.graph, tokens, named)
        return BenchSeq(tokens, self.allocate(length), expected, np.arange(length), named)

    def allocate(self, tokens: int) -> list[int]:
        return [self.free.pop(0) for _ in range(0, tokens, self.settings.block_size)]

    def release(self, *sequences: BenchSeq) -> None:
        """Free the sequences' blocks, so that they are the next to be allocated."""
        self.free[:0] = [block for sequence in sequences for block in sequence.blocks]

    def fill(self, blocks: list[int], token: int = POISON) -> None:
        """Write the keys and values of one token to every slot of `blocks`."""
        size = self.settings.block_size
        context = min(self.settings.max_model_len, max(SHORT_CONTEXT, size))
        together = max(context // size, 1)
        tables = [blocks[i : i + together] for i in range(0, len(blocks), together)]
        chunks = [Chunk([token] * min(len(table) * size, context), table) for table in tables]
        for step in self.steps(chunks):
            self.run(self.plan(list(step.values()), rows=[0]))

    def run(self, plan: StepPlan) -> StepResult:
        with as_failure(f"A step of {self.about}"):
            return super().run(plan)

    def advance(self, counts: Mapping[BenchSeq, int]) -> dict[BenchSeq, Array]:
        """Run and check up to `counts` more tokens of each sequence, in the fewest steps."""
        sequences = [sequence for sequence, count in counts.items() if count and sequence.left]
        outputs: dict[BenchSeq, list[Array]] = {sequence: [] for sequence in sequences}
        for step in self.steps([sequence.chunk(counts[sequence]) for sequence in sequences]):
            work = {sequences[index]: len(chunk.tokens) for index, chunk in step.items()}
            for sequence, values in self.step(work).items():
                outputs[sequence].append(values)
        return {sequence: np.concatenate(parts) for sequence, parts in outputs.items()}

    def finish(self, *sequences: BenchSeq, decoded: int = 2) -> None:
        """Prefill all but the last `decoded` tokens of each, and then decode those."""
        self.advance({sequence: max(sequence.left - decoded, 0) for sequence in sequences})
        for _ in range(decoded):
            self.advance(dict.fromkeys(sequences, 1))

    def steps(self, chunks: list[Chunk]) -> Iterable[dict[int, Chunk]]:
        return split(chunks, self.settings, self._mixed)

    def step(
        self, counts: Mapping[BenchSeq, int], rows: Iterable[int] | None = None
    ) -> dict[BenchSeq, Array]:
        """Run exactly one step, and check its `rows`, by default all."""
        chunks = [sequence.chunk(count) for sequence, count in counts.items()]
        plan = self.plan(chunks, None if rows is None else list(rows))
        wanted, starts = plan.rows.copy(), plan.batch.starts.copy()
        logits = self._logits(replace(plan, inputs=self._inputs(counts)))
        outputs = {}
        for (sequence, count), start in zip(counts.items(), starts, strict=False):
            own = (start <= wanted) & (wanted < start + count)
            outputs[sequence] = logits[own]
            if own.any():
                self._compare(sequence, wanted[own] - start + sequence.cached, logits[own], chunks)
            sequence.cached += count
            if sequence.slots:
                sequence.slots = sequence.slots[1], sequence.slots[0]
        return outputs

    def explain(self, sequence: BenchSeq, rows: Array, actual: Array) -> str | None:
        allowed = float(self._allowed(sequence, rows).max())
        return diagnose(self.graph, sequence, rows, actual, allowed, self.suspect)

    def _allowed(self, sequence: BenchSeq, rows: Array) -> Array:
        """The last bit of a rope's angle is the worker's choice, and it grows with the position."""
        ropes = [node.op for node in self.graph.nodes if isinstance(node.op, Rope)]
        fastest = max((max(op.frequencies) for op in ropes), default=0)
        allowed: Array = self.tolerance + sequence.positions[rows] * fastest * maths.ANGLE_ERROR
        return allowed

    def _inputs(self, counts: Mapping[BenchSeq, int]) -> dict[str, Array] | None:
        """A step in which no sequence has named inputs gets none."""
        if not any(sequence.named for sequence in counts):
            return None
        return {
            label: np.concatenate([each.input(label, n, width) for each, n in counts.items()])
            for label, width in self.graph.inputs.items()
        }

    def _logits(self, plan: StepPlan) -> Array:
        shape = (len(plan.rows), self.graph.output.width)
        logits = self.run(replace(plan, return_logits=bool(shape[0]))).logits
        if not shape[0]:
            return np.zeros(shape, np.float32)
        if logits is None:
            raise Failure(f"{self.about} gives no logits, though the plan set return_logits")
        expect(
            logits.shape == shape and logits.dtype == np.float32,
            f"{self.about} gives logits of {logits.dtype} {logits.shape}, not float32 {shape}",
        )
        return logits

    def _compare(self, sequence: BenchSeq, rows: Array, actual: Array, step: list[Chunk]) -> None:
        expected = sequence.expected[rows]
        errors = maths.errors(actual, expected)
        if not len(wrong := np.flatnonzero(errors.max(1) > self._allowed(sequence, rows))):
            return
        row, column = wrong[0], errors[wrong[0]].argmax()
        position = sequence.positions[rows[row]]
        block, offset = divmod(position, self.settings.block_size)
        spans = [f"{chunk.cached}+{len(chunk.tokens)}" for chunk in step]
        shown = ", ".join(spans[:8]) + ", ..." * (len(spans) > 8)
        cause = self.explain(sequence, rows, actual)
        raise Failure(
            f"{self.about} gives {actual[row, column]:.6g} instead of {expected[row, column]:.6g} "
            f"at position {position} (block {block} of the sequence, slot {offset}), "
            f"column {column}, in a step of {shown} cached+new tokens"
            + (f". Likely cause: {cause}" if cause else "")
        )
