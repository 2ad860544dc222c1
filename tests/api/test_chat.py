import json
from dataclasses import replace

import pytest

from core import LLM
from core.entrypoints.parsers import ReplyFormat
from core.loader.chat_template import ChatOptions, render
from tests.api.cases import ANSWER, CHAT, QUESTION, assert_chat, greedy


def prompt_of(llm, messages=CHAT, **options):
    return llm.chat(messages, greedy(max_tokens=1), **options)[0].prompt


def test_one_conversation_or_many_streamed_or_not(smol):
    expected = smol.get_tokenizer().apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True
    )
    assert assert_chat(smol).prompt == expected
    assert [result.outputs[0].text for result in smol.chat([CHAT] * 2, greedy())] == [ANSWER] * 2
    assert "".join(piece.outputs[0].text for piece in smol.stream_chat(CHAT, greedy())) == ANSWER


def test_a_developer_is_the_system_unless_the_template_knows_better(smol):
    developer, system = ([{"role": role, "content": "Hi"}] for role in ("developer", "system"))
    assert prompt_of(smol, developer) == prompt_of(smol, system)
    template = "{% for m in messages %}{{ m.role == 'developer' }} {{ m.content }}{% endfor %}"
    assert prompt_of(smol, developer, chat_template=template) == "True Hi"


def test_rendering_never_reads_a_file(smol, tmp_path):
    path = tmp_path / "other.jinja"
    path.write_text("{{ messages[0].content }}")
    tokenizer, options = smol._model.tokenizer, ChatOptions()
    with pytest.raises(ValueError, match="leaves out messages"):
        render(tokenizer, CHAT, str(path), options)
    with pytest.raises(ValueError, match="chat template failed"):
        render(tokenizer, CHAT, f"{{% include '{path}' %}}", options)


def test_without_a_generation_prompt(smol):
    assert prompt_of(smol, add_generation_prompt=False).endswith(f"{QUESTION}<|im_end|>\n")


@pytest.mark.parametrize("start", ["The capital is ", "<", "end", ""])
def test_continuing_the_final_message(smol, start):
    messages = [*CHAT, {"role": "assistant", "content": start}]
    found = prompt_of(smol, messages, add_generation_prompt=False, continue_final_message=True)
    assert found == prompt_of(smol) + start
    assert messages[-1]["content"] == start


def test_continuing_with_a_template_that_trims(smol):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    messages = [{"role": "assistant", "content": " It is "}]
    template = "[{{ messages[0].content | trim }}]"
    assert prompt_of(smol, messages, chat_template=template, **options) == "[It is"


def test_tools_keywords_and_tool_calls_reach_the_template(smol):
    template = "{% set f = messages[0].tool_calls[0].function %}"
    template += "{{ tools[0].name }} {{ mood }} {{ f.name }} {{ f.arguments.x }}"
    call = {"function": {"name": "add", "arguments": '{"x": 7}'}}
    found = prompt_of(
        smol,
        [{"role": "assistant", "content": None, "tool_calls": [call]}],
        chat_template=template,
        tools=[{"name": "add"}],
        chat_template_kwargs={"mood": "calm"},
    )
    assert found == "add calm add 7"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_as_editors_save_it(smol, encoding, tmp_path):
    path = tmp_path / "{draft}.jinja"
    path.write_bytes("é:\r\n{{ messages[0].content }}\r\n".encode(encoding))
    assert prompt_of(smol, chat_template=path) == f"é:\n{QUESTION}"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "non-empty list"),
        ("Hello", {}, "non-empty list"),
        (CHAT[0], {}, "non-empty list"),
        ([{"content": "Hello"}], {}, '"role"'),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, "must be text"),
        ([{"role": "user", "content": [{"image_url": "data:"}]}], {}, "takes no images"),
        ([{"role": "assistant", "tool_calls": 3}], {}, "tool_calls must be a list"),
        (CHAT, {"continue_final_message": True}, "needs add_generation_prompt=False"),
        (CHAT, {"add_generation_promt": True}, "did you mean 'add_generation_prompt'"),
        (CHAT, {"chat_template": "missing.jinja"}, "neither a file nor a Jinja template"),
        (CHAT, {"chat_template": 3}, "neither a file nor a Jinja template"),
        (CHAT, {"chat_template": "{% if %}"}, "chat template failed"),
        (CHAT, {"chat_template": "{{ raise_exception('No users') }}"}, "No users"),
        (CHAT, {"lora_request": "adapter"}, "lora_request must be"),
    ],
)
def test_a_bad_conversation_is_refused(smol, messages, options, message):
    with pytest.raises(ValueError, match=message):
        smol.chat(messages, **options)


