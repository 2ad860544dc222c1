"""JSON numbers within a schema's bounds, in every notation."""

from __future__ import annotations

import decimal
import json
import math
import sys
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from core.engine.structured_output.builder import LarkBuilder
from core.engine.structured_output.charsets import digit_range, either

Number = int | float

ANY_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?"
ZERO = r"0(?:\.0+)?"
MANTISSA = r"[1-9](?:\.[0-9]{1,16})?[eE]"
"""One digit before the point, as every printer writes it, so the exponent gives the magnitude."""
REST = r"[0-9.eE+-]*"
EXACT = Fraction(2**53)
"""Floats hold every integer up to this."""
MAX_FRACTIONS = 1000
PRECISION = 40
"""A bound with more digits is rounded inwards."""


class Bounds(NamedTuple):
    """Each limit has a flag that says whether it is exclusive."""

    lower: list[tuple[Number, bool]]
    upper: list[tuple[Number, bool]]

    def allows(self, value: Number) -> bool:
        above = all(value > limit if strict else value >= limit for limit, strict in self.lower)
        return above and all(value < it if strict else value <= it for it, strict in self.upper)

    def excludes(self, other: Bounds) -> bool:
        return any(
            low > high or (low == high and (strict_low or strict_high))
            for low, strict_low in self.lower + other.lower
            for high, strict_high in self.upper + other.upper
        )

    def negated(self) -> Bounds:
        def flip(limits: list[tuple[Number, bool]]) -> list[tuple[Number, bool]]:
            return [(-limit, strict) for limit, strict in limits]

        return Bounds(flip(self.upper), flip(self.lower))


def exact(number: Number) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(repr(number)) if abs(number) < EXACT else Fraction(number)


def constant(value: Number) -> str:
    """A regex for the usual spellings of one number."""
    spellings = {json.dumps(value), format(Decimal(repr(value)), "f")}
    if value == int(value):
        spellings.add(str(int(value)))
    return either([each.replace(".", r"\.").replace("+", r"\+") for each in sorted(spellings)])


def numbers(builder: LarkBuilder, bounds: Bounds, integer: bool, steps: list[Number]) -> list[str]:
    """Alternatives for the numbers within `bounds` that are multiples of all `steps`."""
    if steps:
        return _multiples(builder, bounds, [*steps, *[1] * integer], integer)
    if not (integer or bounds.lower or bounds.upper):
        return [builder.regex(ANY_NUMBER)]
    options = [builder.regex("0" if integer else f"-?{ZERO}")] if bounds.allows(0) else []
    for sign, side in ("", bounds), ("-", bounds.negated()):
        low, high = _lowest_multiple(side, Fraction(1)), _highest_multiple(side, Fraction(1))
        low = _rounded(max(low or 1, 1), decimal.ROUND_CEILING)
        high = None if high is None else _rounded(high, decimal.ROUND_FLOOR)
        if high is None or low <= high:
            options.append(builder.regex(sign + _naturals(low, high)))
        if not integer and (reals := _positive_reals(builder, side)):
            options.append(builder.terminal(f"{builder.regex(sign)} {reals}"))
    return [builder.terminal(" | ".join(options))] if options else []


def _lowest_multiple(bounds: Bounds, step: Fraction) -> int | None:
    """The lowest multiple of `step` that the bounds allow, counted in steps."""
    counts = [(exact(limit) / step, strict) for limit, strict in bounds.lower]
    return max(
        (math.floor(n) + 1 if strict else math.ceil(n) for n, strict in counts), default=None
    )


def _highest_multiple(bounds: Bounds, step: Fraction) -> int | None:
    count = _lowest_multiple(bounds.negated(), step)
    return None if count is None else -count


def _rounded(number: int, rounding: str) -> int:
    return int(decimal.Context(PRECISION, rounding).create_decimal(number))


