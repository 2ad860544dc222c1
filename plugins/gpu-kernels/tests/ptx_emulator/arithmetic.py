"""Arithmetic, comparisons and conversions, in which each thread is on its own."""

import numpy as np

from ptx_emulator.decoding import defines, elements
from ptx_emulator.formats import DTYPES, FLOATS, canonical, flush, narrow, widen

ROUNDINGS = "rn", "rz", "rm", "rp"
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
OF_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
OF_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "copysign": lambda sign, x: np.copysign(x, sign),
}
OF_SIGNS = "neg", "abs", "copysign"
ORDERED = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
COMPARISONS = (
    ORDERED
    | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
    | {
        name: lambda a, b, opposite=ORDERED[other]: ~opposite(a, b)
        for name, other in (OPPOSITES | {"nan": "num"}).items()
    }
)


@defines(
    " ".join({*OF_INTEGERS, *OF_FLOATS, "mad", "addc", "subc", "madc"}),
    "rn rz rm rp ftz sat approx full NaN lo hi wide cc relu",
)
def arithmetic(d):
    if d.type in FLOATS:
        return _of_floats(d)
    d.require("sat" not in d)
    if "cc" in d or d.name in ("addc", "subc", "madc"):
        return _with_carry(d)
    if d.type.endswith("x2") or "relu" in d:
        function, lane = OF_INTEGERS[d.name], DTYPES[d.type.removesuffix("x2")]
        least = 0 if "relu" in d else np.iinfo(lane).min
        return d.elementwise(
            lambda a, b: np.maximum(function(a.view(lane), b.view(lane)), least).view(a.dtype)
        )
    if d.name not in ("mul", "mad"):
        return d.elementwise(OF_INTEGERS[d.name])
    result = f"{d.type[0]}{2 * int(d.type[1:])}" if "wide" in d else d.type
    product = _product(d, DTYPES[result])
    if d.name == "mul":
        return d.elementwise(product, result)
    return d.elementwise(lambda a, b, c: product(a, b) + c, result, [d.type, d.type, result])


def _of_floats(d):
    d.require(d.name in OF_FLOATS and "relu" not in d)
    function, kind, rounding = OF_FLOATS[d.name], d.type, d.among(ROUNDINGS, "rn")
    if d.name in ("min", "max"):
        function = _with_signed_zeros(OF_INTEGERS[d.name] if "NaN" in d else function)
    if kind == "f32" and d.name != "fma" and d.modifiers in ((), ("rn",), ("full",)):
        return d.elementwise(function if d.name in OF_SIGNS else lambda *x: canonical(function(*x)))
    d.require("ftz" not in d or not kind.startswith("f16"))
    wide = np.longdouble if kind == "f64" else np.float64
    flushes, saturates = "ftz" in d and kind != "f64", "sat" in d

    def compute(*operands):
        numbers = [widen(x, kind) for x in operands]
        result = function(*(x.astype(wide) for x in (map(flush, numbers) if flushes else numbers)))
        result = _saturated(result) if saturates else result
        return narrow(flush(result) if flushes else result, kind, rounding)

    return d.elementwise(compute)


def _with_signed_zeros(extreme):
    """PTX puts -0 below +0, where numpy gives whichever comes first."""

    def function(a, b):
        sign = extreme(np.copysign(1, a), np.copysign(1, b))
        return np.where(a == b, np.copysign(a, sign), extreme(a, b))

    return function


def _saturated(x):
    return np.fmin(np.fmax(x, 0), 1)


def _product(d, dtype):
    if "hi" not in d:
        return lambda a, b: np.multiply(a, b, dtype=dtype)
    bits = 8 * dtype.itemsize
    if bits < 64:
        return lambda a, b: (np.multiply(a, b, dtype=f"{dtype.kind}8") >> bits).astype(dtype)

    def high(a, b):
        (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
        middle = a1 * b0 + ((a0 * b0).view(np.uint64) >> 32).view(dtype)
        return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xFFFFFFFF)) >> 32)

    return high


def _with_carry(d):
    unsigned = DTYPES[f"u{d.type[1:]}"]
    write, product = d.writer(d.operands[0], d.type), _product(d, DTYPES[d.type])
    readers = [d.reader(operand, d.type) for operand in d.operands[1:]]

    def step(threads):
        *factors, b = (read(threads) for read in readers)
        a, b = (product(*factors) if factors[1:] else factors[0]).view(unsigned), b.view(unsigned)
        carry = threads.carry & d.name.endswith("c")
        result = a - b - carry if d.name.startswith("sub") else a + b + carry
        wrapped = result > a if d.name.startswith("sub") else result < a
        if "cc" in d:
            threads.carry = np.where(threads.active, wrapped | carry & (result == a), threads.carry)
        write(threads, result)

    return step


@defines("setp", " ".join([*COMPARISONS, *LOGIC, "ftz"]))
def compare(d):
    kind, comparison, combine = d.type, COMPARISONS[d.modifiers[0]], LOGIC.get(d.among(LOGIC))
    writers = [d.writer(target, "pred") for target in elements(d.operands[0])]
    readers = [d.reader(operand, kind) for operand in d.operands[1:3]]
    other = combine and d.reader(d.operands[3], "pred")
    if "f16" not in kind and len(writers) == len(d.modifiers) == 1:
        return d.elementwise(comparison, "pred")

    def step(threads):
        numbers = [widen(read(threads), kind) for read in readers]
        found = comparison(*(map(flush, numbers) if "ftz" in d else numbers))
        results = (found[0::2], found[1::2]) if kind.endswith("x2") else (found, ~found)
        for write, result in zip(writers, results, strict=False):
            write(threads, combine(result, other(threads)) if combine else result)

    return step


@defines("selp")
def select(d):
    return d.elementwise(lambda a, b, first: np.where(first, a, b), None, [d.type, d.type, "pred"])


@defines("cvt", " ".join([*ROUNDINGS, *TO_INTEGER, "rna ftz sat satfinite"]))
def convert(d):
    d.require(len(d.types) == 2)
    target, source = d.types
    dtype, rounding = DTYPES[target], d.among(ROUNDINGS, "rn")
    d.require(("satfinite" in d) == target.startswith("e") and ("rna" in d) == (target == "tf32"))
    if target == "tf32":
        return d.elementwise(lambda x: x.view(dtype) + 0x1000 & 0xFFFFE000, target, [source])
    if target not in FLOATS and source not in FLOATS:
        d.require("sat" not in d)
        return d.elementwise(lambda x: x.astype(dtype), target, [source])
    to_integer, flushes, saturates = TO_INTEGER.get(d.among(TO_INTEGER)), "ftz" in d, "sat" in d

    def compute(*operands):
        x = np.stack(operands[::-1], 1).ravel() if operands[1:] else operands[0]
        x = widen(x, source) if source in FLOATS else x.astype(np.longdouble)
        x = flush(x) if flushes else x
        x = to_integer(x) if to_integer else x
        if target in FLOATS:
            return narrow(_saturated(x) if saturates else x, target, rounding)
        limits, x = np.iinfo(dtype), x.astype(np.longdouble)
        return np.where(np.isnan(x), 0, x).clip(limits.min, limits.max).astype(dtype)

    return d.elementwise(compute, target, [source] * len(d.operands[1:]))
