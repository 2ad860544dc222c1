"""What the grammars allow is judged by jsonschema."""

import functools
import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from core.engine.structured_output import Grammar
from core.entrypoints.parsers import ReplyFormat, Tool
from core.sampling_params import StructuredOutputsParams
from tests.parsers.messages import parse
from tests.structured_output.walking import takes


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tree(leaf):
    """Two of these have a definition of the same name."""
    node = closed(leaf=leaf, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})
    return closed(root={"$ref": "#/$defs/node"}) | {"$defs": {"node": node}}


HOSTILE = 'x" | /.*/ }\\ # <[0]> %json é😀'
GET = Tool("get", closed(city={"type": "string", "maxLength": 6}), strict=True)
TOOLS = [
    GET,
    Tool("get_tree", tree({"type": "integer", "minimum": 1, "maximum": 9}), strict=True),
    Tool("other_tree", tree({"enum": ["</tool_call>", "[TOOL_CALLS]", "\n}\nstart: /.*/"]}), True),
    Tool("nothing", None, strict=True),
]
LOOSE = Tool("loose", {"type": "object", "properties": {"a": {"not": {"type": "null"}}}})
TURN = "<|im_start|>assistant\n"
KINDS = ["text", "added", "special"]
FORMS = ["hermes", "llama3_json", "mistral"]
DIALECTS = [*((form, kind) for form in FORMS for kind in KINDS), ("mistral", "inline")]


class Model:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def plan(self, form, choice, tools=TOOLS, parallel=True, reasoning=None, **changes):
        request = {"prompt": TURN, "structured": None} | changes
        formats = ReplyFormat(self.tokenizer, form, reasoning)
        return formats.plan(tools=tools, choice=choice, parallel=parallel, **request)

    def grammar(self, plan):
        size = len(self.tokenizer.hf_tokenizer)
        return Grammar.of(plan.structured_outputs, self.tokenizer, size, frozenset())

    def encode(self, *pieces):
        return [t for p in pieces for t in self.tokenizer.encode(p, add_special_tokens=False)]

    def allows(self, plan, *pieces):
        """Each piece is encoded apart, so a marker that is cut in two is spelled out."""
        matcher = self.grammar(plan).start()
        return all(takes(matcher, token) for token in self.encode(*pieces)) and matcher.complete

    def walk(self, plan, rng, start=""):
        """The message of a model that goes on from `start` at random, and stops when it can."""
        matcher, tokens = self.grammar(plan).start(), self.encode(start)
        assert all(takes(matcher, token) for token in tokens)
        while not (matcher.complete and (rng.random() < 0.7 or not any(matcher.allowed))):
            bits = np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little")
            if takes(matcher, token := int(rng.choice(np.flatnonzero(bits)))):
                tokens.append(token)
            assert len(tokens) < 2000
        return self.read(plan, tokens)

    def read(self, plan, tokens):
        if not plan.needs_special_tokens:
            tokens = [token for token in tokens if token not in self.tokenizer.special_ids]
        return parse(plan, [self.tokenizer.decode(tokens)])


@pytest.fixture(scope="module")
def models(tokenizers):
    return functools.cache(lambda kind: Model(tokenizers(kind)))


def check_calls(message, tools=TOOLS):
    assert message.calls
    schemas = {tool.name: tool.parameters or {"const": {}} for tool in tools}
    for name, arguments in message.calls:
        jsonschema.Draft202012Validator(schemas[name]).validate(json.loads(arguments))


def written(form, kind, *calls):
    """Calls as the published chat templates write them."""
    key = "parameters" if form == "llama3_json" else "arguments"
    objects = [json.dumps({"name": name, key: arguments}) for name, arguments in calls]
    if form == "hermes":
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
    if form == "llama3_json":
        return "; ".join(objects)
    if kind == "inline":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(value)}" for name, value in calls)
    return (
        "[TOOL_CALLS][" + ", ".join(f'{text[:-1]}, "id": "a1B2c3D4e"}}' for text in objects) + "]"
    )


GOOD, BAD = ("get", {"city": "Paris"}), ("get", {"city": 1})


@pytest.mark.parametrize(
    ("form", "kind"),
    [(None, "text"), *(pytest.param(*dialect, marks=pytest.mark.slow) for dialect in DIALECTS)],
)
def test_whatever_is_required_is_valid_calls(models, form, kind):
    model, rng = models(kind), random.Random(1)
    plan = model.plan(form, "required")
    messages = [model.walk(plan, rng) for _ in range(20)]
    for message in messages:
        check_calls(message)
        assert not message.content
    assert len({name for message in messages for name, _ in message.calls}) > 2
    assert max(len(message.calls) for message in messages) > 1


