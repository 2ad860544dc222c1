"""The worker of every GPU plugin. A decode step is one copy in, two replays and one copy out."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
import triton
from torch import Tensor

from core.plugin import (
    DRAW,
    OPS,
    Attention,
    Capabilities,
    Footprint,
    Graph,
    LookaheadAttention,
    Paged,
    Parts,
    Settings,
    Shape,
    StepPlan,
    StepResult,
    TooLittleMemory,
    Weight,
)
from core.reference import KERNELS, TorchWorker
from core_gpu_kernels import profiling
from core_gpu_kernels.attention import PagedAttention
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.graphs import BUCKETS, Graphs, captures
from core_gpu_kernels.kernels import offered
from core_gpu_kernels.kernels.attention import LARGEST_HEAD
from core_gpu_kernels.kernels.sampling import unpack
from core_gpu_kernels.sampler import Sampler
from core_gpu_kernels.staging import Staging
from core_gpu_kernels.unrolling import unrolled

NO_TOKENS = np.zeros(0, np.int32)
LARGE_MEMORY = 70 << 30
STAGED_HISTORY = 8192
"""Tokens for each sequence's penalties. A step with more is staged in buffers of its own."""

OUT_OF_MEMORY = re.compile("out.of.(device.)?memory|alloc_failed", re.IGNORECASE)
"""Drivers, Triton and the libraries for products allocate too, and raise a plain RuntimeError."""
LOADING = (
    "loading the model and trying its largest step; lower max_num_batched_tokens or max_num_seqs, "
    "or raise tensor_parallel_size"
)
STARTING = "making the KV cache; lower gpu_memory_utilization, or kv_cache_memory_bytes if set"
UPDATING = "changing its weights; lower gpu_memory_utilization"
RUNNING = "running a step; lower gpu_memory_utilization or max_num_batched_tokens"
CAPTURING = "capturing or running a graph; lower gpu_memory_utilization, or set enforce_eager"


