"""JSON Schema's combinators resolved: a schema becomes a list of shapes, any of which will do."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from core.engine.structured_output.distinct import identity
from core.engine.structured_output.limits import MAX_COMBINATIONS
from core.engine.structured_output.numbers import Bounds, Number
from core.engine.structured_output.schemas import (
    CLOSED,
    KEYWORDS,
    UNSUPPORTED,
    References,
    Schema,
    check_keywords,
)

Subschema = Schema | bool

KINDS = {
    "null": (),
    "boolean": (),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    "object": (
        "properties", "patternProperties", "additionalProperties", "propertyNames", "required",
        "minProperties", "maxProperties",
    ),
}  # fmt: skip
"""Each kind of JSON value, and the keywords that constrain only that kind."""
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
BEYOND_ANY_OUTPUT = 1 << 24
PROOF_DEPTH = 4
"""How far into two objects to look for the property that tells them apart."""


def kind_of(value: Any) -> str:
    kinds = {bool: "boolean", str: "string", list: "array", dict: "object", type(None): "null"}
    return kinds.get(type(value), "number")


def unenforceable(what: str) -> ValueError:
    return ValueError(
        f'{what} cannot be enforced; remove it, or put "x-guidance": {{"lenient": true}} at the '
        "top of the schema to ignore all such keywords"
    )


class Shape:
    """Schemas that one value must all satisfy, with no choice left among them."""

    def __init__(self, parts: Iterable[Schema]) -> None:
        self.parts = list({id(part): part for part in parts}.values())

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @functools.cached_property
    def kinds(self) -> list[str]:
        named = [{"number" if n == "integer" else n for n in names} for names in self._types()]
        if self.values is not None:
            named.append(set(map(kind_of, self.values.values())))
        return [kind for kind in KINDS if all(kind in names for names in named)]

    @property
    def is_integer(self) -> bool:
        return any("number" not in names for names in self._types())

    def _types(self) -> list[list[str]]:
        return [[names] if isinstance(names, str) else names for names in self.each("type")]

    @functools.cached_property
    def values(self) -> dict[bytes, Any] | None:
        """What `enum` and `const` leave, by identity; None without them."""
        lists = [*self.each("enum"), *([value] for value in self.each("const"))]
        sets = [{identity(value): value for value in values} for values in lists]
        return {k: v for k, v in sets[0].items() if all(k in s for s in sets)} if sets else None

    def values_of(self, kind: str) -> list[Any] | None:
        if self.values is None:
            return None
        return [value for value in self.values.values() if kind_of(value) == kind]

    def size(self, kind: str) -> tuple[int, int | None]:
        """The least and the most characters, items or properties."""
        least, most = self.each(f"min{SIZES[kind]}"), self.each(f"max{SIZES[kind]}")
        reachable = [limit for limit in most if limit < BEYOND_ANY_OUTPUT]
        return int(max(least, default=0)), int(min(reachable)) if reachable else None

    @property
    def bounds(self) -> Bounds:
        def limits(inclusive: str, exclusive: str) -> Iterator[tuple[Number, bool]]:
            for part in self.parts:
                if inclusive in part:  # In draft 4, the exclusive keyword is a flag on this one.
                    yield part[inclusive], part.get(exclusive) is True
                if not isinstance(part.get(exclusive, False), bool):
                    yield part[exclusive], True

        lower, upper = limits("minimum", "exclusiveMinimum"), limits("maximum", "exclusiveMaximum")
        return Bounds(list(lower), list(upper))

    @functools.cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(itertools.chain(*self.each("required")))

    @functools.cached_property
    def names(self) -> dict[str, None]:
        """The properties that are listed or required, in order."""
        return dict.fromkeys(itertools.chain(*self.each("properties"), self.required))

    def item(self, index: int) -> list[Subschema]:
        def of(part: Schema) -> Any:
            first, rest = part.get("prefixItems", []), part.get("items", True)
            if isinstance(rest, list):  # As draft 7 has it.
                first, rest = rest, part.get("additionalItems", True)
            return first[index] if index < len(first) else rest

        return [of(part) for part in self.parts]

    def member(self, name: str | None, matches: Callable[[str], bool]) -> list[Subschema]:
        """For the value of a property. `matches` says whether its name fits a pattern."""
        schemas = []
        for part in self.parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            own += [each for key, each in part.get("patternProperties", {}).items() if matches(key)]
            schemas += own or [part.get("additionalProperties", True)]
        return schemas


class Shapes:
    """Resolves the parts of one schema.

    Args:
        matches: Whether a pattern is found in a text.
    """

    def __init__(
        self, root: Schema, matches: Callable[[str, str], bool], lenient: bool, loose: bool
    ) -> None:
        self._references, self._matches = References(root), matches
        self._lenient, self._loose = lenient, lenient or loose
        self._known: dict[int, tuple[Schema, list[list[Schema]]]] = {}
        self._open: set[int] = set()
        self._cycles = self._work = 0

    def of(self, schemas: Iterable[Subschema]) -> list[Shape]:
        """The shapes of a value that satisfies all of `schemas`."""
        return list(map(Shape, self._product(map(self._alternatives, schemas))))

    def member(self, shape: Shape, name: str) -> list[Subschema]:
        return shape.member(name, lambda pattern: self._matches(pattern, name))

    def without_rivals(self, shape: Shape, kind: str) -> list[Shape]:
        """The values of one kind that also fail each schema which `not` or `oneOf` rules out."""
        choices: list[list[list[Schema]]] = [[shape.parts]]
        for rival in (each for schema in shape.each("not") for each in self.of([schema])):
            if self._excludes(shape, rival, kind, PROOF_DEPTH):
                continue
            own = {*KINDS[kind], "enum", "const", "not"}
            narrow = kind == "number" and rival.is_integer and not shape.is_integer
            if not narrow and all(own.isdisjoint(part) for part in rival.parts):
                return []
            absent = [name for name in rival.required if name not in shape.required]
            if kind == "object" and absent:  # Prefer a property that the shape does not list.
                absent = [name for name in absent if name not in shape.names][:1] or absent
                choices.append([[{"properties": {name: False}}] for name in absent])
            elif kind == "object" and all(own & p.keys() <= {"required"} for p in rival.parts):
                return []
            elif not self._lenient:
                raise unenforceable("a not, or a oneOf whose branches overlap (anyOf can),")
        return list(map(Shape, self._product(choices)))

    def _excludes(self, shape: Shape, rival: Shape, kind: str, depth: int) -> bool:
        """True only if no value of this kind that is written for `shape` satisfies `rival`."""
        self._spend(1)
        if kind not in rival.kinds:
            return True
        if shape.values is not None and rival.values is not None:
            return all(kind_of(shape.values[k]) != kind for k in shape.values.keys() & rival.values)
        if kind == "number":
            return shape.bounds.excludes(rival.bounds)
        if kind not in SIZES:
            return False
        (least, most), (fewest, longest) = shape.size(kind), rival.size(kind)
        if (most is not None and most < fewest) or (longest is not None and longest < least):
            return True
        pairs: Iterable[tuple[list[Subschema], list[Subschema]]] = []
        if kind == "array" and (least or fewest):
            pairs = [(shape.item(0), rival.item(0))]
        elif kind == "object":
            closed = shape.each(CLOSED) and not shape.each("patternProperties")
            if closed and rival.required.keys() - shape.names:
                return True
            names = shape.required | rival.required
            pairs = ((self.member(shape, name), self.member(rival, name)) for name in names)
        return depth > 0 and any(
            all(
                self._excludes(one, other, inner, depth - 1)
                for one, other in itertools.product(self.of(ours), self.of(theirs))
                for inner in one.kinds
            )
            for ours, theirs in pairs
        )

    def _alternatives(self, schema: Subschema) -> list[list[Schema]]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if id(schema) in self._known:
            return self._known[id(schema)][1]
        if id(schema) in self._open:  # It refers to itself for the very same value.
            self._cycles += 1
            return []
        check_keywords(schema)
        if (unknown := UNSUPPORTED & schema.keys()) and not self._lenient:
            raise unenforceable(f"the schema's {min(unknown)}")
        self._open.add(id(schema))
        cycles = self._cycles
        alternatives = self._product(self._factors(schema))
        self._open.remove(id(schema))
        if cycles == self._cycles:
            self._known[id(schema)] = schema, alternatives
        return alternatives

    def _factors(self, schema: Schema) -> Iterator[list[list[Schema]]]:
        """In the schema's order, which becomes that of the properties."""
        for keyword, value in schema.items():
            if keyword == "properties":
                yield [[schema]]
            elif keyword == "$ref":
                yield self._alternatives(self._references.target(schema))
            elif keyword == "allOf":
                yield from map(self._alternatives, value)
            elif keyword in ("anyOf", "oneOf"):
                yield self._union(schema, value, keyword == "oneOf" and not self._loose)
        if (KEYWORDS.keys() & schema.keys()) - COMBINATORS:
            yield [[schema]]

    def _union(
        self, schema: Schema, branches: list[Subschema], exclusive: bool
    ) -> list[list[Schema]]:
        tag: list[Schema] = []
        match schema:
            case {"discriminator": {"propertyName": str(name)}}:
                # OpenAPI and pydantic require the discriminator, even if it has a default.
                tag = [{"required": [name]}]
        options = [[[*parts, *tag] for parts in self._alternatives(each)] for each in branches]
        if not exclusive or _differ_in_a_constant(options):
            return list(itertools.chain(*options))
        self._spend(len(branches) ** 2)
        rivals = [{"not": branch} for branch in branches]
        return [
            [*parts, *rivals[:index], *rivals[index + 1 :]]
            for index, own in enumerate(options)
            for parts in own
        ]

    def _product(self, factors: Iterable[list[list[Schema]]]) -> list[list[Schema]]:
        products: list[list[Schema]] = [[]]
        for factor in factors:
            self._spend(len(products) * len(factor))
            products = [Shape(parts + more).parts for parts in products for more in factor]
        return products

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_COMBINATIONS:
            raise ValueError(
                f"the schema's parts combine in more than {MAX_COMBINATIONS:,} ways; "
                "use fewer anyOf, oneOf and allOf on one value"
            )


def _differ_in_a_constant(branches: list[list[list[Schema]]]) -> bool:
    """True for a tagged union or an enum with titles, which may have thousands of branches."""
    shapes = [(index, Shape(parts)) for index, own in enumerate(branches) for parts in own]

    def tag(shape: Shape, name: str) -> Shape:
        listed = [each.get(name) for each in shape.each("properties")]
        parts = [each for each in listed if isinstance(each, dict) and name in shape.required]
        for part in parts:
            check_keywords(part)
        return Shape(parts if shape.kinds == ["object"] else [])

    def differ_in(name: str | None) -> bool:
        branch_of: dict[bytes, int] = {}
        for index, shape in shapes:
            values = (shape if name is None else tag(shape, name)).values
            if values is None or any(branch_of.setdefault(v, index) != index for v in values):
                return False
        return True

    return differ_in(None) or any(map(differ_in, shapes[0][1].required))