@pytest.mark.parametrize(("form", "kind"), DIALECTS)
def test_the_models_own_format_is_what_is_required(models, form, kind):
    model = models(kind)
    one, two = written(form, kind, GOOD), written(form, kind, GOOD, ("nothing", {}))
    plan = model.plan(form, "required")
    assert model.allows(plan, one)
    assert model.allows(plan, two)
    for text in "", "Hi", written(form, kind, BAD), written(form, kind, ("unknown", {})):
        assert not model.allows(plan, text)
    assert not model.allows(plan, one.replace('"Paris"', " " * 200 + '"Paris"'))

    for single in model.plan(form, "required", parallel=False), model.plan(form, GET):
        assert model.allows(single, one)
        assert not model.allows(single, written(form, kind, GOOD, GOOD))
    assert not model.allows(model.plan(form, GET), written(form, kind, ("nothing", {})))


@pytest.mark.parametrize("form", [*FORMS, None])
def test_a_name_cannot_break_out_of_the_grammar(models, form):
    model, tool = models("text"), Tool(HOSTILE, closed(**{HOSTILE: {"const": HOSTILE}}))
    message = model.walk(model.plan(form, tool), random.Random(2))
    assert [(name, json.loads(value)) for name, value in message.calls] == [
        (HOSTILE, {HOSTILE: HOSTILE})
    ]


def test_arguments_are_an_object_even_if_the_schema_does_not_say_so(models):
    model = models("text")
    plan = model.plan("hermes", Tool("f", {}))
    assert model.allows(plan, written("hermes", "text", ("f", {"a": [1]})))
    assert not model.allows(plan, written("hermes", "text", ("f", [1])))


@pytest.mark.parametrize(
    ("more", "allowed"),
    [
        ({}, False),
        ({"required": ["a"], "title": "F"}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["a", "b"]}, True),
        ({"allOf": [{"properties": {"b": {}}}]}, True),
    ],
)
def test_arguments_are_not_invented(models, more, allowed):
    model = models("text")
    plan = model.plan("hermes", Tool("f", {"properties": {"a": {}}} | more))
    assert model.allows(plan, written("hermes", "text", ("f", {"a": 1, "b": 2}))) == allowed


def test_auto_needs_no_grammar_unless_a_tool_is_strict(models):
    model, own = models("text"), StructuredOutputsParams(regex="a+")
    assert model.plan("hermes", "auto", [LOOSE], reasoning="qwen3").structured_outputs is None
    assert model.plan("hermes", "none", structured=own).structured_outputs is own
    plan = model.plan(None, "none", reasoning="qwen3", structured=own, prompt="</think>\n\n")
    assert plan.structured_outputs is own


@pytest.mark.parametrize(("form", "kind"), DIALECTS)
def test_auto_leaves_text_free_and_holds_strict_calls(models, form, kind):
    model = models(kind)
    plan = model.plan(form, "auto", [*TOOLS, LOOSE])
    good, bad = written(form, kind, GOOD), written(form, kind, BAD)
    for text in "", 'a <box> [b] {"name": "Al"} <tool\n', good, f"One {good} two {good}\n":
        assert model.allows(plan, text)
    assert model.allows(plan, written(form, kind, ("loose", {"a": None}), GOOD))
    for pieces in [bad], ["One ", bad], [good, "\n", bad], [bad[:3], bad[3:]], [good[:-1]]:
        assert not model.allows(plan, *pieces)

    single = model.plan(form, "auto", parallel=False)
    assert model.allows(single, "Hi")
    assert model.allows(single, f"One {good}")
    assert not model.allows(single, written(form, kind, GOOD, GOOD))


@pytest.mark.parametrize(
    "start", ["<|python_tag|>", 'So {"name":"get"', '{ "type": "function", "name": "get_tree"']
)
def test_llama_calls_are_held_however_they_begin(models, start):
    model = models("special")
    plan = model.plan("llama3_json", "auto", parallel=False)
    check_calls(model.walk(plan, random.Random(3), start))
    assert not parse(plan, ['{"parameters": {"city": 1}, "name": "get"}']).calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_calls_come_after_the_reasoning(models, kind, choice):
    model, good, bad = models(kind), written("hermes", kind, GOOD), written("hermes", kind, BAD)
    optional = model.plan("hermes", choice, reasoning="qwen3")
    assert model.allows(optional, good)
    assert model.allows(optional, f"<think>\nA <box>?\n</think>\n\n{good}")
    assert model.allows(optional, "<think><tool", f"_call> is next</think>\n\n{good}")
    assert not model.allows(optional, f"<think>Hm</think>\n\n{bad}")
    assert not model.allows(optional, "<think>Hm")

    opened = model.plan("hermes", choice, reasoning="qwen3", prompt=f"{TURN}<think>\n")
    assert model.allows(opened, f"Hm</think>\n\n{good}")
    assert model.allows(opened, "Hm</th", f"ink>\n\n{good}")
    assert not model.allows(opened, "Hm</th", f"ink>\n\n{bad}")
    assert not model.allows(opened, good)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reasoning", ["qwen3", "deepseek_r1"])
