"""A quantised matrix as a worker is given it, for the tests of plugins that keep such formats."""

import gguf
import numpy as np

from core.weights.gguf import read_contents
from core.weights.gguf_formats import ENCODINGS
from core.weights.weight import Weight, cut
from tests.weights.gguf_files import random_blocks, write

KINDS = list(ENCODINGS)
KERNEL_KINDS = [kind for kind in KINDS if kind not in ("IQ2_S", "IQ2_XXS", "IQ1_M")]
"""To a kernel, each of those three is like another format, except perhaps in its groups."""


def gguf_matrix(folder, kind, shape, columns=None, seed=0):
    """The weight, and its values according to the gguf library."""
    blocks, columns = random_blocks(kind, shape, seed=seed), columns or range(shape[1])
    path = write(folder / f"{kind}-{seed}.gguf", "llama", {}, {"w": (blocks, kind)})
    weight = Weight("w", "float32", read_contents([path]).tensors["w"])
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).astype(np.float64)
    return cut(weight, 1, columns), values[:, columns]
