"""A field of a request that would change the answer is honoured, or gets a 400 that names it."""

import typing

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from core.entrypoints.openai import protocol
from core.entrypoints.serving import fields
from core.entrypoints.serving.errors import describe
from tests.api.cases import CHAT

SCHEMA = {"const": 1}


def read(kind=protocol.Completion, **given):
    body = kind.read(
        ({"prompt": "a"} if kind is protocol.Completion else {"messages": CHAT}) | given
    )
    return body, body.sampling()


@pytest.mark.parametrize(
    "given",
    [
        {"max_new_tokens": 3}, {"maxTokens": 3}, {"Max_Tokens": 3}, {"max_toknes": 3},
        {"temprature": 0}, {"tpo_p": 0.5}, {"stops": ["a"]}, {"repeatPenalty": 2},
        {"guided_decoding": {"choice": ["a"]}}, {"extra_body": {"top_k": 1}},
        {"sampling_params": {"n": 2}}, {"json_schema": SCHEMA}, {"grammar": 'root ::= "a"'},
        {"stop_sequences": ["a"]}, {"repeat_penalty": 2}, {"length_penalty": 2}, {"mirostat": 2},
        {"lora_request": {"name": "a"}}, {"logprob_token_ids": [5]}, {"thinking_token_budget": 9},
        {"repetition_detection": {"min_count": 2}}, {"kv_transfer_params": {"a": 1}},
        {"vllm_xargs": {"a": 1}}, {"n_predict": 3}, {"detokenize": False}, {"best_of": 2},
        {"mirostat_mode": 2}, {"stop_words": ["a"]}, {"freq_penalty": 1}, {"do_sample": True},
        {"guided_json_schema": SCHEMA}, {"max_reply_tokens": 3}, {"response_schema": SCHEMA},
        {"response_format": {"type": "json_object", "response_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"parameters": SCHEMA}}},
        {"response_format": {"type": "text", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "shema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}},
        {"stream_options": {"includeUsage": True}, "stream": True},
    ],
    ids=lambda given: next(iter(given)),
)  # fmt: skip
@pytest.mark.parametrize("kind", [protocol.Completion, protocol.Chat])
def test_what_is_not_honoured_is_named(kind, given):
    with pytest.raises(ValueError) as caught:
        read(kind, **given)
    status, body = describe(caught.value)
    name = next(iter(given))
    assert (status, body["error"]["param"]) == (400, name) and name in body["error"]["message"]


@pytest.mark.parametrize("name", ["regex", "grammar", "whitespace_pattern", "decoding_backend"])
@pytest.mark.parametrize("kind", [protocol.Completion, protocol.Chat])
def test_a_deleted_guided_field_points_to_structured_outputs(kind, name):
    with pytest.raises(ValueError, match=f"guided_{name}=.*use structured_outputs"):
        read(kind, **{f"guided_{name}": "a"})


def test_a_field_of_the_other_route_is_refused():
    read(mm_processor_kwargs={"max_pixels": 1})  # A completion has no image for it to change.
    for name in protocol.Chat.names() - protocol.Completion.names() - {"mm_processor_kwargs"}:
        assert name in protocol.Completion.unsupported
    with pytest.raises(ValueError, match="top_logprobs=2 is not supported; use logprobs"):
        read(top_logprobs=2)
    with pytest.raises(ValueError, match="prompt='a' is not supported"):
        read(protocol.Chat, prompt="a")


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [(protocol.Completion, completion_create_params), (protocol.Chat, chat_create_params)],
)
def test_every_field_of_openais_client_has_been_judged(kind, theirs):
    names = typing.get_type_hints(theirs.CompletionCreateParamsBase).keys()
    assert not names - kind.names() - kind.harmless - kind.unsupported.keys()


def test_a_neutral_value_passes_and_an_unknown_field_is_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(fields, "_logged", set())
    idle = {"repeat_penalty": 1.0, "mirostat": 0, "grammar": "", "user": "me", "cache_prompt": True}
    for _ in range(2):
        assert read(**idle, tenant="PRIVATE", **{"A PRIVATE key": 1})[1] == read()[1]
    assert [message.split("field ")[1] for message in caplog.messages] == [
        "tenant",
        "with an unusual name",
    ]


def test_a_near_miss_is_not_counted_as_another_prompt():
    with pytest.raises(ValueError, match="did you mean 'add_generation_prompt'"):
        protocol.Tokenize.read({"messages": CHAT, "add_generation_promt": False})


def test_other_spellings_that_are_honoured():
    assert read(max_completion_tokens=3)[0].max_tokens == 3
    assert read(do_sample=False, temperature=0.7)[1]["temperature"] == 0
    assert read(do_sample=True, temperature=0.7)[1]["temperature"] == 0.7
    for form, expected in [
        ({"type": "json_object", "schema": SCHEMA}, {"json": SCHEMA}),
        ({"type": "json_schema", "schema": SCHEMA}, {"json": SCHEMA}),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, {"json_object": True}),
    ]:
        assert read(response_format=form)[1]["structured_outputs"] == expected
