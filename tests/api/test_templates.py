"""Whatever a chat template drops or refuses, all of a conversation reaches the model, once."""

import json
import random
import re

import pytest

from core.entrypoints.parsers import ReplyFormat
from core.loader.chat_template import ChatOptions, render

CALLS = """{% for c in m.tool_calls or [] %}
<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"""
TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
TEXT = "{{ m.content }}"
PARTS = "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"


def loop(body, messages="messages"):
    return f"{{% for m in {messages} %}}[{{{{ m.role }}}}]{body}\n{{% endfor %}}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No') }}}}{{% endif %}}"


TEMPLATES = {
    "complete": TOOLS + loop(TEXT + CALLS),
    "only text": loop(TEXT),
    "only parts": TOOLS + loop(PARTS + CALLS),
    "JSON": TOOLS + loop("{{ m.content | trim | tojson }}" + CALLS),
    "mentions a developer": "The developer's rules."
    + loop(TEXT, "messages if m.role in ['system', 'user', 'assistant']"),
    "drops the system": loop(TEXT, "messages if m.role != 'system'"),
    "first system": loop(f"{{% if m.role != 'system' or loop.first %}}{TEXT}{{% endif %}}"),
    "takes turns": loop(refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + TEXT),
    "calls or text": TOOLS + loop(f"{{% if m.tool_calls %}}{CALLS}{{% else %}}{TEXT}{{% endif %}}"),
    "one call": TOOLS + loop(refusing("m.tool_calls and m.tool_calls | length > 1") + TEXT + CALLS),
    "short ids": TOOLS
    + loop(refusing("m.tool_call_id and m.tool_call_id | length != 9") + TEXT + CALLS),
    "arguments as text": TOOLS + loop(TEXT + CALLS.replace("arguments | tojson", "arguments + ''")),
    "no empty reply": loop(refusing("not m.content") + TEXT),
    "cuts reasoning": loop("{{ m.content.split('</think>')[-1] }}"),
}  # fmt: skip


@pytest.fixture(scope="module")
def prompt(smol):
    tokenizer = smol._model.tokenizer
    write_calls = ReplyFormat(tokenizer, "hermes", None).write_calls

    def prompt(messages, template, described=True, **options):
        writer = write_calls if described else None
        return render(tokenizer, messages, template, ChatOptions(**options), writer)

    return prompt


def tool(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


def call(arguments, name="tide", id="call_0123456789abcdef"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def random_conversation(rng):
    """As a client and core would build it together. Every text in it is a word such as W1X."""
    words = (f"W{number}X" for number in range(1000))

    def text():
        parts = [{"type": "text", "text": next(words)} for _ in range(rng.randint(1, 2))]
        return rng.choice([parts, parts[0]["text"]])

    messages = []
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.4:
            messages.append({"role": rng.choice(["system", "developer"]), "content": text()})
        messages.append({"role": "user", "content": text()})
        if rng.random() < 0.5:
            calls = [call(json.dumps({"a": next(words)})) for _ in range(rng.randint(1, 2))]
            said = rng.choice([None, next(words)])
            messages.append({"role": "assistant", "content": said, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": c["id"], "content": text()} for c in calls
            ]
        messages.append({"role": "assistant", "content": rng.choice(["", next(words)])})
    tools = [tool(next(words)) for _ in range(rng.randint(0, 2))]
    return [*messages, {"role": "user", "content": text()}], tools


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_text_appears_once(prompt, name):
    rng = random.Random(name)
    for _ in range(25):
        messages, tools = random_conversation(rng)
        text = prompt(messages, TEMPLATES[name], tools=tools)
        in_order = re.findall(r"W\d+X", json.dumps(messages))
        found = re.findall(r"W\d+X", text)
        assert sorted(found) == sorted(re.findall(r"W\d+X", json.dumps([messages, tools])))
        assert [word for word in found if word in in_order] == in_order
        assert "'type': 'text'" not in text and "core7" not in text


def test_what_a_template_renders_whole_is_what_transformers_gives(prompt, smol):
    calls = [call({"port": "Brest"})]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "content": "Noon", "tool_call_id": calls[0]["id"]},
    ]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}] * 2} for m in messages]
    for name, given in ("complete", messages), ("only parts", parts):
        options = {"chat_template": TEMPLATES[name], "tools": [tool("tide")], "tokenize": False}
        expected = smol.get_tokenizer().apply_chat_template(given, **options)
        assert prompt(given, TEMPLATES[name], tools=[tool("tide")]) == expected


USER = {"role": "user", "content": "Hi"}


def test_tools_that_a_template_ignores_are_described_in_the_models_format(prompt):
    text = prompt([USER], TEMPLATES["only text"], tools=[tool("tide")])
    assert text.startswith("[system]") and '"name": "tide"' in text and "<tool_call>\n{" in text


@pytest.mark.parametrize("arguments", ['{"port": "Bre', "null", "[1]", "", '{"a": "\\ud83d"}'])
def test_a_call_with_malformed_arguments_does_not_end_the_conversation(prompt, arguments):
    reply = {"role": "assistant", "content": None, "tool_calls": [call(arguments)]}
    assert "<call>tide {}</call>" in prompt([USER, reply], TEMPLATES["complete"])


def test_text_under_its_other_names(prompt):
    messages = [
        {"role": "user", "content": [{"type": "input_text", "text": "A"}], "id": "mine"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "B"}]},
        {"role": "assistant", "content": None, "refusal": "C"},
    ]
    assert prompt(messages, loop(TEXT)) == "[user]A\n[assistant]B\n[assistant]C\n"


def test_documents_and_other_keys_pass_if_the_template_reads_them(prompt):
    template = "{{ documents[0].text }}" + loop(TEXT + "{{ m.images }}")
    variables = {"documents": [{"title": "A long title", "text": "D"}]}
    text = prompt([USER | {"images": "I"}], template, chat_template_kwargs=variables)
    assert text == "D[user]HiI\n"


@pytest.mark.parametrize(
    ("messages", "template", "options", "cause"),
    [
        ([{"role": "user", "text": "Hi"}], loop(TEXT), {}, r'messages\[0\] has no "content"'),
        ([USER, {"role": "assistant", "Content": "A"}], loop(TEXT), {}, r"\[1\] has 'Content'"),
        ([USER | {"images": ["AAAA"]}], loop(TEXT), {}, "'images', which the chat template does"),
        ([USER, USER], "{{ messages[-1].content }}", {}, r"leaves out messages\[0\]"),
        ([USER], loop("{{ m.content[:5] }}"), {}, r"leaves out messages\[0\]"),
        ([USER], loop(TEXT), {"tools": [tool("Hi")], "described": False}, r"leaves out tools\[0\]"),
        (
            [USER],
            loop(TEXT),
            {"chat_template_kwargs": {"documents": [{"text": "Hi"}]}},
            "documents",
        ),
        ([USER], loop(PARTS), {"chat_template_content_format": "string"}, "leaves out"),
        ([USER], loop(TEXT), {"chat_template_content_format": "openai"}, "reads content as a str"),
        (
            [USER | {"content": "What's up?"}],
            loop(TEXT),
            {"chat_template_content_format": "openai"},
            "reads content as a str",
        ),
        ([USER, USER], TEMPLATES["takes turns"], {}, "failed on these messages: No"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(prompt, messages, template, options, cause):
    with pytest.raises(ValueError, match=cause):
        prompt(messages, template, **options)
