"""Workers with one fault each: in a kernel, a capability, sampling or the life cycle."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from core.graph.rewrites import with_weights
from core.plugin import NO_TOKEN, OPS, Buckets, Capabilities, PhiloxGenerator, Weight, sample
from core.plugin.sampler import edit_logits
from core.reference import KERNELS, TorchWorker, unpack
from core.weights.quantized import dequantize
from tests.conformance.sound import Overlapping
from tests.executor.projections import bind, projecting


def with_kernel(name, kernel):
    return partial(TorchWorker, kernels={name: kernel})


def linear_without_bias(op, x, weight, bias):
    return x @ weight.T


def linear_that_raises(op, x, weight, bias):
    if bias is not None:
        raise RuntimeError("invalid configuration argument")
    return x @ weight.T


def linear_of_32_rows(op, x, weight, bias):
    """Passes the worker's own trial at load, which has few rows or a full step of 64."""
    result = KERNELS["linear"](op, x, weight, bias)
    if len(x) != 64:
        result[32:] = 0
    return result


def rms_norm_with_fixed_eps(op, x, weight):
    return KERNELS["rms_norm"](replace(op, eps=1e-6), x, weight)


def embed_without_offset(op, index, table):
    return table[index]


def rope_of_neighbours(op, x, cos, sin):
    pairs = x.reshape(len(x), -1, op.head_size // 2, 2).transpose(2, 3)
    return KERNELS["rope"](op, pairs.reshape(x.shape), cos, sin)


def scan_without_skip(op, x, dt, b, c, a_log, dt_bias, skip, cache, meta):
    return KERNELS["ssm_scan"](op, x, dt, b, c, a_log, dt_bias, 0 * skip, cache, meta)


OffersWrongScan = with_kernel("ssm_scan", scan_without_skip)
DropsBias = with_kernel("linear", linear_without_bias)
RaisesOnBias = with_kernel("linear", linear_that_raises)
DropsLateRows = with_kernel("linear", linear_of_32_rows)
FixesEps = with_kernel("rms_norm", rms_norm_with_fixed_eps)
DropsOffset = with_kernel("embed", embed_without_offset)
InterleavesRope = with_kernel("rope", rope_of_neighbours)
ApproximatesGelu = with_kernel("gelu", KERNELS["gelu_tanh"])


class WrapsWrongKernel:
    """Has no `rejected_kernels` of its own to give the fault away."""

    def __init__(self, parts):
        inner = DropsBias(parts)
        for name in "capabilities", "memory", "load", "start", "step", "close":
            setattr(self, name, getattr(inner, name))


class FalseFloat32(TorchWorker):
    def load(self, graph, settings):
        return super().load(graph, replace(settings, dtype="bfloat16"))


class FalseBfloat16(TorchWorker):
    def load(self, graph, settings):
        if settings.dtype != "float32":
            raise RuntimeError("unsupported scalar type")
        return super().load(graph, settings)


class FalseOp(TorchWorker):
    def load(self, graph, settings):
        if any(node.op.name == "layer_norm" for node in graph.nodes):
            raise NotImplementedError("no lowering")
        return super().load(graph, settings)


class FalseMixedBatches(TorchWorker):
    def step(self, plan):
        counts = np.diff(plan.batch.starts)
        if counts.min() == 1 < counts.max():
            raise RuntimeError("expected all prompts or all decodes")
        return super().step(plan)


class FalseLimit(TorchWorker):
    def step(self, plan):
        if len(plan.batch.tokens) > 1024:
            raise RuntimeError("workspace overflow")
        return super().step(plan)


def linear_that_splits_few_rows(op, x, weight, bias):
    """Right, but it sums in another order when decoding, as split-K kernels do."""
    if len(x) > 4:
        return KERNELS["linear"](op, x, weight, bias)
    return KERNELS["linear"](op, x[:, :8], weight[:, :8], bias) + x[:, 8:] @ weight[:, 8:].T


FalseInvariance = partial(
    TorchWorker,
    capabilities=Capabilities(batch_invariant=True),
    kernels={"linear": linear_that_splits_few_rows},
)
BreaksInvarianceOnRequest = partial(
    TorchWorker,
    capabilities=Capabilities(batch_invariant="on_request"),
    kernels=lambda settings: (
        {"linear": linear_that_splits_few_rows} if settings.batch_invariant else None
    ),
)
IgnoresQuantization = partial(TorchWorker, capabilities=Capabilities(quantizations=("int8",)))
MisspellsAnOp = partial(TorchWorker, capabilities=Capabilities(ops=OPS | {"gated_detla"}))
DeclaresNothing = partial(TorchWorker, capabilities=Capabilities(ops=frozenset()))


def capture_with_frozen_table(forward, inputs):
    return lambda *given: forward(*given[:-1], inputs[-1])


FreezesBlockTable = partial(
    TorchWorker, capabilities=Capabilities(buckets=Buckets()), capture=capture_with_frozen_table
)


class CompilesInEveryStep(TorchWorker):
    def __init__(self, parts):
        super().__init__(parts, Capabilities(buckets=Buckets()), capture=lambda forward, _: forward)

    def step(self, plan):
        self._captured.clear()
        return super().step(plan)


def with_draws(edit):
    """A worker that overwrites the fields of its draws with those that `edit` gives."""

    class Worker(TorchWorker):
        def step(self, plan):
            draws = plan.draws.copy()
            for name, values in edit(plan.draws).items():
                draws[name] = values
            return super().step(replace(plan, draws=draws))

    return Worker


IgnoresTopP = with_draws(lambda draws: {"top_p": 1})
CapsTopK = with_draws(lambda draws: {"top_k": draws["top_k"].clip(max=256)})
IgnoresMask = with_draws(lambda draws: {"mask": -1})
PenalisesPrompt = with_draws(lambda draws: {"output_start": draws["history_start"]})
IgnoresTemperature = with_draws(lambda draws: {"temperature": draws["temperature"] > 0})
SeedsByRow = with_draws(lambda draws: {"seed": draws["seed"] + np.arange(len(draws), dtype="u8")})


class Amending(TorchWorker):
    def step(self, plan):
        result = super().step(replace(plan, return_logits=True))()
        self.amend(result)
        return lambda: result


class TiesGoToLast(Amending):
    def amend(self, result):
        result.tokens[:] = result.logits.shape[1] - 1 - result.logits[:, ::-1].argmax(1)


class RanksFromZero(Amending):
    def amend(self, result):
        if result.scores:
            result.scores.ranks -= 1


class AlwaysFindsAToken(Amending):
    def amend(self, result):
        result.tokens[result.tokens == NO_TOKEN] = 0


class ClosesOnlyOnce(TorchWorker):
    def __init__(self, parts):
        super().__init__(parts)
        self.handle = object()

    def close(self):
        del self.handle


class ChangesPlan(TorchWorker):
    def step(self, plan):
        plan.history.sort()
        return super().step(plan)


class NeedsEveryResultCollected(TorchWorker):
    def __init__(self, parts):
        super().__init__(parts)
        self.queue = []

    def step(self, plan):
        self.queue.append(super().step(plan))
        return lambda: self.queue.pop(0)()


class MemoryInMebibytes(TorchWorker):
    def memory(self):
        found = super().memory()
        return replace(found, total=found.total >> 20, free=found.free >> 20)


class CountsOneLayer(TorchWorker):
    def load(self, graph, settings):
        found = super().load(graph, settings)
        return replace(found, per_block=found.per_block // len(graph.attentions))


class CacheOneBlockShort(TorchWorker):
    def start(self, blocks):
        super().start(blocks - 1)


def head_in_bfloat16(op, x, weight, bias):
    """Only a whole model has a matrix this tall, and the trial at load has other row counts."""
    rounded = len(weight) > 320 and len(x) not in (1, 4, 19)
    return KERNELS["linear"](op, x.to(torch.bfloat16).to(x.dtype) if rounded else x, weight, bias)


RoundsLogits = with_kernel("linear", head_in_bfloat16)


class ReusesItsOutput(Overlapping):
    """Like a worker that reads a captured graph's output only when the step is collected."""

    def step(self, plan):
        self.latest = super().step(plan)
        return lambda: self.latest()


class ResolvesByPlace(Overlapping):
    def resolve(self, tokens):
        return np.where(tokens < 0, np.resize(self.drawn, len(tokens)), tokens)


class LeavesHistoryUnresolved(Overlapping):
    def resolved(self, plan):
        return replace(super().resolved(plan), history=plan.history)


class ResolvesToNoToken(Overlapping):
    def step(self, plan):
        collect = super().step(plan)
        self.drawn = collect().tokens
        return collect


class HasTwoBuffers(Overlapping):
    in_flight = 0

    def step(self, plan):
        self.in_flight += 1
        if self.in_flight > 2:
            raise RuntimeError("no free buffer")
        collect = super().step(plan)
        return lambda: setattr(self, "in_flight", self.in_flight - 1) or collect()


class Redrawing(Overlapping):
    """Sound. It keeps the logits of the step begun last."""

    def step(self, plan):
        result = super().step(replace(plan, return_logits=True))()
        self.logits = result.logits
        return lambda: result if plan.return_logits else replace(result, logits=None)

    def redraw(self, plan):
        result = sample(self.logits.copy(), plan, PhiloxGenerator())
        self.drawn = result.tokens.clip(0)
        return lambda: result


class RefersToTheFirstDraw(Redrawing):
    def redraw(self, plan):
        first, collect = self.drawn, super().redraw(plan)
        self.drawn = first
        return collect


class RedrawsAsItCollects(Redrawing):
    """By then the next step has overwritten the logits."""

    def redraw(self, plan):
        super().redraw(plan)
        return lambda: sample(self.logits.copy(), plan, PhiloxGenerator())


class EditsItsLogitsInPlace(Redrawing):
    def step(self, plan):
        collect, plan = super().step(plan), replace(plan, history=plan.history.clip(0))
        pairs = zip(self.logits, plan.draws, strict=True)
        self.logits = np.array([edit_logits(row, draw, plan) for row, draw in pairs])
        return collect


class RedrawsOnlyWithMasks(Redrawing):
    def step(self, plan):
        self.first = plan
        return super().step(plan)

    def redraw(self, plan):
        draws = self.first.draws.copy()
        draws["mask"], draws["logprobs"] = plan.draws["mask"], plan.draws["logprobs"]
        return super().redraw(replace(self.first, draws=draws, masks=plan.masks))


class RedrawsWithoutLogprobs(Redrawing):
    def redraw(self, plan):
        collect = super().redraw(plan)
        return lambda: replace(collect(), scores=None)


def misreading(change):
    """A worker that reads quantised weights itself, and takes `change(numbers)` for each."""

    def misread(weight):
        if not weight.encoding:
            return weight
        values = dequantize(change(weight.read_quantized()), weight.encoding)
        return Weight.from_array(weight.name, values)

    class Misreads(TorchWorker):
        def load(self, graph, settings):
            return super().load(with_weights(graph, misread), settings)

    return Misreads


def linear_without_zeros(op, x, weight, bias):
    return KERNELS["linear"](op, x, unpack(replace(weight, zeros=None), x.dtype), bias)


def experts_with_the_first_scales(op, x, scores, *stacks):
    wrong = (replace(each, scales=each.scales[:1].expand_as(each.scales)) for each in stacks)
    return KERNELS["experts"](op, x, scores, *(unpack(each, x.dtype) for each in wrong))


def without_subnormals(numbers):
    return numbers._replace(integers=numbers.integers * (numbers.integers & 0x78 != 0))


IgnoresZeros = misreading(lambda numbers: numbers._replace(zeros=None))
IgnoresRowScales = misreading(lambda numbers: numbers._replace(row_scales=None))
IgnoresMinimums = misreading(lambda numbers: numbers._replace(minimums=None))
RoundsScales = misreading(lambda numbers: numbers._replace(scales=numbers.scales.astype("f2")))
FlushesFp8 = misreading(without_subnormals)
ReversesScales = misreading(lambda numbers: numbers._replace(scales=numbers.scales[:, ::-1]))
OffersWrongPackedLinear = with_kernel("quantized_linear", linear_without_zeros)
OffersWrongPackedExperts = with_kernel("quantized_experts", experts_with_the_first_scales)


def projects_with_its_own_eps(op, weights):
    """Only small rows show this, and a trial at load has none."""
    if op.norm is None:
        return bind(op, weights)
    norm = replace(op.norm, eps=1e-5)
    return bind(replace(op, norm=norm), {**weights, norm: weights[op.norm]})


def projects_with_the_norm_of_q(op, weights):
    return bind(replace(op, head_norms=op.head_norms[:1] * 2), weights)


ProjectsWithItsOwnEps = projecting(projects_with_its_own_eps)
ProjectsWithOneHeadNorm = projecting(projects_with_the_norm_of_q)
