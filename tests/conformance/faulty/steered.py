"""Workers with one fault each in the ops for adapters and images, or in `update_weights`."""

import torch

from core.plugin import Weight
from core.reference import KERNELS, TorchWorker
from core.testing.conformance.graphs import representable
from tests.conformance.faulty.ops import assuming, untried, with_argument


def lora_by_masks(op, y, x, slot, down, up):
    return y + sum((slot == i + 1) * (x @ down[i].T @ up[i].T) for i in range(len(down)))


OneAdapterAStep = with_argument("lora", 2, lambda slot: slot[:1].expand_as(slot))
MultipliesUnusedSlots = untried("lora", lora_by_masks)
BlendsRows = untried("replace_rows", lambda op, x, new, flag: x * (1 - flag) + new * flag)
RoundsCoordinates = with_argument("axial_rope", 1, lambda x: x.bfloat16().float())
NeverLooksAhead = with_argument("lookahead_attention", 3, torch.zeros_like)
LooksOnlyBack = with_argument("range_attention", 3, lambda reach: reach * torch.tensor([1, 0]))
AveragesTooFew = assuming("pick_mean", count=4)
JoinsByColumn = untried(
    "pick_joined",
    lambda op, x, rows: KERNELS[op.name](op, x, rows).unflatten(1, (op.count, -1)).mT.flatten(1),
)


class ClearsTheCache(TorchWorker):
    def update_weights(self, changes):
        super().update_weights(changes)
        for tensor in self.cache_tensors:
            tensor.zero_()


class RoundsNewValues(TorchWorker):
    def update_weights(self, changes):
        values = {old: representable(new.read_float32()) for old, new in changes.items()}
        super().update_weights({old: Weight.from_array("new", x) for old, x in values.items()})


class KeepsItsOwnCopies(TorchWorker):
    """Like a kernel that packs each matrix once, for a faster product."""

    def __init__(self, parts):
        copies = {}

        def linear(op, x, weight, bias):
            return KERNELS["linear"](op, x, copies.setdefault(op, weight.clone()), bias)

        super().__init__(parts, kernels={"linear": linear})


class DeclinesEveryChange(TorchWorker):
    def update_weights(self, changes):
        if changes:
            raise NotImplementedError
