"""Launches in the shapes of real models, on tensors without memory.

Each module's `launches(tuning)` yields a name for a group of launches, and then makes them.
"""

import numpy as np
import torch

from core.plugin import Weight
from core.reference import pack
from core.testing import ENCODINGS, random_quantized

ANY = Weight.from_array("any", np.zeros(1))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def packed(name, *rows, inputs=4096):
    one = pack([random_quantized("w", ENCODINGS[name], 1, inputs, 1)])
    return one.map(lambda x: empty(*rows, x.shape[1], dtype=x.dtype)).to("meta")
