"""The worker that every torch plugin configures with its own parts and kernels."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.graph.ops import Transformers
from core.plugin import (
    OPS,
    Capabilities,
    Footprint,
    Graph,
    GroupSizes,
    Input,
    LookaheadAttention,
    Memory,
    Node,
    Output,
    Parts,
    ScaleColumns,
    Settings,
    Shape,
    StepPlan,
    StepResult,
    Weight,
    host_cores,
    host_memory,
    sample,
)
from core.plugin.step import Floats
from core.reference.attention import TorchAttention
from core.reference.caches import (
    ATTEND_AHEAD,
    Sections,
    backend_op,
    block_bytes,
    is_absent,
    layer_cache,
    warn_of_unquantized_caches,
)
from core.reference.communicator import TorchCommunicator, self_test
from core.reference.compact import kept_small
from core.reference.device_weights import Constants, tensors_of
from core.reference.fusion import MERGED_LINEAR, KernelCall, calls_of
from core.reference.kernel_checks import KernelChecker, checked_kernels
from core.reference.kernels import KERNELS
from core.reference.layers import Layers, Pieces, with_factors_as_weights
from core.reference.ops import Kernel
from core.reference.program import Forward, Program, Segment, Values
from core.reference.projections import ShortKernel
from core.reference.quantized_kernels import checked_quantized_kernels, report_slabs
from core.reference.short_steps import ShortSteps, short_steps
from core.reference.unpacking import UNPACK
from core.reference.working_memory import working_bytes
from core.utils.locks import TRANSFORMERS
from core.weights.quantized import ENCODING_KINDS

if TYPE_CHECKING:
    from core.reference.transformers.model import FallbackModel

Offered = Mapping[str, Kernel | ShortKernel]


@functools.cache
def _use_one_thread_in_forks() -> None:
    """OpenMP's threads do not survive a fork, and torch would wait for them for ever."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _inherits(part: object, base: type, *methods: str) -> bool:
    return all(getattr(type(part), name, None) is getattr(base, name) for name in methods)


