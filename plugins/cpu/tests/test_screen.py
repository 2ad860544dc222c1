"""A head that is screened by a rounded copy draws the tokens that all of its logits would."""

from dataclasses import replace

import numpy as np
import pytest

from core.plugin import BIAS, Embed, Linear, Node, Pick, Weight
from core.testing import ENCODINGS, Chunk, Harness, random_quantized, table

WIDTH, VOCABULARY, ROWS = 330, 1000, 3


def model(x, head, bias=None):
    """`x` reaches the head unchanged, beside a quantised table of zeros that outweighs it."""
    zeros = random_quantized("zeros", ENCODINGS["int8 by row"], 2 * len(head), WIDTH, 0)
    hidden = table(x) + Node(Embed(zeros, "token"), (), WIDTH, False)
    op = Linear(Weight.from_array("head", head), bias)
    return Node(op, (Node(Pick(), (hidden,), WIDTH, True),), len(head), True)


def drawn(harness, first, screened, draws=None, **fields):
    plan = replace(harness.plan([Chunk(range(first, first + ROWS), [1])]), **fields)
    for name, value in (draws or {}).items():
        plan.draws[name] = value
    plan.draws["seed"] = first
    return harness.run(replace(plan, return_logits=not screened)).tokens.tolist()


@pytest.mark.usefixtures("integer_isa")
def test_the_bounds_hold_for_the_inputs_that_strain_them_most(new_worker, rng):
    """Five strips have the same row, and a bias decides. One input is that row's rounding error."""
    head = np.tile(rng.normal(size=WIDTH).astype("f4"), (VOCABULARY, 1))
    rounded = Harness(new_worker(1), table(head), quantization="int4").values([Chunk([0], [1])])
    x = np.vstack([head[:1] - rounded, rng.normal(size=(11, WIDTH))])
    x[4, 7], x[5], x[6] = 300, 0, 1e-25 * x[0]
    bias = np.full(VOCABULARY, -1e4)
    bias[[70, 200, 330, 500, 999]] = 0, 1e-3, 0, 2e-3, 1e-3
    harness = Harness(new_worker(2), model(x, head, Weight.from_array("b", bias)), dtype="float32")
    for token in range(len(x)):  # Alone, since rows settle strips for each other.
        assert harness.run(harness.plan([Chunk([token], [1])])).tokens.tolist() == [500]


@pytest.mark.usefixtures("integer_isa")
@pytest.mark.parametrize("columns", [range(256), range(256, WIDTH)], ids=["slab", "tail"])
def test_a_bound_that_is_too_low_would_lose_to_a_close_second(columns, new_worker, rng):
    """Token 500 meets its own rounding error. Token 70 has a row of zeros, and so no margin."""
    head = np.zeros((VOCABULARY, WIDTH), "f4")
    head[500, columns] = rng.normal(size=len(columns))
    rounded = Harness(new_worker(1), table(head), quantization="int4").values([Chunk([500], [1])])
    x = head[500] - rounded
    bias = np.full(VOCABULARY, -1e4)
    bias[[70, 500]] = 0, 1e-3 - x[0] @ head[500]
    harness = Harness(new_worker(2), model(x, head, Weight.from_array("b", bias)), dtype="float32")
    assert harness.run(harness.plan([Chunk([0], [1])])).tokens.tolist() == [500]


MASK = np.full((1, -(-VOCABULARY // 32)), 0x01010101, np.uint32)
CASES = {
    "greedy": {},
    "top-k": {"draws": {"temperature": 2, "top_k": 3, "top_p": 0.9, "min_p": 0.01}},
    "any token": {"draws": {"temperature": 2}},
    "a mask": {"draws": {"mask": 0}, "masks": MASK},
    "fewer than k": {
        "draws": {"mask": 0, "temperature": 9, "top_k": 9},
        "masks": MASK * (np.arange(MASK.size, dtype=np.uint32) == 20),
    },
    "a bias": {"draws": {"bias_stop": 1}, "biases": np.array([(777, 60)], BIAS)},
    "a penalty": {
        "draws": {"history_stop": 900, "repetition_penalty": 3},
        "history": np.arange(900, dtype=np.int32),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_draw(case, new_worker, rng):
    x, head = rng.normal(size=(60, WIDTH)), rng.normal(size=(VOCABULARY, WIDTH))
    head[5, 5], x[9, 0] = np.nan if case == "a mask" else 0, np.inf
    with Harness(new_worker(2), model(x, head), dtype="float32") as harness:
        for first in range(0, len(x), ROWS):
            found, expected = (drawn(harness, first, way, **CASES[case]) for way in (True, False))
            assert found == expected


@pytest.mark.slow
def test_it_reads_fewer_bytes_and_pauses_where_it_would_read_more(new_worker, rng):
    x, head = rng.normal(size=(60, WIDTH)), rng.normal(size=(8 * VOCABULARY, WIDTH))
    x[30:] = 0  # Every logit then ties.
    harness = Harness(worker := new_worker(2), model(x, head), dtype="float32")
    worker.profile()
    for firsts, most in (range(0, 30, ROWS), 0.5), ([30] * 100, 1.07):
        for first in firsts:
            drawn(harness, first, screened=True)
        (usage,) = [op for op in worker.profile().ops if op.name.startswith("screened")]
        assert usage.bytes < most * len(firsts) * 4 * head.size