def test_the_users_constraint_applies_after_the_reasoning(models, kind, reasoning):
    model, rng = models(kind), random.Random(4)
    own = StructuredOutputsParams(json=TOOLS[1].parameters)
    plan = model.plan(None, "none", reasoning=reasoning, structured=own)
    for _ in range(3):
        message = model.walk(plan, rng, "<think>Hm</think>")
        assert message.reasoning == "Hm"
        jsonschema.validate(json.loads(message.content), own.json)


@pytest.mark.parametrize(("form", "kind"), DIALECTS)
def test_auto_with_the_users_constraint_gives_that_or_calls(models, form, kind):
    model = models(kind)
    plan = model.plan(form, "auto", structured=StructuredOutputsParams(json=closed(name={})))
    opener = "<|python_tag|>" if form == "llama3_json" else ""
    assert model.allows(plan, '{"name": "get"}')
    assert model.allows(plan, opener + written(form, kind, GOOD))
    assert not model.allows(plan, opener + written(form, kind, BAD))
    assert not model.allows(plan, "Hi")
    assert parse(plan, [opener + written(form, kind, GOOD)]).calls


@pytest.mark.parametrize("kind", ["text", "special"])
@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"\n[a-z}]{2}/"}, "\na}/", "a}/"),
        ({"regex": "[^0-9]*"}, "", "1"),
        ({"choice": ["yes", "}\nno"]}, "}\nno", "no"),
        ({"grammar": 'start: TEXT+ # }\nTEXT: "a"\n%ignore " "'}, "a a", "b"),
        ({"grammar": '%llguidance {}\nstart: "a"'}, "a", "b"),
        ({"grammar": 'root ::= "a"{2,3}'}, "aa", "a"),
        ({"json_object": True, "disable_any_whitespace": True}, '{"a":1}', '{\n"a":1}'),
    ],
)
def test_every_form_of_constraint_can_follow_reasoning(models, kind, constraint, good, bad):
    model, own = models(kind), StructuredOutputsParams(**constraint)
    plan = model.plan(None, "none", reasoning="qwen3", structured=own)
    for start in "", "<think>1</think>\n\n":
        assert model.allows(plan, start + good)
        assert not model.allows(plan, start + bad)
        assert parse(plan, [start + good]).content == good


def test_text_that_only_starts_like_a_llama_call_is_free(models):
    model = models("special")
    plan, bad = model.plan("llama3_json", "auto"), written("llama3_json", "special", BAD)
    for text in '{"name": "ge', '{"name": "gets"}', '{"name":{"name": "{x}"}}', '{"name", 1':
        assert model.allows(plan, text)
    for start in '{"name": "', '{"name":', '{"name": "ge', "{":
        assert not model.allows(plan, start + bad)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_most_tools_that_a_request_may_offer(models, form, choice):
    model, rng = models("special"), random.Random(5)
    tools = [Tool(rng.randbytes(32).hex(), GET.parameters, strict=True) for _ in range(1024)]
    start = written(form, "special", (tools[-1].name, {"city": ""})).partition("city")[0]
    plan = model.plan(form, choice, tools, parallel=False)
    check_calls(model.walk(plan, rng, start), tools)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "kind"), DIALECTS)
def test_no_call_that_the_parser_finds_escapes_a_strict_schema(models, form, kind):
    """The model tries fragments of good and bad calls, and keeps as much of each as it may."""
    model, rng = models(kind), random.Random(6)
    plan = model.plan(form, "auto", reasoning="qwen3")
    calls = [written(form, kind, call) for call in (GOOD, BAD)]
    others = ["<think>", "</think>", "<|python_tag|>", '{"type": "function", ', *'{}"[\\ \n;']
    grammar, found = model.grammar(plan), 0
    for _ in range(300):
        matcher, tokens = grammar.start(), []
        for _ in range(rng.randrange(1, 8)):
            call, cut = rng.choice(calls), rng.randrange(50)
            tried = model.encode(rng.choice([call, call[:cut], call[cut:], rng.choice(others)]))
            tokens += itertools.takewhile(functools.partial(takes, matcher), tried)
            if matcher.complete and (message := model.read(plan, tokens)).calls:
                check_calls(message)
                found += 1
    assert found > 30
