"""The emulator's instructions give what torch and Python give."""

import itertools

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

pytestmark = [pytest.mark.slow, pytest.mark.compiled]

WORDS = [0, 1, 2, 7, 31, 32, 33, 255, 0x1234_ABCD, 2**31 - 1, -(2**31), -70_001, -9, -2, -1, 0x8040]


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@triton.jit
def _convert(x, out):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + places, tl.load(x + places).to(out.dtype.element_ty))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_rounding_at_and_beside_every_tie(dtype):
    bits = torch.arange(2**18, dtype=torch.int32) << 12 | 0x1000 * torch.tensor([[0], [2**18]])
    x = (bits.int() + torch.tensor([-1, 0, 1], dtype=torch.int32)[:, None, None]).view(
        torch.float32
    )
    x = x.nan_to_num(0).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).flatten()
    narrow, wide = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    _convert[len(x) // 1024,](x, narrow)
    _convert[len(x) // 1024,](narrow, wide)
    assert torch.equal(narrow.view(torch.uint8), x.to(dtype).view(torch.uint8))
    assert torch.equal(wide, narrow.float())


def _field(a, start, length):
    start, length = start & 255, length & 255
    bits = [a >> min(start + min(i, length - 1), 31) & 1 for i in range(32 * bool(length))]
    return sum(bit << i for i, bit in enumerate(bits))


def _permuted(a, b, selector):
    source = (b << 32 | a % 2**32).to_bytes(8, "little", signed=True)
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    chosen = [source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles]
    return int.from_bytes(chosen, "little")


def _wide(high, low):
    return high << 32 | low % 2**32


INTEGERS = {
    "mul.hi.s32 $0, $1, $2;": lambda a, b, c: a * b >> 32,
    "mad.hi.u32 $0, $1, $2, $3;": lambda a, b, c: (a % 2**32 * (b % 2**32) >> 32) + c,
    "{ .reg .b64 x, y; mov.b64 x, {$2, $1}; mov.b64 y, {$1, $3}; mul.hi.s64 x, x, y; "
    "cvt.u32.u64 $0, x; }": lambda a, b, c: _wide(a, b) * _wide(c, a) >> 64,
    "{ .reg .b32 x; add.cc.u32 x, $1, $2; addc.u32 $0, $3, 0; }": (
        lambda a, b, c: c + (a % 2**32 + b % 2**32 >> 32)
    ),
    "min.relu.s32 $0, $1, $2;": lambda a, b, c: max(min(a, b), 0),
    "add.s16x2 $0, $1, $2;": lambda a, b, c: (a >> 16) + (b >> 16) << 16 | (a + b) % 2**16,
    "div.s32 $0, $1, -7;": lambda a, b, c: int(a / -7),
    "rem.s32 $0, $1, 7;": lambda a, b, c: a - int(a / 7) * 7,
    "shr.s32 $0, $1, $2;": lambda a, b, c: a >> min(b % 2**32, 32),
    "shl.b32 $0, $1, $2;": lambda a, b, c: a << min(b % 2**32, 32),
    "shf.r.wrap.b32 $0, $1, $2, $3;": lambda a, b, c: _wide(b, a) >> c % 32,
    "bfe.s32 $0, $1, $2, $3;": _field,
    "bfi.b32 $0, $1, $2, 4, 8;": lambda a, b, c: b & ~0xFF0 | (a & 0xFF) << 4,
    "prmt.b32 $0, $1, $2, $3;": _permuted,
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,
    "popc.b32 $0, $1;": lambda a, b, c: (a % 2**32).bit_count(),
    "clz.b32 $0, $1;": lambda a, b, c: 32 - (a % 2**32).bit_length(),
    "brev.b32 $0, $1;": lambda a, b, c: int(f"{a % 2**32:032b}"[::-1], 2),
}


@triton.jit
def _assembled(x, out, TEXTS: tl.constexpr):
    places = tl.program_id(0) * 128 + tl.arange(0, 128)
    a, b, c = tl.load(x + 3 * places), tl.load(x + 3 * places + 1), tl.load(x + 3 * places + 2)
    for i in tl.static_range(len(TEXTS)):
        result = tl.inline_asm_elementwise(TEXTS[i], "=r,r,r,r", [a, b, c], tl.int32, True, 1)
        tl.store(out + i * 4096 + places, result)


def test_integers():
    triples = list(itertools.product(WORDS, repeat=3))
    out = torch.empty(len(INTEGERS), 4096, dtype=torch.int32)
    _assembled[32,](torch.tensor(triples, dtype=torch.int32), out, tuple(INTEGERS))
    for (text, function), found in zip(INTEGERS.items(), out.long() % 2**32, strict=True):
        assert found.tolist() == [function(*each) % 2**32 for each in triples], text


def test_zeros_have_an_order_and_there_is_one_nan():
    nan, inf = torch.nan, torch.inf
    x = torch.zeros(128, 3)
    x[:4, :2] = torch.tensor([[0.0, -0.0], [-0.0, 0.0], [inf, inf], [-nan, 1]])
    out = torch.empty(3, 4096, dtype=torch.int32)
    texts = tuple(f"{name}.f32 $0, $1, $2;" for name in ("max", "min", "sub"))
    _assembled[1,](x.view(torch.int32), out, texts)
    expected = torch.tensor([[0.0, 0.0, inf, 1], [-0.0, -0.0, inf, 1]])
    assert torch.equal(out[:2, :4], expected.view(torch.int32))
    assert out[2, 2:4].tolist() == [0x7FFF_FFFF] * 2


@triton.jit
def _functions(x, out):
    places = tl.arange(0, 256)
    x = tl.load(x + places)
    results = tl.sin(x), tl.erf(x), tl.log(tl.abs(x)), libdevice.exp(-tl.abs(x)), libdevice.tanh(x)
    for i in tl.static_range(len(results)):
        tl.store(out + i * 256 + places, results[i])


def test_nvidias_own_functions(generator):
    """They branch within a warp, and use tables, local memory, carries and directed rounding."""
    x = torch.randn(256, generator=generator) * 10 ** torch.linspace(-3, 5, 256)
    x[::9] *= 1e9
    out = torch.empty(5, 256)
    _functions[1,](x, out)
    x = x.double()
    expected = torch.stack([x.sin(), x.erf(), x.abs().log(), (-x.abs()).exp(), x.tanh()])
    torch.testing.assert_close(out, expected.float(), rtol=5e-7, atol=1e-37)


@triton.jit
def _dot(a, b, out, M: tl.constexpr, K: tl.constexpr, TURNED: tl.constexpr):
    rows, inner, columns = tl.arange(0, M)[:, None], tl.arange(0, K), tl.arange(0, 32)
    left = tl.load(a + (rows + inner * M if TURNED else rows * K + inner))
    right = tl.load(b + (inner[:, None] + columns * K if TURNED else inner[:, None] * 32 + columns))
    tl.store(out + rows * 32 + columns, tl.dot(left, right))


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "turned"),
    [
        (torch.bfloat16, 16, 32, False),
        (torch.bfloat16, 64, 16, False),
        (torch.float16, 64, 64, True),
        (torch.float32, 16, 16, False),
        (torch.float32, 64, 16, True),
        (torch.float8_e4m3fn, 64, 64, False),
        (torch.int8, 16, 32, True),
    ],
    ids=str,
)
def test_matrix_units(dtype, rows, depth, turned, generator):
    a, b = (torch.randint(-8, 8, x, generator=generator) for x in ((rows, depth), (depth, 32)))
    out = torch.empty(rows, 32, dtype=torch.int64)
    stored = [(x.T.contiguous() if turned else x).to(dtype) for x in (a, b)]
    assert "mma." in _dot[1,](*stored, out, rows, depth, turned).asm["ptx"]
    assert torch.equal(out, a @ b)


@triton.jit
def _count(x, sums, histograms, tickets, counter):
    places = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + places)
    tl.store(sums + places, tl.cumsum(values))
    tl.atomic_add(histograms + tl.arange(0, 32), tl.histogram(values, 32).to(tl.float32))
    tl.store(tickets + places, tl.atomic_add(counter + values, 1, sem="relaxed"))


def test_scans_and_atomics(generator):
    x = torch.randint(32, (3, 256), generator=generator, dtype=torch.int32)
    sums, tickets, histogram = torch.empty_like(x), torch.empty_like(x), torch.zeros(32)
    _count[3,](x, sums, histogram, tickets, torch.zeros(32, dtype=torch.int32))
    assert torch.equal(sums, x.cumsum(1))
    assert torch.equal(histogram, x.flatten().bincount())
    for value, count in enumerate(histogram.int()):
        assert sorted(tickets[x == value]) == list(range(count))
