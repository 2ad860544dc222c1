"""A projection gives what the references of its ops do, one after another."""

import numpy as np
import pytest
import torch

from core.plugin import Activation, Attention, LayerNorm, Linear, RmsNorm, Rope, Weight
from core.reference import KERNELS, Projection, pack
from core.testing import ENCODINGS, random_quantized
from core_gpu_kernels.kernels.projections import projections

pytestmark = pytest.mark.slow

ANY = Weight.from_array("any", np.zeros(1))
NORMS = {
    "rms": RmsNorm(ANY, 1e-2),
    "offset": RmsNorm(ANY, 1e-2, offset=1.0),
    "layer": LayerNorm(ANY, ANY, 1e-2),
    None: None,
}
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
compiled = pytest.mark.compiled


class Case:
    """The weights and inputs of a projection, and the reference's product."""

    def __init__(self, random, op, rows, inputs, outputs, dtype, encoding=None):
        self.op, self.named = op, {}
        scales = torch.tensor([1, 2**-5, 64], dtype=dtype).repeat(rows)[:rows, None]
        self.x = self.total = x = random(rows, inputs, dtype=dtype).add_(0.5).mul_(scales)
        if op.sums:
            self.named["addend"] = random(rows, inputs, dtype=dtype).mul_(scales)
            self.total = x = x + self.named["addend"]
        matrix = weight = random(outputs, inputs, dtype=dtype, dense=True) / inputs**0.5
        if encoding:
            stored = random_quantized("w", ENCODINGS[encoding], outputs, inputs, 0.1)
            matrix, weight = torch.from_numpy(stored.read()).to(dtype), pack([stored])
        bias = random(outputs, dtype=dtype) if rows % 2 else None
        self.weights = {op.linears: [weight, bias]}
        if op.norm:
            count = 1 + isinstance(op.norm, LayerNorm)
            self.weights[op.norm] = [random(inputs, dtype=dtype) for _ in range(count)]
            x = KERNELS[op.norm.name](op.norm, x, *self.weights[op.norm])
        self.product = KERNELS["linear"](None, x.contiguous(), matrix, bias)

    def bind(self, tuning):
        name = "qkv_projection" if self.op.attention else "projection"
        self._run = projections(tuning)[name].bind(self.op, self.weights)
        return self

    def run(self, **named):
        result = self._run(self.x, **self.named, **named)
        if self.op.sums:
            result, total = result
            assert torch.equal(total, self.total)
        return result


@pytest.mark.parametrize(
    ("tuning", "norm", "sums", "kind", "gate", "rows", "dtype", "encoding"),
    [
        pytest.param("hopper", "rms", True, "silu", 0, 16, BF16, None, marks=compiled),
        ("hopper", "layer", True, "gelu", None, 3, F16, None),
        ("instinct", "offset", False, "gelu_tanh", 1, 5, F16, None),
        ("xe", "rms", False, None, None, 1, F32, None),
        ("interpreter", "layer", False, "relu", 1, 2, F32, None),
        ("interpreter", None, False, "relu", None, 7, BF16, None),
        ("hopper", "rms", False, "silu", 1, 3, BF16, "int4 with zeros"),
        ("hopper", "offset", True, "silu", 0, 2, F16, "Q5_K"),
    ],
    indirect=["tuning"],
)
def test_a_norm_and_an_activation(
    tuning, norm, sums, kind, gate, rows, dtype, encoding, random, close
):
    fields = {"sums": sums, "norm": NORMS[norm], "activation": kind and Activation(kind)}
    op = Projection((Linear(ANY),) * (1 if gate is None else 2), gate=gate or 0, **fields)
    case = Case(random, op, rows, 768 if encoding else 307, 54, dtype, encoding)
    parts = case.product.chunk(len(op.linears), 1)
    expected = KERNELS[kind](op.activation, parts[op.gate]) if kind else case.product
    close(case.bind(tuning).run(), expected if gate is None else expected * parts[1 - gate])


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize("rows", [None, [4, 0, 4]])
def test_a_residual(tuning, rows, random, close):
    op = Projection((Linear(ANY),), picks=bool(rows), adds=True)
    case, residual = Case(random, op, 5, 1600, 37, BF16), random(5, 37, dtype=BF16) * 20
    named = {"rows": torch.tensor(rows, dtype=torch.int32)} if rows else {}
    expected = (case.product + residual)[rows or slice(None)]
    close(case.bind(tuning).run(residual=residual, **named), expected)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", ENCODINGS)
