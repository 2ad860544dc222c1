"""Backends with one fault each, and sound ones that work in unusual ways."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from core.graph.rewrites import with_ops
from core.plugin import Attention, Buckets, Capabilities, Graph, PhiloxGenerator, RmsNorm
from core.reference import KERNELS, TorchAttention, TorchWorker
from core_plugin_cpu.worker import CpuWorker


class Unchecked(TorchWorker):
    """Runs its `kernels` with no trial at load, as a native worker would."""

    kernels = {}  # noqa: RUF012

    def load(self, graph, settings):
        footprint = super().load(graph, settings)
        for call in self._call_kernels:
            if call.name in self.kernels:
                self._call_kernels[call] = self.kernels[call.name]
        return footprint


def unchecked(name, kernel, fused=None):
    worker = type("Worker", (Unchecked,), {"kernels": {name: kernel}})
    return partial(worker, kernels={name: fused}) if fused else worker


def linear_summing_in_bfloat16(op, x, weight, bias):
    total = x.new_zeros((len(x), len(weight)), dtype=torch.bfloat16)
    for start in range(0, x.shape[1], 32):
        total += x[:, start : start + 32].float() @ weight[:, start : start + 32].float().T
    return (total if bias is None else total + bias).to(x.dtype)


def linear_by_batch_size(op, x, weight, bias):
    """Within float32's tolerance, but a row's last bits depend on its step."""
    return KERNELS["linear"](op, x.double(), weight.double(), bias).float() * (
        1 + (len(x) > 1) * 2e-7
    )


def silu_of_nan(op, x):
    return x * torch.nan


def gated(op, gate, up):
    return KERNELS["silu"](op, gate) * up


SumsInBfloat16 = unchecked("linear", linear_summing_in_bfloat16)
GivesNan = unchecked("silu", silu_of_nan)
SwapsFusedGate = unchecked("gated_silu", lambda op, gate, up: gated(op, up, gate), fused=gated)
FalselyInvariant = partial(
    unchecked("linear", linear_by_batch_size), capabilities=Capabilities(batch_invariant=True)
)
OffersWrongSilu = partial(TorchWorker, kernels={"silu": KERNELS["relu"]})


class WrongEpsilonInLayerOne(TorchWorker):
    def load(self, graph, settings):
        def change(op):
            is_it = isinstance(op, RmsNorm) and "layers.1.post_attention" in op.weight.name
            return replace(op, eps=op.eps * 10) if is_it else op

        return super().load(Graph.ending_at(with_ops(graph.output, change)), settings)


class WrongThirdNorm(TorchWorker):
    """No piece of a model has this fault but one that starts where the model does."""

    def load(self, graph, settings):
        third = [node.op for node in graph.nodes if isinstance(node.op, RmsNorm)][2:3]
        output = with_ops(graph.output, lambda op: replace(op, offset=0.3) if op in third else op)
        return super().load(Graph.ending_at(output), settings)


class RopePositionsInBfloat16(TorchWorker):
    def inputs(self, plan):
        tokens, positions, *rest = super().inputs(plan)
        rounded = torch.from_numpy(positions).bfloat16().int().numpy()
        return tokens, rounded.clip(max=self._settings.max_model_len - 1), *rest


class SeesLast150(TorchAttention):
    def attend(self, op, *tensors):
        return super().attend(replace(op, window=150), *tensors)


class NativeSeesLast2048(CpuWorker):
    def load(self, graph, settings):
        def change(op):
            return replace(op, window=2048) if isinstance(op, Attention) else op

        footprint = super().load(Graph.ending_at(with_ops(graph.output, change)), settings)
        return replace(footprint, windows={})


class SlotsIn16Bits(TorchAttention):
    def prepare(self, batch):
        return super().prepare(
            replace(batch, block_table=batch.block_table % (65536 // batch.block_size))
        )


class DecodesWithWrongScale(TorchAttention):
    def prepare(self, batch):
        self.decodes = len(batch.tokens) == len(batch.cached) and batch.cached.all()
        return super().prepare(batch)

    def attend(self, op, *tensors):
        return super().attend(replace(op, scale=op.scale * (1 + self.decodes / 4)), *tensors)


class SeedIn32Bits(PhiloxGenerator):
    def noise(self, seeds, positions, count):
        return super().noise(seeds & np.uint64(2**32 - 1), positions, count)


class IgnoresTopP(TorchWorker):
    def step(self, plan):
        draws = plan.draws.copy()
        draws["top_p"] = 1
        return super().step(replace(plan, draws=draws))


class Indiscreet(TorchAttention):
    """Raises, with every path that it knows."""

    def attend(self, op, *tensors):
        paths = os.environ["TOLD"], __file__, r"C:\Users\someone\kernel.dll", "build/someone/k.so"
        raise RuntimeError(f"no kernel for {' or '.join(paths)} in '/opt/my files/someone'")


class DoesNotLoad(TorchWorker):
    def load(self, graph, settings):
        raise ValueError("the compiler crashed")


class DoesNotOpen(TorchWorker):
    def __init__(self, parts):
        raise RuntimeError("the driver is too old")


class DoesNotStart(TorchWorker):
    def start(self, blocks):
        raise ValueError("array is too big")


class DoesNotClose(TorchWorker):
    fails = False

    def step(self, plan):
        self.fails = True
        return super().step(plan)

    def close(self):
        fails, self.fails = self.fails, False
        super().close()
        if fails:
            raise RuntimeError("the device is lost")


DescribesItsFiles = partial(
    TorchWorker, capabilities=Capabilities(description="kernels from /srv/someone/lib.so, 9 GB/s")
)
Static = partial(
    TorchWorker,
    capabilities=Capabilities(
        buckets=Buckets(
            prefill_tokens=(48,),
            prefill_context=(128,),
            decode_sequences=(6,),
            decode_context=(128,),
        ),
        max_scored_rows=24,
    ),
)
