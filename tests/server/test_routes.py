"""The other routes, the key, and requests that are refused."""

import contextlib
import json
import re

import pytest

import core
from core.entrypoints.serving.body import MAX_BODY_BYTES
from tests.api.cases import ABC, ABC_TEXT, CHAT, CHAT_LENGTH, FRANCE, FRANCE_IDS
from tests.support import SMOLLM, eventually

COMPLETE, TALK = "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}


def test_models_are_listed_and_retrieved_under_each_name(server):
    first, second = server.client.models.list()
    assert (first.id, second.id, first.max_model_len) == (SMOLLM, "other", 2048)
    assert server.client.models.retrieve(SMOLLM) == first
    assert server.complete(ABC, model="other", max_tokens=1)["model"] == "other"
    assert server.call("/v1/models/nobody")[0] == 404


def test_the_start_up_line_names_the_device_dtype_context_and_cache(server):
    line = rf"Loaded {SMOLLM} on cpu: float32, context of 2,048 tokens, KV cache of [\d,]+ tokens"
    assert len(re.findall(line, server.log)) == 1


def test_tokenize_and_detokenize(server):
    status, answer = server.call("/tokenize", {"prompt": FRANCE})
    assert (status, answer["tokens"], answer["count"]) == (200, FRANCE_IDS, 5)
    assert server.call("/tokenize", {"messages": CHAT})[1]["count"] == CHAT_LENGTH
    assert server.call("/detokenize", {"tokens": FRANCE_IDS}) == (200, {"prompt": FRANCE})
    assert server.call("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"


def test_the_key_guards_every_route_but_health_and_metrics(server):
    paths = [*server.call("/openapi.json")[1]["paths"], "/openapi.json", "/nothing", "/health/"]
    assert len(paths) > 12
    for path in paths:
        for prefix in "", "/proxied":
            for key in None, "sesam", "sésame":
                status, _ = server.call(prefix + path, key=key)
                assert status == (200 if path in ("/health", "/metrics") else 401), path
    assert server.call("/proxied/version") == (200, {"version": core.__version__})
    assert server.call("/ping") == (200, "")


def test_a_browser_is_let_in_only_from_an_allowed_origin(server):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.call(COMPLETE, key=None, method="OPTIONS", headers=headers)[0]

    assert (preflight("http://127.0.0.1:3000"), preflight("http://127.0.0.1:4000")) == (200, 400)


def test_metrics_count_what_was_done(server):
    expected = {
        "prompt_tokens_total": 8,
        "generation_tokens_total": 10,
        "request_success_total": 1,
        "prefix_cache_queries_total": 8,
        "prefix_cache_hits_total": 0,
        "num_preemptions_total": 0,
        "core:compilations_total": 0,
        "request_prompt_tokens_sum": 8,
        "request_generation_tokens_sum": 10,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 9,
        "e2e_request_latency_seconds_count": 1,
        "request_queue_time_seconds_count": 1,
        "request_prefill_time_seconds_count": 1,
        "request_decode_time_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "request_max_num_generation_tokens_sum": 10,
        "kv_cache_usage_perc": 0,
    }

    def read():
        return {name: server.metric(name, model_name=SMOLLM, engine="0") for name in expected}

    eventually(server.is_idle)
    before = read()
    server.complete(ABC)
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert server.metric("request_success_total", finished_reason="length") >= 1
    assert server.metric("cache_config_info", block_size="32", gpu_memory_utilization="0.9") == 1


def test_a_body_as_windows_saves_it_is_read(server):
    body = json.dumps({"prompt": ABC, "temperature": 0, "max_tokens": 10}, indent=1)
    _, answer = server.call(COMPLETE, body.replace("\n", "\r\n").encode("utf-8-sig"))
    assert answer["choices"][0]["text"] == ABC_TEXT


BAD = [
    *[(COMPLETE, {"prompt": empty}, "empty") for empty in ("", [], [[]], ["a", ""])],
    *[
        (COMPLETE, {"prompt": odd}, "token ids")
        for odd in (5, [1.5], [True], [1, "a"], {}, [[[1]]])
    ],
    *[
        (COMPLETE, {"prompt": "a"} | fields, "out of range")
        for token in (49152, -1, 10**30)
        for fields in [
            {"prompt": [token]},
            {"logit_bias": {token: 1}},
            {"allowed_token_ids": [token]},
            {"stop_token_ids": [token], "min_tokens": 2},
        ]
    ],
    (COMPLETE, {}, "prompt is missing"),
    (COMPLETE, [], "JSON object"),
    (COMPLETE, b"{", "JSON"),
    (COMPLETE, b'{"prompt": "\xff"}', "UTF-8"),
    (COMPLETE, '{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
    (COMPLETE, b'{"prompt": "\\ud800"}', "JSON"),
    (COMPLETE, b'{"prompt": "a", "temperature": NaN}', "JSON"),
    (COMPLETE, b'{"prompt": "a", "top_p": 1e999}', "finite"),
    (COMPLETE, b"[" * 100_000, "nested"),
    (COMPLETE, {"prompt": [5] * 2049}, "^This model's maximum context length is 2048.*2049"),
    (COMPLETE, {"prompt": "a" * 10**6}, "characters"),
    (COMPLETE, {"prompt": "a", "n": 129}, "128"),
    (COMPLETE, {"prompt": ["a"] * 17, "n": 128}, "2048 choices"),
    (COMPLETE, {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}, "4,194,304"),
    (COMPLETE, {"prompt": "a", "n": 128, "max_tokens": 2000, "logprobs": 20}, "4,194,304; stream"),
    (COMPLETE, {"prompt": "a", "allowed_token_ids": [5] * 10**6}, "at most 524288"),
    ("/tokenize", {"prompt": "a" * (2**21 + 1)}, "2,097,152 characters"),
    (TALK, {"messages": CHAT, "documents": [{"text": "a"}]}, r"leaves out documents\[0\]"),
    (COMPLETE, {"prompt": "a", "n": 128, "stop": ["b"] * 129}, "16,384"),
    (COMPLETE, {"prompt": "a", "stop_token_ids": [""] * 10**6}, r"stop_token_ids\.0=[^;]*$"),
    (COMPLETE, {"prompt": "a", "logit_bias": dict.fromkeys(range(10**5), "")}, "logit_bias"),
    (COMPLETE, {"prompt": "a", "allowed_token_ids": [2644], "bad_words": ["cat cat"]}, "No token"),
    (COMPLETE, {"prompt": "a", "max_tokens": 0}, "echo"),
    (COMPLETE, {"prompt": "a", "logprobs": 21}, "max_logprobs"),
    (COMPLETE, {"prompt": "a", "logprobs": 1, "echo": True, "prompt_logprobs": "x"}, "integer"),
    (COMPLETE, {"prompt": "a", "stream_options": {}}, "stream=true"),
    (COMPLETE, {"prompt": "a", "stop": [""], "stream": True}, "stop"),
    (COMPLETE, {"prompt": "a", "best_of": 2}, "not supported"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, "not supported"),
    (COMPLETE, {"prompt": "a", "structured_outputs": {"regex": "("}, "stream": True}, "regex"),
    (COMPLETE, {"prompt": "a", "guided_json": {"enum": ["x" * 10**7]}}, "more than"),
    (
        COMPLETE,
        {"prompt": "a", "guided_choice": ["a"], "structured_outputs": {"regex": "a"}},
        "one",
    ),
    (TALK, {"messages": []}, "messages"),
    (TALK, {"messages": ["hello"]}, "role"),
    (TALK, {"messages": [{"role": "user", "content": [{"image_url": "data:"}]}]}, "no images"),
    (TALK, {"messages": CHAT, "top_logprobs": 1}, "logprobs=true"),
    (TALK, {"messages": CHAT, "chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
    (TALK, {"messages": CHAT, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "template"),
    (TALK, {"messages": CHAT, "response_format": {"type": "json_schema"}}, "needs a json_schema"),
    (TALK, {"messages": CHAT, "tools": [1]}, "tools.0"),
    (TALK, {"messages": CHAT, "tools": [{"type": "web_search"}]}, "not a function"),
    (TALK, {"messages": CHAT, "tool_choice": TOOL}, "not in tools"),
    ("/tokenize", {}, "messages is missing"),
    ("/detokenize", {"tokens": [49152]}, "out of range"),
]


def test_bad_requests_get_400_with_the_cause_and_disturb_nobody(server):
    body = {"prompt": ABC, "temperature": 0, "max_tokens": 10}
    with contextlib.closing(server.begin(COMPLETE, body)) as bystander:
        for path, bad, cause in BAD:
            status, answer = server.call(path, bad)
            assert status == 400, (repr(bad)[:200], answer)
            error = answer["error"]
            assert (error["type"], error["code"]) == ("BadRequestError", 400)
            assert re.search(cause, error["message"]), (repr(bad)[:200], error)
        assert json.load(bystander.getresponse())["choices"][0]["text"] == ABC_TEXT


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_over_the_limit_gets_413(server, declared):
    body = b" " * (MAX_BODY_BYTES + 1)
    status, answer = server.call(COMPLETE, body if declared else iter([body]))
    assert (status, answer["error"]["code"]) == (413, 413)


def test_a_wrong_path_or_method_gets_the_same_kind_of_body(server):
    assert server.call("/v1/audio/speech", {})[1]["error"]["type"] == "NotFoundError"
    assert server.call(COMPLETE)[1]["error"]["code"] == 405
