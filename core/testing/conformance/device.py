"""The backend under test."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, get_args

from core.executor.discovery import find_plugin
from core.executor.lowering import missing_ops
from core.executor.model_runner import allows_mixed_batches
from core.plugin import DType, Graph, Node, Worker

DTYPES: tuple[DType, ...] = get_args(DType)


class Skip(Exception):
    """The backend does not declare a capability that the check needs."""


class Device:
    """A loaded plugin. Like `LLM`, raises if the plugin is missing, broken or has no hardware.

    For a slow simulator, `max_context` shortens the longest context that attention is tried on, and
    `max_sequences` lowers the most sequences in a step.
    """

    def __init__(
        self, name: str, max_context: int | None = None, max_sequences: int | None = None
    ) -> None:
        limits = ("max_context", max_context, 1024), ("max_sequences", max_sequences, 32)
        for option, value, least in limits:
            if value is not None and value < least:
                raise ValueError(f"{option} is {value}; make it {least} or more")
        self.name, self.max_context, self.max_sequences = name, max_context, max_sequences
        self.plugin = find_plugin(name)
        self.backend = self.plugin.load()
        self.count = self.plugin.count_devices(self.backend)
        with contextlib.closing(self.worker()) as worker:
            self.capabilities = worker.capabilities()
            self.has_groups = hasattr(worker, "size_groups")
        self.mixes_batches = allows_mixed_batches(self.capabilities)
        self.shared: dict[str, Any] = {}
        """Costly results that several checks read."""
        self._free = 0

    def worker(self) -> Worker:
        return self.plugin.start(self.backend)

    def make_room(self, worker: Worker) -> None:
        """Closed workers' graphs may hold memory until the garbage is collected, as `LLM` does.

        A collection takes longer than most checks, so it waits until some memory is missing.
        """
        if (free := worker.memory().free) < 0.9 * self._free:
            gc.collect()
            self._free = worker.memory().free
        else:
            self._free = max(self._free, free)

    @property
    def dtype(self) -> DType:
        """The dtype for checks that are not about precision: float32 if it is declared."""
        dtypes = self.capabilities.dtypes
        return "float32" if "float32" in dtypes else dtypes[0]

    @property
    def pads_prefills(self) -> bool:
        return bool((buckets := self.capabilities.buckets) and not buckets.decode_only)

    def head_size(self, wanted: int = 16) -> int:
        """The declared head size that is nearest to `wanted`."""
        return min(self.capabilities.head_sizes or [wanted], key=lambda size: abs(size - wanted))

    def context(self, wanted: int) -> int:
        """`wanted`, or `max_context` if that is lower."""
        return min(wanted, self.max_context or wanted)

    def limits(self, context: int, sequences: int, tokens: int) -> dict[str, int]:
        """These limits as options of `LLM`, lowered to fit the largest buckets."""
        sequences = min(sequences, self.max_sequences or sequences)
        if (buckets := self.capabilities.buckets) and not buckets.decode_only:
            for sizes in buckets.prefill_context, buckets.decode_context:
                context = min(context, max(sizes, default=context))
            sequences = min(sequences, max(buckets.decode_sequences, default=sequences))
            tokens = min(tokens, max(buckets.prefill_tokens, default=tokens))
        return {
            "max_model_len": context,
            "max_num_seqs": sequences,
            "max_num_batched_tokens": tokens,
        }

    def require_dtype(self, dtype: DType) -> None:
        if dtype not in self.capabilities.dtypes:
            raise Skip(f"{dtype} is not among the declared dtypes")

    def require_ops(self, graph: Graph) -> None:
        """Skip unless the worker runs each op, by a kernel of its own or by the reference."""
        missing = [op.name for op in missing_ops(graph, self.capabilities)]
        if declined := [name for name in missing if name in self.capabilities.declined_ops]:
            raise Skip(f"the declined ops include {', '.join(declined)}")
        if missing:
            raise Skip(f"the declared ops lack {', '.join(missing)}")

    def has_kernels(self, output: Node) -> bool:
        return all(node.op.name in self.capabilities.ops for node in Graph.ending_at(output).nodes)

    def runs(self, output: Node) -> bool:
        return not missing_ops(Graph.ending_at(output), self.capabilities)
