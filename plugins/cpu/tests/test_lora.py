"""LoRA, within the products of its layers and by itself, on each instruction set."""

from dataclasses import replace

import numpy as np
import pytest

import core.models as f
from core.plugin import Lora, Node, Weight
from core.testing import ENCODINGS, Chunk, Harness, random_quantized
from plugins.cpu.tests.products import pick

WIDTH, MOST_RANK = 40, 21
RANKS = 21, 3, 0, 8
SLOTS = np.array([1, 0, 2, 4, 4, 3, 1, 1, 1, 1, 2, 0, 4, 2], np.float32)
SLOT = f.named_input("adapter", 1)


def values(harness, slots=SLOTS, first=0):
    plan = harness.plan([Chunk(range(first, first + len(slots)), [1])])
    return harness.run(replace(plan, inputs={"adapter": slots[:, None]}, return_logits=True)).logits


@pytest.fixture
def adapt(rng):
    def factor(shape, axis, rank):
        kept = np.expand_dims(np.arange(MOST_RANK) < rank, 1 - axis)
        return Weight.from_array("lora", rng.normal(0, 0.2, shape) * kept)

    def adapt(y, x, slot=SLOT):
        down = tuple(factor((MOST_RANK, x.width), 0, rank) for rank in RANKS)
        up = tuple(factor((y.width, MOST_RANK), 1, rank) for rank in RANKS)
        return Node(Lora(down, up), (y, x, pick(slot) if y.picked else slot), y.width, y.picked)

    return adapt


@pytest.fixture
def layers(inputs, weight):
    """A function of `adapt` that makes merged, gated and plain products, with the same weights."""

    def layers(matrix=weight):
        x, bias = inputs(WIDTH), weight(70)
        shapes = [(64, WIDTH)] * 3 + [(70, 64)] * 2 + [(WIDTH, 70), (9, WIDTH)]
        q, k, v, gate, up, down, head = (matrix(*shape) for shape in shapes)

        def build(adapt):
            def linear(x, *weights):
                return adapt(f.linear(x, *weights), x)

            mixed = f.sigmoid(linear(x, q)) * f.sigmoid(f.linear(x, k)) * f.sigmoid(linear(x, v))
            inner = f.activate(linear(mixed, gate, bias), "silu") * linear(mixed, up)
            return linear(pick(x + linear(inner, down)), head)

        return build

    return layers


def in_numpy(node, rows):
    """The value of a node of `layers`, for each of SLOTS."""
    op, inputs = node.op, [in_numpy(source, rows) for source in node.inputs[:2]]
    match op.name:
        case "embed":
            return op.table.read_float32()[rows]
        case "linear":
            return inputs[0] @ op.weight.read_float32().T + (op.bias.read() if op.bias else 0)
        case "lora":
            terms = [u.read() @ d.read() for d, u in zip(op.down, op.up, strict=True)]
            matrices = np.stack([0 * terms[0], *terms])[SLOTS.astype(int)]
            return inputs[0] + np.einsum("roi,ri->ro", matrices, inputs[1])
        case "sigmoid" | "silu":
            return (inputs[0] if op.name == "silu" else 1) / (1 + np.exp(-inputs[0]))
        case "multiply":
            return inputs[0] * inputs[1]
    return sum(inputs)


def check(new_worker, build, adapt, tolerance, **options):
    output, base = build(adapt), new_worker()
    plain = values(Harness(base, build(lambda y, _: y), **options))
    ours = Harness(worker := new_worker(3), output, **options)
    assert set(worker._names) - set(base._names) <= {"input", "pick"}  # Every fusion is kept.

    actual, expected = values(ours), in_numpy(output, np.arange(len(SLOTS)))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    untouched = np.isin(SLOTS, [0, 3])
    np.testing.assert_array_equal(actual[untouched], plain[untouched])
    for rows in slice(0, 1), slice(2, 5), slice(8, 10):
        np.testing.assert_array_equal(values(ours, SLOTS[rows], rows.start), actual[rows])
    np.testing.assert_array_equal(ours.values([Chunk(range(len(SLOTS)), [1])]), plain)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 2e-2), ("float16", 3e-3)]
)
def test_each_row_gets_its_own_adapter(dtype, tolerance, new_worker, layers, adapt):
    check(new_worker, layers(), adapt, tolerance, dtype=dtype)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("kind", ["int8", "int8 by row", "fp8 by row"])
def test_the_base_may_be_quantised(kind, new_worker, layers, adapt):
    if kind in ENCODINGS:
        names, options = iter("abcdefg"), {}
        build = layers(lambda *shape: random_quantized(next(names), ENCODINGS[kind], *shape, 0.15))
    else:
        build, options = layers(), {"quantization": kind}
    check(new_worker, build, adapt, 4e-2, dtype="bfloat16", **options)


@pytest.mark.wide
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_many_rows_in_any_order_keep_their_bits(quantization, new_worker, layers, adapt, rng):
    limits = {"context": 300, "max_num_batched_tokens": 300, "block_size": 320}
    ours = Harness(
        new_worker(), layers()(adapt), dtype="bfloat16", quantization=quantization, **limits
    )
    tokens = np.r_[rng.integers(len(SLOTS), size=200), rng.integers(6, 10, size=60)]
    plan = replace(ours.plan([Chunk(tokens, [1])]), inputs={"adapter": SLOTS[tokens, None]})
    actual = ours.run(replace(plan, return_logits=True)).logits
    np.testing.assert_array_equal(actual, values(ours)[tokens])


def test_an_adapter_gives_the_same_bits_in_any_slot(new_worker, inputs, weight, adapt):
    """The terms join a value that is no product of x here, so `lora` runs by itself."""
    output = adapt(inputs(70), inputs(WIDTH))
    ours, op = Harness(new_worker(), output, dtype="float32"), output.op
    before = values(ours)
    np.testing.assert_allclose(before, in_numpy(output, np.arange(len(SLOTS))), atol=1e-5)
    turned = {old: each[i - 1] for each in (op.down, op.up) for i, old in enumerate(each)}
    assert ours.replace_weights(turned)
    np.testing.assert_array_equal(values(ours, np.where(SLOTS, SLOTS % 4 + 1, 0)), before)


@pytest.mark.parametrize("slot", [-1, 5, np.nan])
def test_a_slot_that_does_not_exist_is_refused(slot, new_worker, layers, adapt):
    with pytest.raises(ValueError, match="slot is out of range"):
        values(Harness(new_worker(), layers()(adapt)), np.float32([slot]))


def test_an_adapter_can_raise_a_token_that_the_screen_would_rule_out(
    new_worker, inputs, weight, adapt
):
    zeros = f.embed_tokens(random_quantized("zeros", ENCODINGS["int8 by row"], 900, WIDTH, 0))
    x, worker = pick(inputs(WIDTH) + zeros), new_worker()
    ours = Harness(worker, adapt(f.linear(x, weight(400, WIDTH)), x), dtype="float32")
    assert any(name.startswith("screened_linear") for name in worker._names)
    plan = replace(ours.plan([Chunk(range(5), [1])]), inputs={"adapter": SLOTS[:5, None]})
    assert ours.run(plan).tokens.tolist() == values(ours, SLOTS[:5]).argmax(1).tolist()