class GpuWorker(TorchWorker):
    def __init__(self, parts: Parts, gpu: Gpu) -> None:
        self._gpu, self._attention, self._generator = gpu, parts.attention, parts.generator
        self._returns_results = parts.rank.samples
        self._graphs: Graphs | None = None
        self._staging: Staging | None = None
        self._sampler: Sampler | None = None
        self._logits: dict[int, Tensor] = {}
        """Views, by row count, of the one logits buffer that all whole-step graphs write to."""
        versions = f"torch {torch.__version__}, Triton {triton.__version__}"
        newer = offered(gpu.tuning, batch_invariant=False).keys() & KERNELS.keys()
        capabilities = Capabilities(
            description=f"{gpu.description}, {versions}",
            device=gpu.device,
            dtypes=gpu.dtypes,
            ops=OPS | newer | {"replace_rows"},  # That is one `where`, which is exact.
            kv_cache_dtypes=("fp8",),
            captures_caches=True,
            live_weights=True,
            window_tables=True,
            head_sizes=tuple(range(1, LARGEST_HEAD + 1)),
            default_max_num_seqs=256,
            default_max_num_batched_tokens=8192 if gpu.memory().total >= LARGE_MEMORY else 2048,
            buckets=BUCKETS if captures(gpu) else None,
            batch_invariant="on_request",
            overlaps=True,
        )
        super().__init__(
            parts,
            capabilities,
            memory=gpu.memory,
            kernels=lambda settings: offered(gpu.tuning, settings.batch_invariant),
            capture=self._capture_piece,
            scope=gpu.scope,
        )

    def capabilities(self) -> Capabilities:
        capabilities = super().capabilities()
        if not isinstance(self._attention, PagedAttention):
            return capabilities
        description = f"{capabilities.description}; {self._attention.description}"
        return replace(capabilities, description=description)

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        gpu, self._limits = self._gpu, settings
        self._vocabulary = graph.output.width if graph.head else 0
        self._staged_bytes = _staged_bytes(graph, settings, self._vocabulary)
        paged = isinstance(self._attention, PagedAttention)
        self._may_unroll = paged and all(
            isinstance(node.op, Attention | LookaheadAttention) for node in graph.caches
        )
        self._looks_ahead = any(isinstance(node.op, LookaheadAttention) for node in graph.caches)
        before = gpu.usage()
        with self._setting_up(LOADING):
            if isinstance(self._attention, PagedAttention):
                self._attention.select(graph, settings, gpu.device)
            estimate = super().load(graph, settings)
            self._start(blocks=1)
            fixed = profiling.peak_bytes(gpu, before, graph, settings, self._begin)
            if self._graphs:
                fixed += profiling.graph_bytes(gpu, graph, settings, self._begin)
        return replace(estimate, fixed=fixed)

    def start(self, blocks: int) -> None:
        with self._setting_up(STARTING):
            self._start(blocks)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        is_causal = not (self._looks_ahead and plan.inputs)
        if plan.batch.shape is None and self._logits and self._may_unroll and is_causal:
            plan = unrolled(plan, self._limits.shapes)
        try:
            with self._gpu.scope(), torch.inference_mode(False):
                return self._begin(plan)
        except RuntimeError as error:
            if not _out_of_memory(error):
                raise
            doing = CAPTURING if self._graphs and plan.batch.shape else RUNNING
            raise RuntimeError(f"{self._gpu.device} ran out of memory {doing}") from error

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        assert self._staging is not None, "An update comes after start, and before close"
        with self._setting_up(UPDATING):
            self._staging.follow()
            super().update_weights(changes)
            self._staging.fence()

    def close(self) -> None:
        self._drop_buffers()  # NCCL does not close while a graph holds its collectives.
        super().close()
        self._gpu.trim()

    @contextlib.contextmanager
    def _setting_up(self, doing: str) -> Iterator[None]:
        try:
            # Buffers made in a caller's inference mode could not be written outside it.
            with self._gpu.scope(), torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not _out_of_memory(error):
                raise
            raise TooLittleMemory(f"{self._gpu.device} ran out of memory {doing}") from error

    def _drop_buffers(self) -> None:
        self._graphs = self._staging = self._sampler = None
        self._logits = {}

    def _start(self, blocks: int) -> None:
        gpu, settings, vocabulary = self._gpu, self._limits, self._vocabulary
        self._drop_buffers()
        super().start(blocks)
        self._staging = Staging(gpu, self._staged_bytes)
        if vocabulary:
            self._sampler = Sampler(
                gpu, self._generator, profiling.max_logit_rows(settings), vocabulary
            )
        if settings.shapes and not settings.enforce_eager:
            self._graphs = Graphs(gpu)
        if self._graphs and self.capturable:
            rows = {shape.rows for shape in settings.shapes}
            logits = torch.empty((max(rows), vocabulary), dtype=torch.float32, device=gpu.device)
            self._logits = {count: logits[:count] for count in rows}
        self._staging.fence()

    def _begin(self, plan: StepPlan) -> Callable[[], StepResult]:
        staging, sampler = self._staging, self._sampler
        assert staging is not None, "A step comes after start, and before close"
        shape, count = plan.batch.shape, len(plan.draws)
        arrays = self.inputs(plan)
        draws = sampler.inputs(plan) if sampler and count else []
        fields = logits = named = None
        try:
            tensors = staging.upload([*arrays, *draws])
            output = self._run_model(tensors[: len(arrays)], shape)
            if self._returns_results:
                named = self.named_outputs(plan, staging.download)
            if sampler and count:  # On every rank, since each needs the tokens for the next step.
                graphs = self._graphs if shape and self._logits else None
                drawn = sampler.draw(plan, output, tensors[len(arrays) :], graphs, shape)
                # Queued at once, since the next step overwrites what the graphs gave.
                fields = staging.download(drawn).numpy() if self._returns_results else None
            if plan.return_logits and self._returns_results:
                logits = staging.download(output[:count]).numpy()
        finally:
            done = staging.fence()

        def collect() -> StepResult:
            done.synchronize()
            result = StepResult(NO_TOKENS) if fields is None else unpack(fields[:, :count])
            result.logits = None if logits is None else logits.copy()
            result.outputs = named() if named else None
            return result

        return collect

    def _run_model(self, inputs: tuple[Tensor, ...], shape: Shape | None) -> Tensor:
        if shape is None or self._graphs is None or not self._logits:
            return self._forward(inputs, shape)
        return self._graphs.run(
            shape, functools.partial(self._forward_whole_step, shape.rows), inputs
        )

    def _forward(self, inputs: tuple[Tensor, ...], shape: Shape | None) -> Tensor:
        if self._sampler:
            self._sampler.resolve(inputs[0])
        with torch.no_grad():
            return self.forward(inputs, shape)

    def _forward_whole_step(self, rows: int, *inputs: Tensor) -> Tensor:
        """Write to the shared logits buffer: one buffer per graph would come to gigabytes."""
        return self._logits[rows].copy_(self._forward(inputs, None))

    def _capture_piece(
        self, piece: Callable[..., tuple[Tensor, ...]], inputs: tuple[Tensor, ...]
    ) -> Callable[..., tuple[Tensor, ...]]:
        """Capture one piece of a step that is split at sends, receives or collectives."""
        assert self._graphs is not None
        return self._graphs.capture(piece, inputs)


def _out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def _staged_bytes(graph: Graph, settings: Settings, vocabulary: int) -> int:
    """Room for any padded step with any mask, and for most other steps and penalties."""
    sequences = max([settings.max_num_seqs, *(shape.sequences for shape in settings.shapes)])
    whole = -(-settings.max_model_len // settings.block_size)
    blocks = max([whole, *(shape.blocks for shape in settings.shapes)])
    # Each kind of cache has index arrays of its own: at most a block table, and five words a token.
    kinds = {
        (isinstance(node.op, Attention), cache.window) if isinstance(cache, Paged) else None
        for node, cache in graph.caches.items()
    }
    each = max(len(kinds), 1)
    per_sequence = each * (blocks + 64) + vocabulary // 32
    per_sequence += min(settings.max_model_len, STAGED_HISTORY)
    per_token = 2 + 5 * each + sum(graph.inputs.values())
    tokens = max(settings.max_num_batched_tokens, sequences)
    rows = profiling.max_logit_rows(settings) * (DRAW.itemsize + 4)
    return 4 * (sequences * per_sequence + tokens * per_token) + rows
