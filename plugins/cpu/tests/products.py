"""Small graphs of quantised products, and running them."""

import numpy as np

from core.plugin import Embed, Linear, Node, Pick, Weight
from core.testing import Chunk


def given(values):
    """A table of positions is never quantised."""
    return Node(Embed(Weight.from_array("x", values), "position"), (), values.shape[1], False)


def tokens(weight):
    return Node(Embed(weight, "token"), (), weight.shape[1], False)


def linear(x, weight, bias=None):
    weight, bias = (
        Weight.from_array("w", w) if isinstance(w, np.ndarray) else w for w in (weight, bias)
    )
    return Node(Linear(weight, bias), (x,), weight.shape[0], False)


def pick(x):
    return Node(Pick(), (x,), x.width, True)


def run(harness, stop, start=0):
    return harness.values([Chunk(range(start, stop), range(1, 30), start)])


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