class TorchWorker:
    """Runs a graph op by op on `capabilities.device`, and samples on the host.

    Args:
        memory: Reports the device's memory.
        kernels: Faster versions of `core.reference.KERNELS`, by op name. Each is checked on the
            model's shapes at load, and replaced by the reference, with a warning, if it fails.
            Pass a function of the `Settings` if the kernels depend on them.
        capture: With static shapes, called per shape as `capture(forward, inputs)`. Returns a
            function like `forward`: a compiled one, or one that replays a device graph. Unless the
            communicator is `capturable`, each segment between collectives is captured separately.
        by_layer: Capture a layer once, and reuse it for every layer like it. `capture` then gets
            pieces of a step, cut after each attention or recurrence, and in prefill also before it.
            It is called once for each kind of piece and each set of its inputs' shapes. A piece's
            weights, tables and cache are among its `inputs`, and the caches are those that are in
            `cache_tensors`. So the function that `capture` returns must read the tensors of each
            call, write those caches in place, and return tensors that no later call overwrites.
            That suits a compiler, and not a device graph with fixed addresses. A kernel gets the op
            of the first such layer, whose weights have the right shapes but not the right values.
            Pass `Pieces` to cut every step in another way.
        scope: Makes a context that all work on the device runs inside.
    """

    def __init__(
        self,
        parts: Parts,
        capabilities: Capabilities | None = None,
        *,
        memory: Callable[[], Memory] = host_memory,
        kernels: Offered | Callable[[Settings], Offered] | None = None,
        capture: Callable[[Forward, tuple[Tensor, ...]], Forward] | None = None,
        by_layer: bool | Pieces = False,
        scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        if parts.attention is None:
            raise ValueError(
                "TorchWorker needs an attention backend, and parts.attention is None; leave "
                "attention=None out of the plugin's Backend, or name a backend there"
            )
        self._parts, self._memory, self._capture = parts, memory, capture
        self._by_layer = capture is not None and by_layer
        self._layers: Layers | None = None
        self._decode_program: Program | None = None
        self.scope = scope
        """The device's context, for code outside the worker that puts tensors on the device."""
        self._choose_kernels = kernels if callable(kernels) else None
        self._offered: dict[str, Any] = {} if callable(kernels) else dict(kernels or {})
        given = capabilities or Capabilities()
        ops = given.ops | {Input.name, Output.name} | (self._offered.keys() & KERNELS.keys() - OPS)
        if hasattr(parts.attention, ATTEND_AHEAD):
            ops |= {LookaheadAttention.name}
        self._capabilities = replace(given, ops=ops, runs_references=True)
        if UNPACK not in given.declined_ops:
            self._capabilities = replace(
                self._capabilities, encodings=ENCODING_KINDS, keeps_quantized=True
            )
        self._captures_caches = given.captures_caches or capture is None
        self._group_sizes = GroupSizes()
        self.cache_tensors: list[Tensor] = []
        """Every tensor that a step may write to, once `start` has made them."""
        self._program: Program | FallbackModel | None = None
        self._short: ShortSteps | None = None
        self._short_program: Program | None = None
        self._outputs: dict[str, Tensor] = {}
        """The named outputs of the latest `forward`."""
        self._fallback: FallbackModel | None = None
        self._constants: Constants | None = None
        self._kernels: dict[str, Kernel] = {}
        self._call_kernels: dict[KernelCall, Kernel | None] = {}
        self._packed_ops: set[Any] = set()
        self._captured: dict[tuple[Forward, Shape | None], Forward] = {}
        self._absent: dict[tuple[int, ...], Tensor] = {}
        """By place and shape, the zeros of the named inputs that padded steps have lacked."""
        self.rejected_kernels: dict[str, str] = {}
        """By op name, why the plugin's kernel is not in use for this model."""
        self.loaded_weight_bytes = 0
        """What the weights take on the device, once `load` has put them there."""
        if parts.rank.local_size > 1:  # Threads that outnumber the cores wait for each other.
            share = max(host_cores() // parts.rank.local_size, 1)
            torch.set_num_threads(min(torch.get_num_threads(), share))
        _use_one_thread_in_forks()

    def capabilities(self) -> Capabilities:
        if not self._offered:
            return self._capabilities
        kernels = ", ".join(name for name in self._offered if name not in self.rejected_kernels)
        description = f"{self._capabilities.description}; own kernels: {kernels or 'none'}"
        return replace(self._capabilities, description=description)

    def memory(self) -> Memory:
        return self._memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        if isinstance(graph.output.op, Transformers):
            with TRANSFORMERS.held():  # Another thread's load would change torch's default dtype.
                from core.reference.transformers.model import FallbackModel  # Slow to import.

                self._fallback = FallbackModel(
                    graph.output, settings, self._capabilities, self.scope
                )
            graph = self._fallback.outline
        elif self._by_layer and ScaleColumns.name not in self._capabilities.declined_ops:
            graph = with_factors_as_weights(graph)
        self._graph, self._settings = graph, settings
        dtype, device = getattr(torch, settings.dtype), self._capabilities.device
        attention = self._parts.attention
        if isinstance(self._parts.communicator, TorchCommunicator):
            self._parts.communicator.in_order = settings.batch_invariant
        with self._on_device():
            if self._choose_kernels:
                self._offered = dict(self._choose_kernels(settings))
            if self._parts.communicator is not None:
                self_test(self._parts.communicator, self._parts.rank, dtype, device)
            if self._fallback:  # The transformers model uses only the plugin's attention.
                self._offered = {}
            merge = MERGED_LINEAR in self._offered
            packs = UNPACK not in self._capabilities.declined_ops
            small = kept_small(graph, settings.dtype, device) if packs else set()
            self._constants = Constants(graph, dtype, device, settings.max_model_len, merge, small)
            if not self._fallback:
                self._bind_kernels(KernelChecker(self._constants, settings, self._capabilities))
        self.loaded_weight_bytes = (
            self._fallback.nbytes if self._fallback else self._constants.weight_bytes
        )
        self._sections = Sections(graph, attention, self._kernels, ())
        warn_of_unquantized_caches(graph, settings)
        sizes = block_bytes(self._cache_owners(), attention, settings)
        return Footprint(
            fixed=(self._fallback or self._constants).nbytes + self._working_bytes(),
            per_block=sizes.total(),
            windows={n: size for n, size in sizes.items() if n and self._takes_window_tables()},
        )

    def size_groups(self, sizes: GroupSizes) -> None:
        self._group_sizes = sizes

    def start(self, blocks: int) -> None:
        """Allocate the KV cache. A second call replaces it, so a subclass can profile at load."""
        assert self._constants is not None, "Call load() before start()"
        self._program = self._short_program = self._decode_program = self._layers = None
        self.cache_tensors, self._outputs = [], {}
        self._captured.clear()
        attention, owners = self._parts.attention, self._cache_owners()
        layouts = {
            node: layer_cache(node.op, attention, blocks, self._group_sizes, self._settings)
            for node in dict.fromkeys(owners.values())
        }
        with self._on_device():
            own = {node: tuple(self._zeros(*x) for x in each) for node, each in layouts.items()}
        self.cache_tensors = [tensor for tensors in own.values() for tensor in tensors]
        caches = {node: own[owner] for node, owner in owners.items()}
        self._sections = Sections(self._graph, attention, self._kernels, self._group_sizes.windows)
        if self._fallback:
            self._program = self._fallback.attach(attention, caches, self._sections)
            return
        program = functools.partial(
            Program,
            self._graph,
            self._constants,
            parts=self._parts,
            caches=caches,
            sections=self._sections,
            captures_caches=self._captures_caches,
        )
        if self._by_layer and not self._settings.enforce_eager:
            # Decoding is short enough to wait for the host, so it makes one call a layer.
            chosen = self._by_layer if isinstance(self._by_layer, Pieces) else None
            self._layers = Layers()
            program = functools.partial(program, cut=chosen or Pieces())
            self._decode_program = program(self._call_kernels)
            self._program = program(self._call_kernels, cut=chosen or Pieces(apart=True))
        else:
            self._program = program(self._call_kernels)
        self._short_program = program(self._short.kernels) if self._short else None

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        known = len(self._captured)
        with self._on_device():
            output = self.forward(self.upload(plan), plan.batch.shape)
        compilations, named = len(self._captured) - known, self.named_outputs(plan)

        def collect() -> StepResult:
            samples = self._parts.rank.samples
            with self._on_device():
                host = (output if samples else output[:1, :1]).cpu()  # The step's only sync.
            if not samples:
                return StepResult(np.zeros(0, np.int32))
            result = sample(host.numpy(), plan, self._parts.generator)
            result.compilations, result.outputs = compilations, named()
            return result

        return collect

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        """Write new values into the tensors that hold these weights."""
        assert self._constants is not None, "Call load() before update_weights()"
        is_live = self._capabilities.live_weights
        may_copy = not any(_inherits(self, TorchWorker, name) for name in ("load", "step"))
        if self._fallback or (may_copy and not is_live):
            raise NotImplementedError("This model's weights change only by loading it again")
        with self._on_device():
            for old, new in changes.items():
                self._constants.update(old, new)
        if not is_live:  # A compiler may have made constants of the old values.
            self._captured.clear()

    def inputs(self, plan: StepPlan) -> tuple[NDArray[Any], ...]:
        """The host arrays that `forward` needs, tokens first. For a subclass's own `step`."""
        batch, shape = plan.batch, plan.batch.shape
        decodes = shape is not None and shape.tokens == shape.sequences
        positions = batch.cached if decodes else batch.positions()
        return batch.tokens, positions, plan.rows, *self._sections.arrays(plan)

    def upload(self, plan: StepPlan) -> Values:
        """Copy `inputs` to the device without blocking. Call this inside `scope`."""
        device = self._capabilities.device

        def on_device(place: int, array: NDArray[Any]) -> Tensor:
            if not is_absent(array):
                return torch.from_numpy(np.array(array, order="C")).to(device, non_blocking=True)
            if plan.batch.shape is None:
                return torch.zeros(array.shape, dtype=torch.float32, device=device)
            # A lazy compiler would fold fresh zeros into its graph, and a capture may write here.
            if (key := (place, *array.shape)) not in self._absent:
                self._absent[key] = on_device(place, np.zeros(array.shape, np.float32))
            return self._absent[key].clone()

        return tuple(on_device(*each) for each in enumerate(self.inputs(plan)))

    def forward(self, inputs: Values, shape: Shape | None = None) -> Tensor:
        """Logits, or what this stage sent. Call this inside `scope`; a `shape` uses `capture`."""
        assert self._program is not None, "A step must run between start() and close()"
        program, (tokens, _, rows) = self._program, inputs[:3]
        if self._short and self._short_program and self._short.serves(len(tokens), len(rows)):
            program = self._short_program
        elif self._decode_program and shape and shape.tokens == shape.sequences:
            program = self._decode_program
        output = program.run(inputs, functools.partial(self._call, shape))
        self._outputs = program.outputs if isinstance(program, Program) else {}
        return output

    def named_outputs(
        self, plan: StepPlan, download: Callable[[Tensor], Tensor] | None = None
    ) -> Callable[[], dict[str, Floats] | None]:
        """Call this after `forward`. Returns a function that waits for `StepResult.outputs`.

        A worker that `overlaps` passes `download`, which queues a copy of a value to the host
        before the next step overwrites it. That worker must itself wait for the copies.
        """
        values = self._outputs
        if download:
            values = {label: download(value) for label, value in values.items()}

        def collect() -> dict[str, Floats] | None:
            if not values:
                return None
            rows = {False: plan.batch.starts[-1], True: len(plan.draws)}
            with self._on_device():
                return {
                    label: values[label].cpu().float().numpy()[: rows[node.picked]].copy()
                    for label, node in self._graph.outputs.items()
                }

        return collect

    @property
    def weight_tensors(self) -> list[Tensor]:
        """Every tensor that `update_weights` may write to. Valid after `load`."""
        return tensors_of(self._constants.weights.values()) if self._constants else []

    @property
    def capturable(self) -> bool:
        """Whether `forward` may be captured whole, as one graph. Valid after `load`."""
        rank, communicator = self._parts.rank, self._parts.communicator
        inline = rank.size == 1 or (rank.stages == 1 and getattr(communicator, "capturable", False))
        portable = not all(backend_op(n.op, self._parts.attention) for n in self._graph.caches)
        if portable and not self._capabilities.captures_caches:
            return False
        return inline and not self._fallback and not self._graph.outputs

    def close(self) -> None:
        self._program = self._short_program = self._short = self._constants = self._fallback = None
        self._decode_program = self._layers = None
        self._call_kernels, self._packed_ops, self._absent = {}, set(), {}
        self.cache_tensors, self._outputs = [], {}
        self._captured.clear()
        if self._parts.communicator is not None:  # Core cannot close parts that were made by hand.
            self._parts.communicator.close()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.no_grad(), self.scope():  # Not inference_mode, which XLA rejects.
            yield

    def _bind_kernels(self, checker: KernelChecker) -> None:
        """Check the plugin's kernels, and settle which function serves each call."""
        offered, graph = self._offered, self._graph
        kernels, rejected = checked_kernels(offered, graph, checker, self._parts.attention)
        self._kernels, calls = kernels, calls_of(graph, kernels)
        packed, also_rejected = checked_quantized_kernels(offered, calls, checker)
        self.rejected_kernels, self._packed_ops = rejected | also_rejected, set(packed)
        self._call_kernels = {
            call: packed.get(call.op)
            or (checker.in_slabs(kernels[call.name], call) if call.name in kernels else None)
            for call in calls
        }
        self._short, short_rejected = short_steps(
            offered, graph, self._call_kernels, packed, checker, self._parts.attention
        )
        self.rejected_kernels |= short_rejected
        if self._parts.rank.index == 0:
            report_slabs([call for call in calls if call.op not in packed], checker.constants)

    def _cache_owners(self) -> dict[Node, Node]:
        """A capture that records each `attend` apart may not expect two to write one tensor."""
        owners = self._graph.cache_owners
        return owners if self._captures_caches else {node: node for node in owners}

    def _takes_window_tables(self) -> bool:
        """A plugin that handles batches itself may count on one table, unless it says otherwise."""
        attention = self._parts.attention
        is_plain = _inherits(self, TorchWorker, "step", "inputs") and _inherits(
            attention, TorchAttention, "prepare", "attend"
        )
        return not self._fallback and (is_plain or self._capabilities.window_tables)

    def _call(self, shape: Shape | None, forward: Forward, inputs: Values) -> Values:
        if shape is None or self._capture is None or self._settings.enforce_eager:
            return forward(*inputs)
        if self._layers and isinstance(forward, Segment):
            (forward, inputs), shape = self._layers.shared(forward, shape, inputs), None
        if (forward, shape) not in self._captured:
            self._captured[forward, shape] = self._capture(forward, inputs)
        return self._captured[forward, shape](*inputs)

    def _zeros(self, shape: tuple[int, ...], name: str) -> Tensor:
        dtype, device = getattr(torch, name), self._capabilities.device
        if device != "cpu":
            return torch.zeros(shape, dtype=dtype, device=device)
        # numpy's zeros take no memory until they are written, and torch's do.
        raw = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
        return torch.from_numpy(raw).view(dtype).view(shape)

    def _working_bytes(self) -> int:
        assert self._constants is not None
        ops = [call.op for call in self._call_kernels if call.op not in self._packed_ops]
        expanding = [(op, self._constants.of(op)) for op in ops]
        attention, buckets = self._parts.attention, self._capabilities.buckets
        return working_bytes(self._graph, self._settings, buckets, attention, expanding)
