"""JSON schemas, judged by jsonschema and by pydantic: no invalid text, and no valid one barred."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import sys
import typing

import jsonschema
import pydantic
import pytest

from tests.structured_output import random_schemas
from tests.structured_output.walking import accepts, start, walk


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), f"A key repeats in {pairs}"
    return dict(pairs)


def spellings(value):
    """As Python writes it, with and without escapes, and as PHP does."""
    yield json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    yield json.dumps(value)
    yield json.dumps(value, indent=1).replace("/", "\\/")


def check_random_schema(seed, counts):
    rng = random.Random(seed)
    schema, make = random_schemas.part(rng, 2)
    validator = jsonschema.Draft202012Validator(schema)
    values = [value for value in (make() for _ in range(12)) if validator.is_valid(value)]
    try:
        start(json=schema)
    except ValueError as error:
        assert "oneOf" in str(error) or ("no value" in str(error) and not values), (seed, schema)
        return
    for value in values[:4]:
        for text in spellings(value):
            assert accepts(text, json=schema), (seed, schema, text)
        counts["accepted"] += 1
    for text in filter(None, (walk(rng, json=schema, whitespace_pattern=" ") for _ in range(4))):
        value = json.loads(text, object_pairs_hook=without_repeats)
        assert validator.is_valid(value), (seed, schema, text)
        counts["written"] += 1


def test_random_schemas_give_only_valid_values_and_accept_every_one():
    counts = collections.Counter()
    for seed in range(80):
        check_random_schema(seed, counts)
    assert min(counts["accepted"], counts["written"]) > 150


def test_every_pair_of_bounds_in_every_notation():
    rng, limits = random.Random(0), [-1, -0.5, 0, 0.001, 0.5, 1, 25, sys.float_info.max]
    texts = """-1 -1.0 -0.75 -0.5 -0.50 -1e-05 -0 -0.0 0 0.0 1e-05 1E-3 0.001 0.0011 0.5 5e-01
        0.50001 0.999 1 1.0 1.5 9 24.9 25 2.5e+1 26 1e308 1.7976931348623157e+308""".split()  # noqa: SIM905
    for low, high in ((a, b) for a in limits for b in limits if a < b):
        keywords = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": "number", **dict(zip(keywords, (low, high), strict=True))}
        valid = jsonschema.Draft202012Validator(schema).is_valid
        assert [t for t in texts if accepts(t, json=schema)] == [
            t for t in texts if valid(json.loads(t))
        ]
    assert not accepts("0.49999999999999999999", json={"exclusiveMaximum": 0.5})  # It reads as 0.5.
    assert not accepts("1e-999", json={"exclusiveMinimum": 0})


class Colour(enum.Enum):
    RED = "rouge foncé"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: typing.Literal["cat"]
    friends: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: typing.Literal["dog"]


def field(kind, **rules):
    return typing.Annotated[kind, pydantic.Field(**rules)]


EVERYDAY = {
    "set": (set[str], {"a", "b"}),
    "set of an enum": (frozenset[Colour], frozenset(Colour)),
    "set of tuples": (set[tuple[bool, bool]], {(True, False), (False, False)}),
    "literal keys": (dict[typing.Literal["a", "b"], int], {"b": 1, "a": 2}),
    "enum keys": (dict[Colour, bool], {Colour.RED: True}),
    "uuid4": (pydantic.UUID4, "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"),
    "path": (pathlib.Path, "/a/é"),
    "bytes": (bytes, b"ab"),
    "secret": (pydantic.SecretStr, "a"),
    "date": (datetime.date, "2024-02-29"),
    "datetime": (datetime.datetime, "2024-01-31T23:59:59.5+01:00"),
    "time": (datetime.time, "12:00:00Z"),
    "timedelta": (datetime.timedelta, "P1DT2.5S"),
    "decimal": (decimal.Decimal, "-1.50"),
    "money": (field(decimal.Decimal, max_digits=5, decimal_places=2), "123.45"),
    "fraction": (fractions.Fraction, "1/3"),
    "address": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "interface": (ipaddress.IPv4Interface, "192.0.2.1/24"),
    "rate": (field(float, gt=0, le=1), 2.5e-05),
    "int64": (field(int, ge=-(2**63), le=2**63 - 1), 2**63 - 1),
    "name": (field(str, pattern=r"^\p{Lu}\p{Ll}+$"), "Émile"),
    "union": (
        field(Cat | Dog, discriminator="kind"),
        {"kind": "cat", "friends": [{"kind": "cat"}]},
    ),
}
SYNTAX_ONLY = {"timedelta", "money", "decimal", "fraction"}
"""pydantic also limits their size, which their schemas do not say."""


@pytest.mark.parametrize("name", EVERYDAY)
def test_pydantics_everyday_types(name):
    kind, example = EVERYDAY[name]
    adapter, rng = pydantic.TypeAdapter(kind), random.Random(0)
    schema = adapter.json_schema()
    value = json.loads(adapter.dump_json(adapter.validate_python(example)))
    assert all(accepts(text, json=schema) for text in spellings(value))
    texts = list(filter(None, (walk(rng, json=schema) for _ in range(8))))
    assert texts
    for text in texts:
        if name != "name":  # Python's own regexes lack \p.
            jsonschema.validate(json.loads(text, object_pairs_hook=without_repeats), schema)
        if name not in SYNTAX_ONLY:
            adapter.validate_json(text)


def test_the_tag_of_a_union_is_written_though_it_has_a_default():
    kinds = [
        pydantic.create_model(name, kind=(typing.Literal[name], name), fins=(bool, ...))
        for name in ("cod", "tuna")
    ]
    adapter = pydantic.TypeAdapter(field(kinds[0] | kinds[1], discriminator="kind"))
    rng, schema = random.Random(0), adapter.json_schema()
    assert {type(adapter.validate_json(walk(rng, json=schema))) for _ in range(12)} == set(kinds)


def test_a_tag_that_two_branches_share_does_not_tell_them_apart():
    with pytest.raises(ValueError, match="branches overlap"):
        start(json={"oneOf": [holding(a={"enum": [1, 2]}), holding(a={"enum": [2, 3]})]})


def test_a_class_that_validators_read_differently_is_refused():
    with pytest.raises(ValueError, match="validators disagree"):
        start(json={"pattern": "^[a-z&&[^b]]$"})


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


FLAGS = {"patternProperties": {"^[ab]$": {"type": "boolean"}}, "additionalProperties": False}
EITHER = {"type": "object", "properties": {"a": {}, "b": {}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"name": "verdict", "schema": {"type": "boolean"}}, ["true"], ["1"]),
        (FLAGS | {"minProperties": 2}, ['{"b":true,"a":true}'], ['{"a":true,"a":true}']),
        (
            {"type": "object"},
            ['{"a":{"a":1},"b":1}'],
            ['{"a":1,"\\u0061":1}', '{"a":{"b":1,"b":1}}'],
        ),
        (
            holding(a={"type": "null"}) | {"additionalProperties": True},
            [],
            ['{"a":null,"\\u0061":1}'],
        ),
        (
            {"uniqueItems": True},
            ["[1,10,true]", '[[1,1],{"a":1},{"a":2}]', '["a,","a"]'],
            ["[1,1.0]", '["é","\\u00E9"]', '[{"a":1,"b":1},{"b":1, "a":1}]', "[[1],[ 1]]"],
        ),
        ({"uniqueItems": False}, ["[1,1]"], []),
        (
            {"oneOf": [holding(city={"type": "string"}), holding(zip={"type": "integer"})]},
            ['{"zip":1}', '{"city":""}'],
            ['{"city":"","zip":1}'],
        ),
        (
            EITHER | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a":1}', '{"b":1}'],
            ["{}", '{"a":1,"b":1}'],
        ),
        ({"oneOf": [{"const": n, "title": "A"} for n in range(2000)]}, ["1999"], ["2000"]),
        (
            {"oneOf": [holding(kind={"const": n}) for n in range(300)]},
            ['{"kind":299}'],
            ['{"kind":300}', "{}"],
        ),
        (
            {"properties": {"a": {"required": True}, "b": {"required": False}}},
            ['{"a":1}'],
            ["{}", '{"b":1}'],
        ),
        ({"pattern": "^[+-\\d]+$"}, ['"+1-"'], ['"."', '","']),
        ({"multipleOf": 0.01, "minimum": 0}, ["12.5", "3", "0.070"], ["0.001", "-1"]),
        ({"multipleOf": 0.25}, ["-1.5", "2.0", "0.750"], ["0.2", "1.55"]),
        ({"multipleOf": 3, "exclusiveMinimum": 0}, ["3", "12.0"], ["0", "10", "3.5"]),
        ({"not": {"type": "null"}}, ["1"], ["null"]),
        ({"minimum": 0, "exclusiveMinimum": True}, ["0.1"], ["0"]),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[1,1]"]),
        ({"maxItems": 2**31, "maxLength": 2**53}, ["[1]", '"a"'], []),
        ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", "type": "null"}}}, ["null"], ["1"]),
        (
            {"$id": "urn:a", "items": {"$id": "urn:b", "$ref": "#/$defs/n", "$defs": {"n": False}}},
            ["[]"],
            ["[1]"],
        ),
        ({"type": "string", "maxLength": 1}, ['"\\ud83c\\udf55"', '"\\/"'], ['"\\ud83c"', '"ab"']),
        ({"format": "date"}, ['"2000-02-29"'], ['"1900-02-29"', '"2023-04-31"']),
        ({"format": "uri"}, ['"https:\\/\\/a.example/b?c=%20#d"'], ['"a b:c"', '"//a"']),
        ({"if": {}, "format": "colour", "x-guidance": {"lenient": True}}, ['"a"'], []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_schema_allows(schema, good, bad):
    assert [text for text in good + bad if accepts(text, json=schema)] == good


@pytest.mark.parametrize(
    "schema",
    [
        holding(a={"type": "boolean"})
        | FLAGS
        | {"patternProperties": {"^a$": {"type": "boolean"}}},
        {"type": "object", **FLAGS},
        {"type": "array", "items": {"enum": ["a", "ab", "b"]}, "uniqueItems": True},
        {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 11},
            "uniqueItems": True,
        },
        {"type": "array", "items": {"type": "number"}, "uniqueItems": True},
        {"type": "array", "items": holding(a={"type": "boolean"}), "uniqueItems": True},
    ],
)
def test_a_text_is_never_led_to_where_only_a_repeat_is_left(schema):
    rng = random.Random(0)
    for text in filter(None, (walk(rng, json=schema) for _ in range(40))):
        jsonschema.validate(json.loads(text, object_pairs_hook=without_repeats), schema)


def test_members_differ_only_in_the_json_of_a_grammar():
    lark = 'start: "[1,1]" %json {"type": "array", "uniqueItems": true} "[1,1]"'
    assert accepts("[1,1][1,2][1,1]", grammar=lark)
    assert not accepts("[1,1][1,1][1,1]", grammar=lark)
    limited = lark + " word\nword[max_tokens=5]: /[a-z]+/"
    assert accepts("[1,1][1,10][1,1]a", grammar=limited)
