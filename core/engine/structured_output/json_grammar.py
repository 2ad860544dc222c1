"""From a JSON schema to a Lark grammar.

llguidance's own schema compiler rejects some valid escapes and exponents, which distorts a
model's output, and it lets keys repeat.
"""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from core.engine.structured_output import charsets, numbers, patterns
from core.engine.structured_output.builder import NEVER, LarkBuilder, counted
from core.engine.structured_output.charsets import ALL
from core.engine.structured_output.formats import ANNOTATIONS, FORMATS
from core.engine.structured_output.schemas import CLOSED, OWNER, Schema
from core.engine.structured_output.shapes import Shape, Shapes, Subschema, unenforceable
from core.engine.structured_output.vocabulary import DISTINCT


def json_grammar(schema: Schema) -> str:
    """`schema` is what `json_expression` wrote, with its options under "x-guidance"."""
    try:
        if (lark := _Compiler(schema).lark()) is not None:
            return lark
        cause = (
            "no value can satisfy the schema; check its bounds, its patterns, and that no required "
            "part contains itself"
        )
    except RecursionError:
        cause = "its chain of rules or references is too long; simplify it"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"in {schema[OWNER]}, {cause}" if OWNER in schema else cause)


class _Compiler:
    def __init__(self, root: Schema) -> None:
        options = root["x-guidance"]
        self._root, self._lenient = root, bool(options.get("lenient"))
        self._builder = builder = LarkBuilder()
        coerce_one_of = bool(options.get("coerce_one_of"))
        self._shapes = Shapes(root, self._matches, self._lenient, coerce_one_of)
        self._rules: dict[tuple[int, ...], tuple[Shape, str]] = {}
        """Each shape's rule, by the ids of its parts, which the entry keeps alive."""
        self._pending: list[tuple[Shape, str]] = []

        blank = options.get("whitespace_pattern")
        if blank is None and options.get("whitespace_flexible", True):
            blank = r"[ \t\r\n]+"
        space = f"(?:{patterns.whole_text_regex(blank)})?" if blank else ""
        self._comma, self._colon = (builder.regex(f"{space}{sign}{space}") for sign in ",:")
        self._space, self._quote = space, builder.regex('"')
        self._usual_text = builder.regex(charsets.json_regex(ALL) + "*")

    def lark(self) -> str | None:
        start = self._value([self._root])
        while self._pending:
            shape, name = self._pending.pop()
            self._builder.define(name, self._alternatives(shape))
        return self._builder.lark(start)

    def _value(self, schemas: list[Subschema]) -> str:
        names = []
        for shape in self._shapes.of(schemas):
            key = tuple(map(id, shape.parts))
            if key not in self._rules:
                self._rules[key] = shape, self._builder.declare()
                self._pending.append(self._rules[key])
            names.append(self._rules[key][1])
        return self._builder.rule(names)

    def _alternatives(self, whole: Shape) -> Iterator[str]:
        for kind in whole.kinds:
            for shape in self._shapes.without_rivals(whole, kind):
                yield from self._of_kind(shape, kind, shape.values_of(kind))

    def _of_kind(self, shape: Shape, kind: str, values: list[Any] | None) -> list[str]:
        if kind == "number":
            return self._numbers(shape, values)
        if kind == "string":
            return [self._strings(shape, values)]
        if kind in ("null", "boolean"):
            words = values or ([None] if kind == "null" else [True, False])
            return [self._builder.regex("|".join(map(json.dumps, words)))]
        write = self._array if kind == "array" else self._object
        if values is None:
            return [write(shape)]
        return [write(Shape([_spelled_out(value), *shape.parts])) for value in values]

    def _numbers(self, shape: Shape, values: list[Any] | None) -> list[str]:
        bounds, steps = shape.bounds, shape.each("multipleOf")
        if values is None:
            return numbers.numbers(self._builder, bounds, shape.is_integer, steps)
        steps += [1] * shape.is_integer
        regexes = [
            numbers.constant(value)
            for value in values
            if bounds.allows(value)
            and not any(numbers.exact(value) % numbers.exact(step) for step in steps)
        ]
        return [self._builder.regex("|".join(regexes))] if regexes else []

    def _strings(self, shape: Shape, values: list[Any] | None) -> str:
        """A terminal, or `NEVER`."""
        builder, (least, most) = self._builder, shape.size("string")
        if most is not None and least > most:
            return NEVER
        searches = shape.each("pattern")
        for name in shape.each("format"):
            if name in FORMATS:
                searches.append(f"^(?:{FORMATS[name]})$")
            elif name not in ANNOTATIONS and not self._lenient:
                raise unenforceable(f"the schema's format {name!r:.100}")
        terms = [patterns.search_terminal(builder, search) for search in searches]
        if values is not None:
            fitting = [v for v in values if least <= len(v) and (most is None or len(v) <= most)]
            if not fitting:
                return NEVER
            terms.append(builder.regex("|".join(map(charsets.json_text, fitting))))
        elif least or most is not None or not terms:
            terms.append(builder.regex(charsets.json_regex(ALL, ALL) + counted(least, most)))
        string = self._quoted(builder.all_of(terms))
        return string if not searches or builder.is_inhabited(string) else NEVER

    def _quoted(self, inside: str) -> str:
        return self._builder.terminal(f"{self._quote} {inside} {self._quote}")

    def _literal(self, text: str) -> str:
        return self._builder.regex(f'"{charsets.json_text(text)}"')

    def _search(self, pattern: str, wide: bool = False) -> str:
        return self._quoted(patterns.search_terminal(self._builder, pattern, wide))

    def _overlap(self, *terminals: str) -> bool:
        return self._builder.is_inhabited(self._builder.all_of(terminals))

    def _matches(self, pattern: str, text: str) -> bool:
        return self._overlap(self._literal(text), self._search(pattern, wide=True))

    def _array(self, shape: Shape) -> str:
        builder, comma, (least, most) = self._builder, self._comma, shape.size("array")
        if most is not None and least > most:
            return NEVER
        tuples = [each for key in ("prefixItems", "items") for each in shape.each(key)]
        fixed = max([1, *(len(each) for each in tuples if isinstance(each, list))])
        fixed = fixed if most is None else min(fixed, most)
        more = f"{comma} {self._value(shape.item(fixed))}"
        rest = builder.repeat(more, max(least - fixed, 0), None if most is None else most - fixed)
        for index in reversed(range(1, fixed)):
            rest = f"{comma} {self._value(shape.item(index))} {rest}"
            rest = rest if index < least else builder.rule([rest, ""])
        items = [f"{self._value(shape.item(0))} {rest}"] if fixed else []
        return self._bracketed("[]", items, not least, any(shape.each("uniqueItems")))

    def _object(self, shape: Shape) -> str:
        builder, comma, (least, most) = self._builder, self._comma, shape.size("object")
        allowed = self._property_names(shape)
        if allowed == [NEVER]:
            return self._bracketed("{}", [], not (least or shape.required), False)
        members = []
        for name in shape.names:
            key = self._literal(name)
            value = self._value(self._shapes.member(shape, name))
            is_allowed = not allowed or self._overlap(key, *allowed)
            member = builder.rule([f"{key} {self._colon} {value}"]) if is_allowed else NEVER
            members.append((member, name in shape.required))
        extras = list(self._unlisted_members(shape, allowed))
        extra = builder.rule(extras)

        options = []
        cap = len(members) if most is not None else max(least, 1)
        for count, listed in self._runs(members, cap).items():
            fewest, room = max(least - count, 0), None if most is None else most - count
            if room is not None and room < fewest:
                continue
            if count:
                options.append(f"{listed} {builder.repeat(f'{comma} {extra}', fewest, room)}")
            elif room != 0:
                others = builder.repeat(f"{comma} {extra}", max(fewest - 1, 0), room and room - 1)
                options.append(f"{extra} {others}")
        return self._bracketed("{}", options, not (least or shape.required), bool(extras))

    def _runs(self, members: list[tuple[str, bool]], cap: int) -> dict[int, str]:
        """Rules for the required members and any others, in order, by how many, up to `cap`.

        Splits in halves, since llguidance recurses along a chain of rules.
        """
        if not members:
            return {0: ""}
        if len(members) == 1:
            ((member, required),) = members
            return {1: member} if required else {1: member, 0: ""}
        middle, options = len(members) // 2, defaultdict(list)
        halves = self._runs(members[:middle], cap), self._runs(members[middle:], cap)
        for (before, first), (after, second) in itertools.product(*(h.items() for h in halves)):
            joined = f"{first} {self._comma} {second}" if before and after else first + second
            options[min(before + after, cap)].append(joined)
        return {count: self._builder.rule(each) if count else "" for count, each in options.items()}

    def _property_names(self, shape: Shape) -> list[str]:
        """The terminal that `propertyNames` holds every key to, if there is any."""
        if not (schemas := shape.each("propertyNames")):
            return []
        terminals = [
            self._strings(each, each.values_of("string"))
            for whole in self._shapes.of(schemas)
            if "string" in whole.kinds
            for each in self._shapes.without_rivals(whole, "string")
        ]
        terminals = [each for each in terminals if each != NEVER]
        return [self._builder.terminal(" | ".join(terminals)) if terminals else NEVER]

    def _unlisted_members(self, shape: Shape, allowed: list[str]) -> Iterator[str]:
        """One key terminal for each combination of `patternProperties` that a name can match."""
        builder, closed = self._builder, bool(shape.each(CLOSED))
        searches = list(dict.fromkeys(itertools.chain(*shape.each("patternProperties"))))
        if not searches and (closed or False in shape.each("additionalProperties")):
            return
        keys = allowed or [self._strings(Shape([]), None)]
        if shape.names or searches:  # A negation covers only the usual spellings of a name.
            keys = [self._quoted(self._usual_text), *allowed]
        if shape.names:
            keys.append("~" + builder.terminal(" | ".join(map(self._literal, shape.names))))
        regions: list[tuple[list[str], set[str]]] = [(keys, set())]
        for search in searches:
            inside, outside = self._search(search), f"~{self._search(search, wide=True)}"
            regions = [
                region
                for terms, found in regions
                for region in [([*terms, inside], found | {search}), ([*terms, outside], found)]
                if self._overlap(*region[0])
            ]
        for terms, found in regions:
            if (found or not closed) and (not allowed or self._overlap(*terms)):
                value = self._value(shape.member(None, found.__contains__))
                yield f"{builder.all_of(terms)} {self._colon} {value}"

    def _bracketed(self, brackets: str, insides: list[str], empty: bool, distinct: bool) -> str:
        """With `distinct`, the mark that `DistinctMembers` asks for may follow the opener."""
        builder, left, right = self._builder, brackets[0], brackets[1]
        opener = builder.regex(rf"\{left}{self._space}")
        closer = builder.regex(rf"{self._space}\{right}")
        options = [f"{opener} {inside} {closer}" for inside in insides]
        if empty:
            options.append(opener + " " + builder.regex("\\" + right))
        whole = builder.rule(options)
        return builder.rule([whole, f"{opener} {DISTINCT} {whole}"]) if distinct else whole


def _spelled_out(value: list[Any] | dict[str, Any]) -> Schema:
    """A schema that only `value` satisfies, with no `const` at its top."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": member} for name, member in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
