"""Which texts each constraint allows, and what is refused."""

import json
import pickle
import threading

import llguidance.hf
import pytest

from core.engine.structured_output import Grammar, limits, to_lark
from core.engine.structured_output.vocabulary import SPECIAL, spell_tokens
from core.loader.tokenizer import Tokenizer
from core.sampling_params import StructuredOutputsParams
from tests.structured_output.walking import takes

PERSON = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TREE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "required": ["next"],
}
ENDLESS = {
    "$ref": "#/$defs/a~1b",
    "$defs": {"a/b": {"type": "array", "minItems": 1, "items": {"allOf": [{"$ref": "#"}]}}},
}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return smol._model.tokenizer


def grammar(tokenizer, **constraint):
    return Grammar.of(StructuredOutputsParams(**constraint), tokenizer, 49152, frozenset({2}))


def accepts(tokenizer, text, constraint):
    matcher = grammar(tokenizer, **constraint).start()
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return all(takes(matcher, token) for token in tokens) and matcher.complete


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"^\d+/\w$"}, ["12/a"], ["12/", "١/a", "12/ab"]),
        ({"regex": ""}, [""], ["a"]),
        ({"regex": r"\<[^[\]]{,2}\>{"}, ["<ab>{", "<>{"], ["<[>{", "<abc>{"]),
        ({"regex": r"[a-z&&[^b]][[:digit:]]"}, ["a1"], ["b1"]),
        ({"choice": ["a", "ab", "", '".*\n🍕\x7f']}, ["a", "ab", "", '".*\n🍕\x7f'], ["b", "aa"]),
        ({"json": PERSON}, ['{\n  "a": 1\n}'], ["{}", '{"a": 1.5}', '{"a": 1, "b": 1}']),
        ({"json": PERSON | {"additionalProperties": True}}, ['{"a": 1, "b": []}'], ["{}"]),
        ({"json": PERSON | {"required": ["b"]}}, ['{"b": 1}'], ["{}"]),
        ({"json": {"allOf": [PERSON, {"required": ["b"]}]}}, ['{"a":1,"b":1}'], ['{"a":1}']),
        ({"json": PERSON | {"anyOf": [{"required": ["b"]}]}}, ['{"a":1,"b":1}'], ['{"a":1}']),
        ({"json": json.dumps(TREE)}, ['{"next": {"next": null}}'], ['{"next": {}}']),
        ({"json": {}}, ["1", "[null]"], ["", "nul"]),
        ({"json_object": True}, ["{}"], ["[]", "{\n\n}", "{\n" + " " * 21 + "}", " {}", "{} "]),
        ({"json": PERSON, "disable_any_whitespace": True}, ['{"a":1}'], ['{"a": 1}']),
        ({"json": PERSON, "whitespace_pattern": "\t{1,2}"}, ['{"a":\t\t1}'], ['{"a": 1}']),
        (
            {"json": {"allOf": [PERSON, {}]}, "disable_additional_properties": True},
            ['{"a":1}'],
            ['{"a":1,"b":1}'],
        ),
        ({"json": {"x-guidance": {"whitespace_flexible": True}}}, ["[\n\n\n]"], ["["]),
        ({"grammar": '?start: "(" start ")" | "x"'}, ["((x))"], ["((x)"]),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, ["((x))"], ["((x)"]),
        ({"grammar": '# Plurals\nroot ::= [a-z]+ "s"'}, ["cats", "sss"], ["cat"]),
        ({"grammar": 'root ::= "#\\u00e9" # one\n  | [#\\u000a]'}, ["#é", "\n", "#"], ["é"]),
        (
            {"grammar": '// %json\nstart: "%json" /%json"/ <|im_start|> %json {\n} <[2]>'},
            ['%json%json"<|im_start|>[ 1]<|im_end|>'],
            ['%json%json"<|im_start|>[\n\n1]<|im_end|>'],
        ),
        ({"regex": "(?s).*"}, ["<im_end>"], ["<|im_end|>", "<|im_start|>"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_each_constraint_allows(tokenizer, constraint, good, bad):
    nested = {
        "grammar": "start: %lark {\n" + to_lark(StructuredOutputsParams(**constraint)) + "\n}"
    }
    for each in constraint, nested:
        assert [text for text in good + bad if accepts(tokenizer, text, each)] == good


def nest(depth, width=1):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema} if width == 1 else {"anyOf": [schema] * width}
    return schema


def chain(length):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length))
    return f'start: r0\n{rules}r{length}: "a"'


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": r"a[^\s\S]"}, "no text can satisfy"),
        ({"regex": "(" * 500 + ")" * 500}, "nested"),
        ({"regex": "a" * 1_000_001}, "1,000,000 characters"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"type": "text"}}, "type must be among"),
        ({"json": {"const": float("nan")}}, "cannot be written as JSON"),
        ({"json": {"const": {1}}}, "cannot be written as JSON"),
        ({"json": {"x-guidance": 1}}, "x-guidance"),
        ({"json": {"x-guidance": {"lenint": True}}}, "did you mean 'lenient'"),
        ({"json": {"contains": {}}}, "contains cannot be enforced.*lenient"),
        ({"json": {"format": "colour"}}, "'colour' cannot be enforced.*lenient"),
        ({"json": {"oneOf": [{"type": "integer"}, {"minimum": 2}]}}, "overlap"),
        ({"json": {"city": "string"}}, "no keyword of JSON Schema"),
        ({"json": {"pattern": "(?<=a)b"}}, "look-behind"),
        ({"json": {"type": "string", "pattern": "^aa$", "maxLength": 1}}, "no value can satisfy"),
        ({"json": {"allOf": [{"anyOf": [{}, {}]}] * 40}}, "combine in more than"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value can satisfy"),
        ({"json": ENDLESS}, "contains itself"),
        ({"json": {"$ref": "#/$defs/lost"}}, "does not exist"),
        ({"json": {"items": {"$ref": "other.json#/a"}}}, "nothing is fetched"),
        ({"json": nest(101)}, "100 deep"),
        ({"json": circular()}, "100 deep"),
        ({"json": "[" * 100_000}, "100 deep"),
        ({"json": nest(8, width=1000)}, "1,000,000 characters"),
        ({"grammar": "start: %json " + "[" * 100_000}, "100 deep"),
        ({"grammar": "start: %json {\n\n}\nrule: ("}, r"4\(\d+\)"),
        ({"grammar": ""}, "no start rule"),
        ({"grammar": 'start: start "a"'}, "no text can satisfy"),
        ({"grammar": "start: <lost>"}, "unknown special token"),
        ({"grammar": "root ::= lost"}, "'lost' not found"),
        ({"grammar": "root ::= " + "(" * 1900}, "too deeply"),
        ({"grammar": chain(10_000)}, "chain of rules"),
        pytest.param({"json": {"multipleOf": 123456789}}, "to compile", marks=pytest.mark.slow),
        pytest.param({"regex": r"(?i)" + r"[\s\S]" * 50_000}, "3 seconds", marks=pytest.mark.slow),
        pytest.param({"regex": r"\pL" * 300_000}, "512 MiB|3 seconds", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_what_is_refused(tokenizer, constraint, cause, capfd):
    with pytest.raises(ValueError, match=f"structured_outputs.*({cause})") as refusal:
        grammar(tokenizer, **constraint)
    assert len(str(refusal.value)) < 1000 and not capfd.readouterr().err


def test_large_constraints_that_users_bring(tokenizer):
    assert accepts(tokenizer, "[[[]]]", {"json": nest(99)})
    optional = {"properties": {f"p{i}": {"type": "integer"} for i in range(600)}}
    assert accepts(tokenizer, '{"p5": 1}', {"json": optional})
    assert accepts(tokenizer, "w77", {"choice": [f"w{i}" for i in range(10_000)]})
    words = " | ".join(f'"w{i}"' for i in range(limits.HARMLESS_CHARACTERS // 5))
    assert accepts(tokenizer, "w77", {"grammar": f"root ::= {words}"})


def test_the_deepest_grammar_that_skips_the_sandbox_fits_any_callers_stack(tokenizer):
    def rule(i):
        return f"r{i}:{'(' * 27}r{i + 1}{')' * 27}\n"

    count = limits.HARMLESS_CHARACTERS // len(rule(100))
    text = "start:r0\n" + "".join(map(rule, range(count))) + f'r{count}:"a"'
    assert len(text) <= limits.HARMLESS_CHARACTERS
    assert limits.with_stack(256 << 10, accepts, tokenizer, "a", {"grammar": text})
    assert threading.stack_size() == 0


def test_grammars_are_compiled_once_and_on_unpickling(tokenizer, pieces):
    assert grammar(tokenizer, json=PERSON)._compiled is grammar(tokenizer, json=PERSON)._compiled
    params = StructuredOutputsParams(json=PERSON)
    original = Grammar.of(params, pieces._model.tokenizer, 333, frozenset({2, 3}))
    copy = pickle.loads(pickle.dumps(original))
    assert copy._compiled is not original._compiled
    assert copy.start().allowed == original.start().allowed


def test_tokens_have_the_bytes_that_llguidance_reads(tokenizer, pieces_folder):
    for each in tokenizer, Tokenizer.load(pieces_folder):
        theirs, size = llguidance.hf.from_tokenizer(each.hf_tokenizer), len(each.hf_tokenizer)
        ours = spell_tokens(each, size + 2, frozenset())
        assert ours[size:] == [b"", b""]
        for token, spelling in enumerate(ours[:size]):
            if spelling != SPECIAL:  # The byte 0xFF, which no UTF-8 holds.
                assert spelling.startswith(SPECIAL) == (token in each.special_ids)
                text = spelling.removeprefix(SPECIAL).replace(
                    b" <call>", b"<call>"
                )  # As it decodes.
                assert text == theirs.decode_bytes([token])


def test_a_model_may_have_fewer_logits_than_its_tokenizer_has_tokens(tokenizer):
    small = Grammar.of(StructuredOutputsParams(regex=".*"), tokenizer, 40, frozenset({2}))
    allowed = int.from_bytes(small.start().allowed, "little")
    assert allowed.bit_length() == 40