def test_each_packed_weight_has_its_exact_value(name, tuning):
    weight, op = random_quantized("w", ENCODINGS[name], 5, 768, 1), Projection((Linear(ANY),))
    run = projections(tuning)["projection"].bind(op, {op.linears: [pack([weight]), None]})
    columns = torch.arange(16) * 51 + 2
    assert torch.equal(run(torch.eye(768)[columns]).T, torch.from_numpy(weight.read())[:, columns])


def test_a_row_of_nan_stays_alone(tuning, random, close):
    case = Case(random, Projection((Linear(ANY),), norm=NORMS["rms"]), 3, 40, 24, F32)
    case.x[1] = torch.nan
    found = case.bind(tuning).run()
    assert found[1].isnan().all()
    close(found[::2], case.product[::2])


def test_a_bad_variable_is_refused(tuning, monkeypatch):
    monkeypatch.setenv("CORE_GPU_FUSE", "no")
    with pytest.raises(ValueError, match="CORE_GPU_FUSE is 'no'; set it to 1"):
        projections(tuning)


def test_plain_products_of_floats_are_left_to_the_library(tuning):
    for norm, outputs in (None, 64), (NORMS["rms"], 128256):
        op, weight = (
            Projection((Linear(ANY),), norm=norm),
            torch.empty(outputs, 2048, device="meta"),
        )
        with pytest.raises(NotImplementedError):
            projections(tuning)["projection"].bind(op, {op.linears: [weight, None]})


@pytest.mark.parametrize(
    ("tuning", "size", "pairs", "normed", "fp8", "dtype", "encoding"),
    [
        ("hopper", 32, 16, False, False, BF16, None),
        pytest.param("hopper", 40, 10, True, True, BF16, None, marks=compiled),
        ("instinct", 24, 12, True, False, F16, None),
        ("xe", 7, 2, False, True, F32, None),
        ("hopper", 1, 0, False, False, F32, None),
        ("interpreter", 80, 16, True, True, F32, None),
        ("interpreter", 64, 0, False, False, BF16, "int4"),
    ],
    indirect=["tuning"],
)
def test_q_k_and_v(tuning, size, pairs, normed, fp8, dtype, encoding, random, close):
    rope = Rope(size, (1.0,) * pairs) if pairs else None
    norms = (RmsNorm(ANY, 0.3, per_head=True), RmsNorm(ANY, 0.01, 1.0, per_head=True)) * normed
    fields = {"attention": Attention(3, 1 + (size < 30) * 2, size, 1.0), "rope": rope}
    op = Projection((Linear(ANY),) * 3, sums=fp8, norm=NORMS["rms"], head_norms=norms, **fields)
    kv_heads = op.attention.kv_heads
    widths = [heads * size for heads in (3, kv_heads, kv_heads)]
    case = Case(random, op, 5, 128, sum(widths), dtype, encoding)
    q, k, v = case.product.split(widths, 1)
    case.weights |= {norm: [random(size, dtype=dtype)] for norm in norms}
    if norms:
        q, k = (KERNELS[n.name](n, x, *case.weights[n]) for n, x in zip(norms, (q, k), strict=True))
    if rope:
        angles = random(5, pairs, dense=True) * 3
        case.named |= {"cos": angles.cos(), "sin": angles.sin()}
        q, k = (KERNELS["rope"](rope, x, angles.cos(), angles.sin()) for x in (q, k))

    slots, shape = torch.tensor([9, -1, 0, 14, -1], dtype=torch.int32), (4, 4, kv_heads, size)
    real, unwritten = slots >= 0, ~torch.isin(torch.arange(16), slots)
    case.bind(tuning)
    for _ in range(2):  # The second launch finds the counters that the first has left.
        cache = torch.full((2, *shape), 7, dtype=torch.uint8 if fp8 else dtype)
        scales = torch.ones(2, *shape[:3])
        close(case.run(cache=(*cache, *scales) if fp8 else (*cache,), meta=(slots,)), q)
        assert (cache.flatten(1, 2)[:, unwritten] == 7).all()
        values = cache.view(torch.float8_e4m3fn).float() * scales[..., None] if fp8 else cache
        stored = values.reshape(2, 16, -1)[:, slots[real].long()]
        for found, expected in zip(stored, (k[real], v[real]), strict=True):
            if fp8:  # Three bits follow the first, so a code is within a sixteenth.
                atol = 0.02 * float(expected.abs().max())
                torch.testing.assert_close(found, expected.float(), rtol=1 / 16, atol=atol)
            else:
                close(found, expected)
