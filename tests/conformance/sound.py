"""Workers that keep the contract in unusual ways, which conformance must accept."""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np

from core.numpy_reference import NumpyWorker
from core.numpy_reference.ops import _rotated
from core.plugin import OPS, Buckets, Capabilities, Memory
from core.reference import KERNELS, TorchWorker
from tests.executor.projections import projecting


class Strict(TorchWorker):
    """Rejects any step that the scheduler would not have made."""

    def load(self, graph, settings):
        capabilities, self.limits = self.capabilities(), settings
        assert settings.dtype in capabilities.dtypes
        names = {node.op.name for node in graph.nodes}
        assert names & OPS <= capabilities.ops and not names & capabilities.declined_ops
        assert settings.block_size in capabilities.block_sizes
        assert all(op.head_size in capabilities.head_sizes for op in graph.attentions.values())
        return super().load(graph, settings)

    def step(self, plan):
        batch, limits = plan.batch, self.limits
        counts = np.diff(batch.starts)
        assert batch.shape in limits.shapes if limits.shapes else batch.shape is None
        assert counts.max() == 1 or np.count_nonzero(counts) == 1
        assert counts.sum() <= limits.max_num_batched_tokens
        assert np.count_nonzero(counts) <= limits.max_num_seqs
        assert (batch.cached + counts).max() <= limits.max_model_len
        assert counts.max() == 1 or len(plan.draws) <= limits.max_scored_rows + 1
        return super().step(plan)


NARROW = {
    "dtypes": ("bfloat16",),
    "ops": OPS - {"window_attention", "gelu", "relu"},
    "declined_ops": frozenset({"chunked_attention"}),
    "head_sizes": (32, 64),
    "block_sizes": (8, 48),
    "default_block_size": 48,
    "max_scored_rows": 12,
}
SMALL_BUCKETS = Buckets(
    prefill_tokens=(8, 24), prefill_context=(48, 96), decode_sequences=(3,), decode_context=(96,)
)

Unmixed = partial(Strict, capabilities=Capabilities(**NARROW, mixed_batches=False))
Static = partial(
    Strict, capabilities=Capabilities(**NARROW, buckets=SMALL_BUCKETS, live_weights=True)
)
OwnKernels = partial(TorchWorker, kernels=KERNELS)
Projecting = projecting()


def rope_of_whole_heads(op, x, cos, sin):
    if 2 * len(op.frequencies) < op.head_size:
        raise NotImplementedError("no partial rotation")
    return KERNELS["rope"](op, x, cos, sin)


Declining = partial(TorchWorker, kernels={"rope": rope_of_whole_heads})


# Invariance holds for a graph that only has embeddings and collectives.
Invariant = partial(
    TorchWorker,
    capabilities=Capabilities(dtypes=("float32",), ops=OPS - {"send"}, batch_invariant=True),
)
Unsharded = partial(
    TorchWorker, capabilities=Capabilities(ops=OPS - {"all_reduce", "all_gather", "send"})
)


class Overlapping(TorchWorker):
    def __init__(self, parts):
        super().__init__(parts, Capabilities(overlaps=True))
        self.drawn = np.zeros(0, np.int32)

    def step(self, plan):
        result = super().step(self.resolved(plan))()
        self.drawn = result.tokens.clip(0)
        return lambda: result

    def resolved(self, plan):
        batch = replace(plan.batch, tokens=self.resolve(plan.batch.tokens))
        return replace(plan, batch=batch, history=self.resolve(plan.history))

    def resolve(self, tokens):
        tokens = tokens.copy()
        tokens[tokens < 0] = self.drawn[-1 - tokens[tokens < 0]]
        return tokens


class Wrapper:
    """Passes on the methods that a worker had in the first release."""

    def __init__(self, parts):
        self.inner = TorchWorker(parts)

    def __getattr__(self, name):
        if name not in ("capabilities", "memory", "load", "start", "step", "close"):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Rebuilding(TorchWorker):
    """Makes plans and results of its own, with only the fields of the first release."""

    def step(self, plan):
        batch = replace(plan.batch, window_tables=None, state_slots=None)
        collect = super().step(replace(plan, batch=batch, inputs=None))
        return lambda: replace(collect(), outputs=None)


LOADED = weakref.WeakSet()


class ClosesIntoACycle(TorchWorker):
    """Each loaded worker holds half of the device, until the garbage is collected."""

    def memory(self):
        return Memory(total=2**31, free=2**31 - 2**30 * len(LOADED))

    def start(self, blocks):
        LOADED.add(self)
        self.cycle = self
        super().start(blocks)


def dividing_by_periods(parts):
    """Its angles differ from `position * frequency` in their last bit."""

    def rope(op, x, positions):
        angles = positions.astype(np.float32)[:, None] / (1 / np.array(op.frequencies, np.float32))
        return _rotated(x, op.head_size, np.cos(angles), np.sin(angles))

    return NumpyWorker(parts, kernels={"rope": rope})
