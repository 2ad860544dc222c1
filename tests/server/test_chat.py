"""/v1/chat/completions through the official client."""

import json
import re
from typing import Literal

import pydantic
import pytest

from tests.api.cases import ANSWER, CHAT, CHAT_LENGTH, PIZZA, QUESTION
from tests.support import SMOLLM


def create(server, messages=CHAT, **fields):
    fields = {"temperature": 0} | fields
    return server.client.chat.completions.create(model=SMOLLM, messages=messages, **fields)


@pytest.mark.parametrize("content", [QUESTION, [{"type": "text", "text": QUESTION}]])
def test_a_reply_has_openais_form(server, content):
    answer = create(server, [{"role": "user", "content": content}])
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == (
        "stop",
        None,
        None,
    )
    assert (answer.object, answer.id[:9]) == ("chat.completion", "chatcmpl-")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (CHAT_LENGTH, 8)


def test_a_reply_can_be_sent_back_as_the_client_dumps_it(server):
    reply = create(server, max_completion_tokens=8, max_tokens=1).choices[0].message
    more = {"role": "user", "content": "And of Italy?"}
    answer = create(server, [*CHAT, reply.model_dump(), more], max_tokens=12)
    assert "Rome" in answer.choices[0].message.content


@pytest.mark.parametrize("top", [None, 3])
def test_streamed_pieces_join_to_exactly_the_whole(server, top):
    fields = {"n": 2, "seed": 3, "temperature": 1.3, "max_tokens": 12}
    fields |= {"logprobs": True, "top_logprobs": top}
    whole = create(server, **fields)
    *chunks, last = create(server, **fields, stream=True, stream_options={"include_usage": True})
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        first, *rest = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert first.delta.to_dict() == {"role": "assistant", "content": ""}
        assert "".join(piece.delta.content or "" for piece in rest) == choice.message.content
        assert [e for piece in rest for e in piece.logprobs.content] == choice.logprobs.content
        assert rest[-1].finish_reason == choice.finish_reason
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {top or 0}


def test_the_clients_own_accumulator_takes_the_stream(server):
    with server.client.chat.completions.stream(
        model=SMOLLM, messages=CHAT, temperature=0
    ) as stream:
        assert stream.get_final_completion().choices[0].message.content == ANSWER


def test_the_bytes_of_logprobs_spell_a_split_character(server):
    messages = [*CHAT, {"role": "assistant", "content": "🍕🍕🍕🍕"}]
    extras = {"continue_final_message": True, "add_generation_prompt": False}
    extras |= {"return_token_ids": True, "allowed_token_ids": PIZZA}
    (choice,) = create(server, messages, max_tokens=3, logprobs=True, extra_body=extras).choices
    assert (choice.message.content, choice.token_ids) == ("🍕", PIZZA)
    assert bytes(b for entry in choice.logprobs.content for b in entry.bytes).decode() == "🍕"


def test_parse_gets_an_instance_of_the_class(server):
    class Place(pydantic.BaseModel):
        country: Literal["France", "Italy"]
        is_capital: bool | None

    class Reply(pydantic.BaseModel):
        place: Place

    answer = server.client.chat.completions.parse(
        model=SMOLLM, messages=CHAT, response_format=Reply, temperature=0, max_tokens=100
    )
    assert isinstance(answer.choices[0].message.parsed.place, Place)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_json": json.dumps({"type": "boolean"})}, "true|false"),
        ({"structured_outputs": {"grammar": 'root ::= "a" "b"'}}, "ab"),
        (
            {"structured_outputs": {"choice": ["yes", "no"]}, "response_format": {"type": "text"}},
            "yes|no",
        ),
        ({"response_format": {"type": "json_object"}}, r"(?s)\{.*"),
    ],
)
def test_every_spelling_of_a_constraint_is_honoured(server, extra, pattern):
    content = create(server, max_tokens=6, extra_body=extra).choices[0].message.content
    assert re.fullmatch(pattern, content)