def _multiples(
    builder: LarkBuilder, bounds: Bounds, steps: list[Number], integer: bool
) -> list[str]:
    fractions = [exact(step) for step in steps]
    step = Fraction(
        math.lcm(*(each.numerator for each in fractions)),
        math.gcd(*(each.denominator for each in fractions)),
    )
    low, high = _lowest_multiple(bounds, step), _highest_multiple(bounds, step)
    if low is not None and high is not None and low > high:
        return []
    if step.numerator == 1 and (decimals := _decimals(step.denominator)):
        on_steps = builder.regex(rf"-?[0-9]+(?:\.{decimals})?")
        return [builder.all_of([each, on_steps]) for each in numbers(builder, bounds, integer, [])]
    # Lark's regexes cannot divide, so llguidance's own schemas do it, between inclusive bounds.
    schema: dict[str, object] = {"type": "integer" if step.denominator == 1 else "number"}
    for keyword, count in ("minimum", low), ("maximum", high), ("multipleOf", 1):
        if count is not None:
            schema[keyword] = float(max(-EXACT, min(count * step, EXACT)))
    number = builder.rule([f"%json {json.dumps(schema)}"])
    may_add_zeros = not integer and step.denominator == 1
    return [number, *([f"{number} " + builder.regex(r"\.0+")] if may_add_zeros else [])]


def _decimals(parts: int) -> str | None:
    """A regex for what follows the point in the multiples of one over `parts`, if that is short."""
    if str(parts).rstrip("0") == "1":
        return f"[0-9]{{0,{len(str(parts)) - 1}}}0*"
    if parts > MAX_FRACTIONS:
        return None
    return either([f"{Decimal(count) / parts:f}"[2:] for count in range(parts)]) + "0*"


def _naturals(low: int, high: int | None) -> str:
    """A regex for the integers from `low`, which is not negative, with no leading zero."""
    first, last = str(low), "" if high is None else str(high)
    if len(first) == len(last):
        return digit_range(first, last)
    options = [digit_range(first, "9" * len(first))]
    if high is None or len(last) > len(first) + 1:
        options.append(f"[1-9][0-9]{{{len(first)},{len(last) - 2 if last else ''}}}")
    return either([*options, *([digit_range("1".ljust(len(last), "0"), last)] if last else [])])


def _positive_reals(builder: LarkBuilder, bounds: Bounds) -> str | None:
    """A terminal for the numbers above zero whose nearest float is within `bounds`."""
    low = max((_float_above(*limit) for limit in bounds.lower), default=0.0)
    high = -max((_float_above(*limit) for limit in bounds.negated().lower), default=-math.inf)
    if high <= 0 or low > high or low == math.inf:
        return None
    terms = [builder.regex(r"[0-9]+[.eE]" + REST), builder.regex(_from_magnitude(-999))]
    if low > 0:
        terms.append(_above(builder, Decimal(repr(low)), strictly=False))
    if high < math.inf:
        terms.append(f"~{_above(builder, Decimal(repr(high)), strictly=True)}")
    return builder.all_of(terms)


def _float_above(limit: Number, strict: bool) -> float:
    """The lowest float that a lower bound allows."""
    nearest = float(max(-sys.float_info.max, min(limit, sys.float_info.max)))
    allowed = nearest > limit or (nearest == limit and not strict)
    return nearest if allowed else math.nextafter(nearest, math.inf)


def _above(builder: LarkBuilder, bound: Decimal, strictly: bool) -> str:
    """A positive number is larger if its magnitude is, or else if its digits sort later."""
    later = f"[0.]*[1-9]{REST}" if strictly else REST
    for digit in "".join(map(str, bound.as_tuple().digits)).rstrip("0")[::-1]:
        larger = [f"[{int(digit) + 1}-9]{REST}"] if digit != "9" else []
        later = either([*larger, rf"{digit}\.?{later}"])
    same, larger_magnitude = (builder.regex(_from_magnitude(bound.adjusted() + i)) for i in (0, 1))
    by_digits = builder.all_of([same, builder.regex(f"[0.]*{later}")])
    return builder.terminal(f"{larger_magnitude} | {by_digits}")


def _from_magnitude(power: int) -> str:
    """A regex for the numbers from ten to `power` on."""
    options = [
        rf"[1-9][0-9]{{{max(power, 0)},}}(?:\.[0-9]+)?",
        rf"{MANTISSA}\+?0?{_naturals(max(power, 0), 999)}",
    ]
    if power < 0:
        options += [rf"0\.0{{0,{-power - 1}}}[1-9][0-9]*", f"{MANTISSA}-0?{_naturals(1, -power)}"]
    return either(options)
