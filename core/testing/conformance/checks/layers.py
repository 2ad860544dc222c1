"""What a whole model asks of every op: weights as they lie in files, and layers that differ."""

from __future__ import annotations

import numpy as np

from core.plugin import DType, Weight
from core.testing.conformance.catalogue import PAGED, RECURRENT, UNCACHED, Sizes
from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import DTYPES, Device
from core.testing.conformance.scenarios import short
from core.testing.conformance.sweep import Sweep, run_sweep

group = CheckGroup("layers")

FAMILIES = {"uncached": UNCACHED, "cached": PAGED + RECURRENT}


def _in_bfloat16(weight: Weight) -> Weight:
    bits = weight.read_float32().view(np.uint32) >> 16
    return Weight.holding(weight.name, bits.astype(np.uint16), "bfloat16")


def _in_float16(weight: Weight) -> Weight:
    return Weight.holding(weight.name, weight.read_float32().astype(np.float16), "float16")


def _as_a_view(weight: Weight) -> Weight:
    """Some of the rows of a larger tensor, which is stored transposed."""
    values = weight.read_float32()
    whole = Weight.from_array(weight.name, np.concatenate([values[:1] + 1, values]).T)
    return whole.transposed().rows(1, 1 + len(values))


@group.check(stored=("bfloat16", "float16"), dtype=DTYPES)
def stored_in(device: Device, stored: str, dtype: DType) -> None:
    suspect = (
        "Weight.dtype is taken for Settings.dtype, or its bits are read as another dtype's; "
        "Weight.read gives bfloat16 as uint16 bits"
    )
    store = _in_bfloat16 if stored == "bfloat16" else _in_float16
    about, names = f"with weights stored in {stored}", UNCACHED + PAGED + RECURRENT
    run_sweep(device, dtype, Sweep(about, names, Sizes(), short, suspect, store=store))


@group.check()
def views(device: Device) -> None:
    about, names = "with weights that are views of larger tensors", UNCACHED + PAGED + RECURRENT
    suspect = "a weight is taken to be one run of bytes in row order; use Weight.read"
    run_sweep(device, device.dtype, Sweep(about, names, Sizes(), short, suspect, store=_as_a_view))


@group.check(family=FAMILIES)
def twins(device: Device, family: str) -> None:
    about = "twice in one graph, with the same shapes but other constants"
    suspect = "a table or a compiled kernel is cached by shape alone, and serves both"
    sweep = Sweep(about, FAMILIES[family], Sizes(), short, suspect, twins=True)
    run_sweep(device, device.dtype, sweep)
