"""The worker: it lowers the graph once, and then each step is one native call."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    OPS,
    Capabilities,
    Footprint,
    Graph,
    Memory,
    Parts,
    PhiloxGenerator,
    Profile,
    Scores,
    Settings,
    StepPlan,
    StepResult,
    Usage,
    host_memory,
    noise_count,
)
from core_plugin_cpu import native, options
from core_plugin_cpu.attention import PAGE
from core_plugin_cpu.builder import Builder
from core_plugin_cpu.codings import choose_codings
from core_plugin_cpu.communicator import CpuCommunicator
from core_plugin_cpu.lowering import Lowering
from core_plugin_cpu.packed import PackedCache
from core_plugin_cpu.placement import Pinning

MAX_HEAD_SIZE = 1024


class CpuWorker:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._isa, self._samples = options.instruction_set(), parts.rank.samples
        self._threads = options.thread_count(parts.rank.local_size)
        self._pinning = Pinning(parts.rank)
        self._engine: native.Engine | None = None

    def capabilities(self) -> Capabilities:
        return Capabilities(
            description=f"{self._isa} kernels, {self._threads} thread{'s' * (self._threads > 1)}",
            dtypes=("float32", "bfloat16", "float16"),
            quantizations=("int8", "int4"),
            kv_cache_dtypes=("int8",),
            keeps_quantized=True,
            ops=OPS - {"transformers"},
            head_sizes=tuple(range(1, MAX_HEAD_SIZE + 1)),
            block_sizes=tuple(range(PAGE, 8192 + 1, PAGE)),
            default_block_size=32,
            default_max_num_seqs=256,
            default_max_num_batched_tokens=1024,
            max_scored_rows=1024,
            min_microbatch_tokens=16,
            batch_invariant=True,
        )

    def memory(self) -> Memory:
        return host_memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        engine = native.Engine(
            self._isa,
            settings.dtype,
            self._threads,
            settings.max_num_batched_tokens,
            settings.block_size,
        )
        if (communicator := self._parts.communicator) is not None:
            if not isinstance(communicator, CpuCommunicator):
                raise TypeError(f"The CPU worker needs a CpuCommunicator, not {communicator!r}")
            communicator.check_links()
            engine.join(communicator.links)
        # A block holds every layer's share of it, so memory is committed as blocks are used.
        offsets, self._block_bytes = {}, 0
        for node, op in graph.attentions.items():
            offsets[node] = self._block_bytes
            for shape, dtype in self._parts.attention.cache(op, 1, settings):
                self._block_bytes += math.prod(shape) * (4 if dtype == "float32" else 2)
        codings = choose_codings(graph, settings.quantization)
        with PackedCache(engine, codings, self._isa, settings.dtype) as cache:
            builder, byte_cache = Builder(engine, codings, cache), settings.kv_cache_dtype == "int8"
            Lowering(graph, builder, self._parts.attention, offsets, byte_cache).run()
        self._names = [*builder.names[False], *builder.names[True], "sample"]
        self._engine, self._vocabulary = engine, graph.output.width
        return Footprint(fixed=engine.call("cpu_allocated_bytes"), per_block=self._block_bytes)

    def start(self, blocks: int) -> None:
        assert self._engine is not None, "start comes after load"
        self._engine.call("cpu_start", blocks, self._block_bytes)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        assert self._engine is not None, "step comes after start, and before close"
        batch, draws = plan.batch, plan.draws if self._samples else plan.draws[:0]
        meta = self._parts.attention.prepare(batch)
        arrays = batch.tokens, *meta, plan.rows, draws, plan.history, plan.biases, plan.masks
        inputs = [*map(np.ndarray.tobytes, arrays), self._noise(draws)]

        rows, top = len(draws), max(draws["logprobs"].tolist(), default=-1)
        scored, tops = (rows, rows * top) if top >= 0 else (0, 0)
        logits = rows * self._vocabulary if plan.return_logits else 0
        sizes = 4 * rows, 4 * scored, 4 * scored, 4 * tops, 4 * tops, 4 * logits
        out = bytearray(sum(sizes) or 1)
        start = ctypes.byref(ctypes.c_char.from_buffer(out))
        self._engine.call(
            "cpu_step", native.pack_sizes(*map(len, inputs), *sizes), b"".join(inputs), start
        )

        result = StepResult(np.ndarray(rows, np.int32, out))
        if scored:
            at = list(itertools.accumulate(sizes))
            result.scores = Scores(
                np.ndarray(rows, np.float32, out, at[0]),
                np.ndarray(rows, np.int32, out, at[1]),
                np.ndarray((rows, top), np.int32, out, at[2]),
                np.ndarray((rows, top), np.float32, out, at[3]),
            )
        if plan.return_logits:
            result.logits = np.ndarray((rows, self._vocabulary), np.float32, out, sum(sizes[:-1]))
        return lambda: result

    def profile(self) -> Profile:
        assert self._engine is not None, "profile comes after start, and before close"
        table = np.zeros((len(self._names), len(Usage._fields) - 1))
        bandwidth = self._engine.call("cpu_profile", table.ctypes.data, len(table))
        rows = zip(self._names, table.tolist(), strict=True)
        return Profile(bandwidth, tuple(Usage(name, *row) for name, row in rows))

    def _noise(self, draws: NDArray[Any]) -> bytes:
        generator = self._parts.generator
        if type(generator) is PhiloxGenerator:  # The native sampler computes Philox itself.
            return b""
        sampled, count = draws[draws["temperature"] != 0], noise_count(self._vocabulary)
        return generator.noise(sampled["seed"], sampled["position"], count).tobytes()

    def close(self) -> None:
        self._engine = None
        self._pinning.release()
        if self._parts.communicator is not None:
            self._parts.communicator.close()