def weather(city: str):
    """The weather in a city.

    Args:
        city: The city (choices: ["Paris", "Rome"])
    """


def test_a_plain_reply_is_all_content(smol):
    (output,) = smol.chat(CHAT, greedy())[0].outputs
    assert (output.content, output.reasoning, output.tool_calls) == (ANSWER, "", [])
    assert output.message == {"role": "assistant", "content": ANSWER}


@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_call_is_parsed_whole_or_streamed_and_can_be_sent_back(smol, choice):
    options = {"tools": [weather], "tool_choice": choice, "parallel_tool_calls": False}
    (output,) = smol.chat(CHAT, greedy(max_tokens=60), **options)[0].outputs
    (call,) = output.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    assert call.arguments in output.text and not output.content

    *pieces, last = [r.outputs[0] for r in smol.stream_chat(CHAT, greedy(max_tokens=60), **options)]
    assert "".join(c.arguments for p in (*pieces, last) for c in p.tool_calls) == call.arguments
    assert {piece.message for piece in pieces} == {None}
    assert last.message["tool_calls"][0]["function"] == output.message["tool_calls"][0]["function"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
    assert output.text in prompt_of(smol, [*CHAT, output.message, result], **options)


def test_calls_that_cannot_be_read_are_refused_only_if_they_were_asked_for(smol, caplog):
    tools = [{"name": "a", "parameters": {"type": "array"}, "strict": True}]
    assert '"array"' in prompt_of(smol, tools=tools) and "`tool_calls` stays empty" in caplog.text
    with pytest.raises(ValueError, match="tool 'a'"):
        prompt_of(smol, tools=tools, tool_choice="auto")


def after_examples(reply):
    turns = [({"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply})] * 3
    return [message for turn in turns for message in turn][:-1]


def test_reasoning_is_split_off_and_stays_in_the_text(smol, monkeypatch):
    reply = "<think>\nA greeting.\n</think>\n\nHello there."
    monkeypatch.setattr(smol, "_chat", replace(smol._chat, reasoning_format="qwen3"))
    (output,) = smol.chat(after_examples(reply), greedy(max_tokens=40, stop="."))[0].outputs
    assert (output.text, output.content) == (reply[:-1], "Hello there")
    assert output.reasoning.strip() == "A greeting." and output.message["reasoning"]


def test_special_tokens_that_only_the_parser_needs_stay_out_of_the_text(smol, monkeypatch):
    plan = ReplyFormat.plan
    monkeypatch.setattr(
        ReplyFormat, "plan", lambda *a: replace(plan(*a), needs_special_tokens=True)
    )
    params = greedy(max_tokens=16, ignore_eos=True, stop=".x")
    (expected,) = smol.generate(prompt_of(smol), params)[0].outputs
    assert smol.get_tokenizer().eos_token_id in expected.token_ids[:-1]
    assert smol.chat(CHAT, params)[0].outputs[0].text == expected.text
    assert "".join(r.outputs[0].text for r in smol.stream_chat(CHAT, params)) == expected.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "weather"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "at least one tool"),
        ({"tool_choice": {"function": {"name": "other"}}, "tools": [weather]}, "not in tools"),
        ({"parallel_tool_calls": "no"}, "True or False"),
    ],
)
def test_a_bad_tool_choice_is_refused(smol, options, message):
    with pytest.raises(ValueError, match=message):
        smol.chat(CHAT, **options)


@pytest.mark.slow
def test_an_unknown_parser_is_refused(smol_folder):
    with pytest.raises(ValueError, match="did you mean 'hermes'"):
        LLM(smol_folder, device="cpu", max_model_len=64, tool_call_parser="hermse")
