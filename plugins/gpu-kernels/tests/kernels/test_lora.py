"""The LoRA kernels against core's reference."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from core.reference import KERNELS
from core_gpu_kernels.kernels.lora import lora

pytestmark = pytest.mark.slow


@pytest.fixture
def case(random):
    def case(slots, count, rank, inputs, outputs, dtype=torch.float32):
        """The arguments for rows that use `slots`, of `count`. All the others hold NaN."""
        y, x, slot = (random(len(slots), width, dtype=dtype) for width in (outputs, inputs, 1))
        slot[:, 0] = torch.tensor(slots)
        down = random(count, rank, inputs, dtype=dtype) / inputs**0.5
        up = random(count, outputs, rank, dtype=dtype) / rank**0.5
        unused = [each for each in range(count) if each + 1 not in slots]
        down[unused] = up[unused] = torch.nan
        return y, x, slot, down, up

    return case


@pytest.mark.parametrize(
    ("tuning", "dtype", "slots", "sizes"),
    [
        ("interpreter", torch.float32, [0, 3, 1, 0, 3, 6], (7, 5, 37, 19)),
        ("interpreter", torch.float16, [1], (1, 300, 1100, 40)),
        pytest.param(
            "hopper",
            torch.bfloat16,
            [4, 0, 32, 9, 1, 17],
            (32, 8, 700, 130),
            marks=pytest.mark.compiled,
        ),
        ("hopper", torch.float32, [2] * 40 + [0] * 30 + [1] * 3, (3, 16, 70, 24)),
        ("instinct", torch.bfloat16, [2] * 70 + [1], (2, 80, 300, 24)),
        ("xe", torch.float16, [0, 0], (2, 8, 24, 24)),
    ],
    indirect=["tuning"],
)
def test_lora(tuning, dtype, slots, sizes, case, close):
    arguments = y, x, slot, _, _ = case(slots, *sizes, dtype)
    plain = slot[:, 0] == 0
    x[plain] = torch.nan
    before = [each.clone() for each in arguments]
    found = lora(tuning, None, *arguments)
    close(found, KERNELS["lora"](None, *arguments))
    assert torch.equal(found[plain], y[plain])
    torch.testing.assert_close(list(arguments), before, rtol=0, atol=0, equal_nan=True)


def test_a_slot_that_does_not_exist_adds_nothing(tuning, case):
    arguments = case([3, -1, torch.nan], 2, 4, 8, 8)
    assert torch.equal(lora(tuning, None, *arguments), arguments[0])


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_a_row_gets_the_same_bits_alone_where_its_sum_is_split(tuning, case):
    y, x, slot, down, up = case([1] * 95 + [2, 0, 3], 3, 8, 200, 24)
    together = lora(tuning, None, y, x, slot, down, up)
    for row in slice(7, 8), slice(95, 98):
        assert torch.equal(lora(tuning, None, y[row], x[row], slot[row], down, up), together[row])


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_the_products_follow_the_adapters_in_use(tuning, case, monkeypatch):
    dots, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *a: dots.append(1) or dot(*a))

    def products(slots, count):
        dots.clear()
        lora(tuning, None, *case(slots, count, 8, 16, 16))
        return len(dots)

    one = products([1, 1, 1], 1)
    assert one > 0
    assert [products(slots, 32) for slots in ([0] * 3, [9] * 3, [5, 9, 30])] == [0, one, 3 * one]
