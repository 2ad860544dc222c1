"""The worker of every GPU plugin. A step is a copy in, one replay, and a copy out."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import (
    OPS,
    Attention,
    Capabilities,
    Footprint,
    Graph,
    LookaheadAttention,
    Parts,
    PickGroups,
    Settings,
    Shape,
    StepPlan,
    StepResult,
    TooLittleMemory,
    Weight,
)
from core.reference import KERNELS, TorchWorker
from core_gpu_kernels import profiling
from core_gpu_kernels.attention import AttentionKernels, PagedAttention
from core_gpu_kernels.bounded import overflows
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.graphs import Graphs, captures
from core_gpu_kernels.kernels import offered
from core_gpu_kernels.kernels.attention import LARGEST_HEAD
from core_gpu_kernels.kernels.projections import projections
from core_gpu_kernels.kernels.sampling import unpack
from core_gpu_kernels.sampler import Sampler
from core_gpu_kernels.shapes import ladder, padded, smallest
from core_gpu_kernels.staging import Staging, staged_bytes

Tensors = tuple[Tensor, ...]
Arrays = tuple[NDArray[Any], ...]
Collect = Callable[[], StepResult]

NO_TOKENS = np.zeros(0, np.int32)
LARGE_MEMORY = 70 << 30

OUT_OF_MEMORY = re.compile("out.of.(device.)?memory|alloc_failed", re.IGNORECASE)
"""Drivers, Triton and the libraries for products allocate too, and raise a plain RuntimeError."""
LOADING = (
    "loading the model and trying its largest step; lower max_num_batched_tokens or max_num_seqs, "
    "or raise tensor_parallel_size"
)
STARTING = "making the KV cache; lower gpu_memory_utilization, or kv_cache_memory_bytes if set"
UPDATING = "changing its weights; lower gpu_memory_utilization"
RUNNING = "running a step; lower gpu_memory_utilization or max_num_batched_tokens"
CAPTURING = "capturing its graphs; lower gpu_memory_utilization, or set enforce_eager"


class Computed(NamedTuple):
    """What the latest step left on the device, to draw from."""

    logits: Tensor
    named: Callable[[], Mapping[str, NDArray[np.float32]] | None] | None
    captures: int


class GpuWorker(TorchWorker):
    def __init__(self, parts: Parts, gpu: Gpu) -> None:
        self.gpu, self._attention, self._generator = gpu, parts.attention, parts.generator
        self._rank, self._communicator = parts.rank, parts.communicator
        self._may_capture = captures(gpu)
        self._graphs: Graphs | None = None
        self._staging: Staging | None = None
        self._sampler: Sampler | None = None
        self._computed: Computed | None = None
        self._logits: dict[int, Tensor] = {}
        """Views, by row count, of the one logits buffer that all whole-step graphs write to."""
        versions = f"torch {torch.__version__}, Triton {triton.__version__}"
        newer = offered(gpu.tuning, batch_invariant=False).keys() & KERNELS.keys()
        newer |= AttentionKernels(gpu.tuning).offered().keys()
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
            batch_invariant="on_request",
            overlaps=True,
        )
        super().__init__(
            parts,
            capabilities,
            memory=gpu.memory,
            kernels=lambda settings: (
                offered(gpu.tuning, settings.batch_invariant)
                | AttentionKernels.of(gpu.tuning, settings).offered()
                | projections(gpu.tuning, isinstance(parts.attention, PagedAttention))
            ),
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
        gpu, self._limits = self.gpu, settings
        self._vocabulary = graph.output.width if graph.head else 0
        before = gpu.usage()
        with self._driving(LOADING):
            if isinstance(self._attention, PagedAttention):
                self._attention.select(graph, settings, gpu.device)
            estimate = super().load(graph, settings)
            self._ragged = self._in_whole_stage(self._has_ragged_kernels(graph))
            self._shapes = self._choose_shapes(graph)
            self._start(blocks=1)
            # What a reference needs depends on more than the tokens, so core's estimate counts.
            least = 0 if self._ragged and not self.rejected_kernels else estimate.fixed
            largest = profiling.largest_step(settings, logprobs=not graph.is_encoder)
            fixed = profiling.peak_bytes(gpu, before, least, lambda: self._begin(largest, None))
            self._computed = None  # Or the graphs would seem to take less, by its logits.
            if self._shapes:
                fixed += profiling.graph_bytes(gpu, self._shapes, self._warm_up)
        return replace(estimate, fixed=fixed)

    def start(self, blocks: int) -> None:
        with self._driving(STARTING):
            self._start(blocks)
        with self._driving(CAPTURING):
            for shape in self._shapes[::-1]:  # Each fits in the memory that the larger ones left.
                self._warm_up(shape)

    def step(self, plan: StepPlan) -> Collect:
        with self._driving(RUNNING, RuntimeError):
            return self._begin(plan, smallest(plan, self._shapes))

    def redraw(self, plan: StepPlan) -> Collect:
        staging, sampler, computed = self._staging, self._sampler, self._computed
        assert staging and sampler and computed, "A second draw follows a step that drew"
        with self._driving(RUNNING, RuntimeError):
            try:
                draws = staging.upload(sampler.inputs(plan, None))
                sampler.draw(computed.logits[: len(plan.draws)], draws)
                collect = self._download(plan, computed, draws)
            finally:
                done = staging.fence()
        return functools.partial(collect, done)

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        assert self._staging is not None, "An update comes after start, and before close"
        with self._driving(UPDATING):
            self._staging.follow()
            super().update_weights(changes)
            self._staging.fence()

    def close(self) -> None:
        self._drop_buffers()  # NCCL does not close while a graph holds its collectives.
        super().close()
        self.gpu.trim()

    @contextlib.contextmanager
    def _driving(self, doing: str, lack: type[Exception] = TooLittleMemory) -> Iterator[None]:
        try:
            # Buffers made in a caller's inference mode could not be written outside it.
            with self.gpu.scope(), torch.inference_mode(False):
                yield
        except RuntimeError as error:
            if not _out_of_memory(error):
                raise
            raise lack(f"{self.gpu.device} ran out of memory {doing}") from error

    def _has_ragged_kernels(self, graph: Graph) -> bool:
        """Whether every op with a cache takes a mixed step in arrays of a fixed size."""
        served = self.capabilities().ops - self.rejected_kernels.keys()
        return graph.output.op.name != "transformers" and all(
            isinstance(self._attention, PagedAttention)
            if isinstance(node.op, Attention | LookaheadAttention)
            else node.op.name in served
            for node in graph.caches
        )

    def _in_whole_stage(self, holds: bool) -> bool:
        """A kernel may fail its trial on one rank's weights, and all must make the same steps."""
        if self._communicator is None or len(self._rank.group) == 1:
            return holds
        dtype = getattr(torch, self._limits.dtype)
        fails = torch.full((1, 1), not holds, dtype=dtype, device=self.gpu.device)
        return not self._communicator.all_reduce(fails).item()

    def _choose_shapes(self, graph: Graph) -> tuple[Shape, ...]:
        """The stages of a pipeline must pad alike, whichever of them can capture."""
        is_tower = any(isinstance(node.op, PickGroups) for node in graph.nodes)
        is_wanted = self._may_capture and not self._limits.enforce_eager and not is_tower
        if not (is_wanted and (self._ragged or self._rank.stages > 1)):
            return ()
        # Graphs that end at each exchange keep all their outputs, too much for long steps.
        mixed = self.capturable or self._rank.size == 1
        return ladder(self.gpu.tuning, self._limits, decodes=not graph.is_encoder, mixed=mixed)

    def _drop_buffers(self) -> None:
        self._graphs = self._staging = self._sampler = self._computed = None
        self._logits = {}

    def _start(self, blocks: int) -> None:
        gpu, settings, vocabulary = self.gpu, self._limits, self._vocabulary
        self._drop_buffers()
        super().start(blocks)
        if vocabulary:
            self._sampler = Sampler(gpu, self._generator, settings, vocabulary)
        steps = [self._arrays(self._dummy, shape) for shape in self._shapes]
        steps.append(self._arrays(profiling.largest_step(settings), None))
        self._staging = Staging(gpu, max(staged_bytes((*own, *draws)) for own, draws in steps))
        if self._shapes and self._ragged:
            self._graphs = Graphs(gpu, getattr(self._communicator, "settle", None))
        if self._graphs and self.capturable:
            rows = {shape.rows for shape in self._shapes}
            logits = torch.empty((max(rows), vocabulary), dtype=torch.float32, device=gpu.device)
            self._logits = {count: logits[:count] for count in rows}
        self._staging.fence()

    @property
    def _dummy(self) -> StepPlan:
        return profiling.dummy_step(self._limits, np.arange(2), rows=1)

    def _warm_up(self, shape: Shape) -> None:
        self._begin(self._dummy, shape)()

    def _arrays(self, plan: StepPlan, shape: Shape | None) -> tuple[Arrays, Arrays]:
        """The model's, and the sampler's."""
        draws = self._sampler.inputs(plan, shape) if self._sampler else ()
        return self.inputs(padded(plan, shape, not self._ragged) if shape else plan), draws

    def _begin(self, plan: StepPlan, shape: Shape | None) -> Collect:
        staging, graphs, self._computed = self._staging, self._graphs, None
        assert staging is not None, "A step comes after start, and before close"
        own, sampling = self._arrays(plan, shape)
        if graphs is None or any(map(overflows, (*own, *sampling))):
            shape = None
        captured = graphs.captures if graphs else 0
        try:
            tensors = staging.upload((*own, *sampling))
            if graphs and shape and self._logits:
                whole = functools.partial(self._whole_step, shape.rows, len(own))
                logits = graphs.run(shape, whole, tensors)
            else:
                logits = self._forward(tensors[: len(own)], shape)
                self._draw(logits, tensors[len(own) :])
            named = self.named_outputs(plan, staging.download) if self._rank.samples else None
            self._computed = Computed(logits, named, graphs.captures - captured if graphs else 0)
            collect = self._download(plan, self._computed, tensors[len(own) :])
        finally:
            done = staging.fence()
        return functools.partial(collect, done)

    def _forward(self, inputs: Tensors, shape: Shape | None) -> Tensor:
        if self._sampler:
            self._sampler.resolve(inputs[0])
        with torch.no_grad():
            return self.forward(inputs, shape)

    def _draw(self, logits: Tensor, draws: Tensors) -> None:
        """On every rank, since each needs the tokens for the next step."""
        if self._sampler and len(logits):
            self._sampler.draw(logits, draws)

    def _whole_step(self, rows: int, own: int, *tensors: Tensor) -> Tensor:
        """Write to the shared logits buffer: one buffer per graph would come to gigabytes."""
        logits = self._logits[rows].copy_(self._forward(tensors[:own], None))
        self._draw(logits, tensors[own:])
        return logits

    def _download(
        self, plan: StepPlan, computed: Computed, draws: Tensors
    ) -> Callable[[Any], StepResult]:
        """Queue the copies at once, since the next step overwrites what this one gave."""
        assert self._staging is not None
        download, count, named = self._staging.download, len(plan.draws), computed.named
        compilations = computed.captures  # The function below must not keep the logits alive.
        fields = logits = None
        if self._sampler and count and self._rank.samples:
            fields = download(self._sampler.fields(plan, computed.logits, draws)).numpy()
        if plan.return_logits and self._rank.samples:
            logits = download(computed.logits[:count]).numpy()

        def collect(done: Any) -> StepResult:
            done.synchronize()
            result = StepResult(NO_TOKENS) if fields is None else unpack(fields)
            result.logits = None if logits is None else logits.copy()
            result.outputs, result.compilations = named() if named else None, compilations
            return result

        return collect

    def _capture_piece(
        self, piece: Callable[..., tuple[Tensor, ...]], inputs: tuple[Tensor, ...]
    ) -> Callable[..., tuple[Tensor, ...]]:
        """Capture one piece of a step that is split at sends, receives or collectives."""
        assert self._graphs is not None
        return self._graphs.capture(piece, inputs)


def _out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(OUT_OF_MEMORY.search(str(error)))
