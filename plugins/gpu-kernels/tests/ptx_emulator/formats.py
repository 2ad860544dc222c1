"""PTX's types as numpy's, and the floats that numpy lacks."""

import numpy as np

WARP = 32
NAN = np.uint32(0x7FFF_FFFF).view(np.float32)
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "tf32": np.uint32,
    "f16": np.uint16,
    "bf16": np.uint16,
    "f16x2": np.uint32,
    "bf16x2": np.uint32,
    "e4m3": np.uint8,
    "e5m2": np.uint8,
    "e4m3x2": np.uint16,
    "e5m2x2": np.uint16,
}
DTYPES = (
    {"pred": np.dtype(bool), "s16x2": UNSIGNED[4], "u16x2": UNSIGNED[4]}
    | {name: np.dtype(dtype) for name, dtype in FLOATS.items()}
    | {f"{kind}{8 * size}": dtype for size, dtype in UNSIGNED.items() for kind in "bu"}
    | {f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED}
)


def _e4m3():
    exponent, fraction = np.divmod(np.arange(128), 8)
    values = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


BYTE_FLOATS = {
    "e4m3": _e4m3(),
    "e5m2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}


def widen(x, kind):
    """The numbers that the bits stand for. A packed type gives twice as many."""
    match kind.removesuffix("x2"):
        case "bf16":
            return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        case "f16":
            return x.view(np.float16).astype(np.float32)
        case "tf32":
            return (x & 0xFFFFE000).view(np.float32)
        case "e4m3" | "e5m2" as name:
            return BYTE_FLOATS[name][x.view(np.uint8)]
    return x.view(DTYPES[kind])


def narrow(x, kind, rounding="rn"):
    """The inverse of `widen`. Floats of one byte saturate, as PTX requires."""
    match kind.removesuffix("x2"):
        case "bf16":
            bits = _rounded_to_odd(x).view(np.uint32)
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            bits = np.where(np.isnan(x), 0x7FFF, bits).astype(np.uint16)
        case "f16":
            bits = np.where(np.isnan(x), 0x7FFF, x.astype(np.float16).view(np.uint16))
        case "e4m3" | "e5m2" as name:
            bits = _byte_float(x, BYTE_FLOATS[name][:128])
        case _:
            nearest = canonical(x.astype(DTYPES[kind], copy=False))
            return nearest if rounding == "rn" else _directed(nearest, x, rounding)
    if rounding != "rn":
        near = widen(bits, kind)
        past = {"rz": abs(near) > abs(x), "rm": near > x, "rp": near < x}[rounding]
        bits = np.where(past, np.where(abs(near) > abs(x), bits - 1, bits + 1), bits)
    return bits.view(DTYPES[kind])


def canonical(x):
    """A GPU makes only one NaN in float32. The host's have either sign, and keep their payloads."""
    return np.where(x == x, x, NAN) if x.dtype == np.float32 else x


def flush(x):
    return np.where(abs(x) < np.float32(2.0**-126), x * 0, x)


def _directed(nearest, exact, rounding):
    if rounding == "rz":
        return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, 0), nearest)
    past, end = (nearest > exact, -np.inf) if rounding == "rm" else (nearest < exact, np.inf)
    return np.where(past, np.nextafter(nearest, end), nearest)


def _rounded_to_odd(x):
    """A float32 that rounds on to fewer bits as `x` itself would."""
    if x.dtype == np.float32:
        return x
    chopped = narrow(x, "f32", "rz")
    return (chopped.view(np.uint32) | (chopped != x)).view(np.float32)


def _byte_float(x, values):
    finite = values[np.isfinite(values)]
    ties = (finite[1:] + finite[:-1]) / 2
    down, up = (np.searchsorted(ties, abs(x), side) for side in ("left", "right"))
    codes = np.where(down % 2, up, down) | np.signbit(x) << 7
    return np.where(np.isnan(x), 0x7F, codes).astype(np.uint8)
