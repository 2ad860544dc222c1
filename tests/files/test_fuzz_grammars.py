"""A damaged constraint is refused, or compiles to one that a text can follow."""

import json

import pytest

from core.engine.structured_output import to_lark
from core.sampling_params import StructuredOutputsParams
from tests.files.fuzzing import ODD_VALUES, altered, fuzz, spliced
from tests.structured_output.walking import start, takes

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 1, "multipleOf": 2},
        "b": {"anyOf": [{"$ref": "#/$defs/list"}, {"enum": ["x", None]}]},
        "c": {"type": "string", "pattern": "^a+$", "maxLength": 4},
    },
    "required": ["a", "b"],
    "$defs": {"list": {"type": "array", "items": {"$ref": "#"}, "minItems": 1}},
    "x-guidance": {"whitespace_flexible": False},
}
TEXTS = {
    "gbnf": '# List\nroot ::= "[" item ("," item){0,3} "]"\nitem ::= [a-z\\u00e9]+\n  | root | .\n',
    "lark": '// List\nstart: "[" item ("," item)* "]"\nitem: W | %json {"type": "null"}\nW: /a+/\n',
    "regex": r"(?i)^(\d{1,3}|[a-f/]+)\.\w*$",
    "json": json.dumps(SCHEMA),
}
FRAGMENTS = [
    *"()[]{}\"\\/|*+?#<>^-,:.\n\r\0é", "::=", "root", "start", "%json", "{9,1}", "{99999999999}",
    "\\U99999999", "\\ud800", "\ud800", "\\x", "9" * 30, "<[7]>",
]  # fmt: skip


@pytest.fixture(scope="module")
def follow():
    def follow(**form):
        text = start(**form)
        for _ in range(4):
            if allowed := int.from_bytes(text.allowed, "little"):
                takes(text, allowed.bit_length() - 1)

    return follow


@pytest.mark.parametrize("form", TEXTS)
def test_damaged_text(form, follow):
    field = form if form in ("regex", "json") else "grammar"
    follow(**{field: TEXTS[form]})
    fuzz(100, lambda rng: {field: spliced(rng, TEXTS[form], FRAGMENTS)}, lambda f: follow(**f))


def test_a_schema_with_odd_values(follow):
    odd = [*ODD_VALUES, "#", "#/$defs", "#/%ff/~", "object", {"$ref": "#"}, {"allOf": [{}, 1]}]
    fuzz(120, lambda rng: altered(rng, SCHEMA, odd), lambda schema: follow(json=schema))


@pytest.mark.parametrize("form", ["gbnf", "lark", "json"])
def test_a_constraint_read_from_a_file_that_windows_saved(form):
    def lark(text):
        return to_lark(StructuredOutputsParams(**{"json" if form == "json" else "grammar": text}))

    assert lark("\ufeff" + TEXTS[form].replace("\n", "\r\n")) == lark(TEXTS[form])
