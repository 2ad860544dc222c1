"""The worker: it lowers the graph once, and then each step is one native call."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    OPS,
    Capabilities,
    Footprint,
    Graph,
    GroupSizes,
    Memory,
    Parts,
    PhiloxGenerator,
    Profile,
    Scores,
    Settings,
    StepPlan,
    StepResult,
    Usage,
    Weight,
    host_memory,
    noise_count,
)
from core_plugin_cpu import native, options
from core_plugin_cpu.attention import PAGE, cache_dtype
from core_plugin_cpu.builder import Builder
from core_plugin_cpu.caches import CacheLayout
from core_plugin_cpu.codings import choose_codings, paired_matrices
from core_plugin_cpu.communicator import CpuCommunicator
from core_plugin_cpu.lora import detach_adapters
from core_plugin_cpu.lowering import Lowering
from core_plugin_cpu.named import NamedValues
from core_plugin_cpu.packed import PackedCache
from core_plugin_cpu.placement import Pinning
from core_plugin_cpu.updates import Updates

MAX_HEAD_SIZE = 1024
NEWER_OPS = frozenset({
    "causal_conv", "gated_delta", "ssm_scan", "sink_attention", "chunked_attention",
    "latent_attention", "route", "routed_experts", "sigmoid", "scale_columns",
    "scale_by_position", "input", "output", "encoder_attention", "lora", "replace_rows",
    "pick_joined", "pick_mean", "axial_rope", "range_attention", "lookahead_attention", "concat",
})  # fmt: skip


class CpuWorker:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._isa, self._samples = options.instruction_set(), parts.rank.samples
        self._threads = options.thread_count(
            parts.rank.local_size, Pinning.cores_to_share(parts.rank)
        )
        self._pinning = Pinning(parts.rank)
        self._engine: native.Engine | None = None
        self._updates = Updates()
        self._sizes = GroupSizes()

    def capabilities(self) -> Capabilities:
        return Capabilities(
            description=f"{self._isa} kernels, {self._threads} thread{'s' * (self._threads > 1)}",
            dtypes=("float32", "bfloat16", "float16"),
            quantizations=("int8", "int4"),
            kv_cache_dtypes=("float16", "int8"),
            encodings=frozenset({"gguf", "gguf_low_bit", "int", "fp8", "fp4"}),
            keeps_quantized=True,
            ops=OPS - {"transformers"} | NEWER_OPS,
            head_sizes=tuple(range(1, MAX_HEAD_SIZE + 1)),
            block_sizes=tuple(range(PAGE, 8192 + 1, PAGE)),
            default_block_size=32,
            default_max_num_seqs=256,
            default_max_num_batched_tokens=1024,
            max_scored_rows=1024,
            min_microbatch_tokens=16,
            batch_invariant=True,
            prompt_lookup=True,
        )

    def memory(self) -> Memory:
        return host_memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        engine = native.Engine(
            self._isa,
            settings.dtype,
            cache_dtype(settings),
            self._threads,
            settings.max_num_batched_tokens,
            settings.block_size,
        )
        if (communicator := self._parts.communicator) is not None:
            if not isinstance(communicator, CpuCommunicator):
                raise TypeError(f"The CPU worker needs a CpuCommunicator, not {communicator!r}")
            communicator.check_links()
            engine.join(communicator.links)
        adapted = detach_adapters(graph)
        graph = adapted.graph
        self._layout = layout = CacheLayout(graph, self._parts.attention, settings)
        codings = choose_codings(graph, settings.quantization, settings.dtype)
        if engine.call("cpu_prefers_pairs"):
            codings |= paired_matrices(graph, codings)
        self._named = named = NamedValues(graph)
        with PackedCache(engine, graph, codings, self._isa) as cache:
            builder = Builder(engine, codings, cache)
            Lowering(adapted, builder, self._parts.attention, layout.places, named).run()
        self._names = [*builder.names[False], *builder.names[True], "sample"]
        self._engine, self._vocabulary = engine, graph.output.width
        self._updates = builder.updates
        return Footprint(
            fixed=engine.call("cpu_allocated_bytes"),
            per_block=sum(layout.block_bytes.values()),
            windows={window: size for window, size in layout.block_bytes.items() if window},
        )

    def size_groups(self, sizes: GroupSizes) -> None:
        self._sizes = sizes

    def start(self, blocks: int) -> None:
        assert self._engine is not None, "start comes after load"
        groups = self._layout.groups(blocks, self._sizes)
        self._engine.call("cpu_start", groups, len(groups), max(self._sizes.state_slots, 1))
        self._pooled = self._layout.pooled(self._sizes)

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        assert self._engine is not None, "update_weights comes after load, and before close"
        self._updates.apply(changes)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        assert self._engine is not None, "step comes after start, and before close"
        batch, draws = plan.batch, plan.draws if self._samples else plan.draws[:0]
        meta = self._parts.attention.prepare(batch)
        arrays = batch.tokens, *meta, plan.rows, draws, plan.history, plan.biases, plan.masks
        named, tables = self._named, b""
        for window in self._pooled:
            tables += batch.for_window(window).block_table.tobytes()
        inputs = [
            *map(np.ndarray.tobytes, arrays),
            self._noise(draws),
            tables,
            b"" if batch.state_slots is None else batch.state_slots.tobytes(),
            *(named.pack_inputs(plan.inputs, len(batch.tokens)) if plan.inputs else (b"", b"")),
        ]

        rows, top = len(draws), max(draws["logprobs"].tolist(), default=-1)
        scored, tops = (rows, rows * top) if top >= 0 else (0, 0)
        logits = rows * self._vocabulary if plan.return_logits else 0
        outputs = named.output_bytes(plan) if named.has_outputs else 0
        sizes = 4 * rows, 4 * scored, 4 * scored, 4 * tops, 4 * tops, 4 * logits, outputs
        out = bytearray(sum(sizes) or 1)
        start = ctypes.byref(ctypes.c_char.from_buffer(out))
        self._engine.call(
            "cpu_step", native.SIZES.pack(*map(len, inputs), *sizes), b"".join(inputs), start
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
            result.logits = np.ndarray((rows, self._vocabulary), np.float32, out, sum(sizes[:-2]))
        if named.has_outputs:
            result.outputs = named.unpack_outputs(plan, out, sum(sizes[:-1]))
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
        self._engine, self._updates = None, Updates()  # Nothing else refers to the engine.
        self._pinning.release()
        if self._parts.communicator is not None:
            self._parts.communicator.close()
