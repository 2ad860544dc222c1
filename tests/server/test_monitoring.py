"""What an operator sees of a live server: logs, ids, metrics, load and the drain."""

import asyncio
import contextlib
import http.client
import json
import re
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from core.entrypoints.http.metrics import HttpMetrics
from core.entrypoints.http.monitor import MonitorMiddleware
from core.entrypoints.serving.options import ServerOptions
from tests.server.running import KEY, Server
from tests.support import eventually

COMPLETE, TALK = "/v1/completions", "/v1/chat/completions"
SECRET = "Zebra"
FLAGS = """--device cpu --served-model-name m --log-format json --log-stats-interval 0.2
    --disable-access-log-for-endpoints /health,/metrics --enable-admin-endpoints --swap-space 1
    --trust-request-chat-template --verbose"""

# Every series that the Grafana and Perses dashboards of vLLM 0.33 query.
DASHBOARD_SERIES = """
    e2e_request_latency_seconds_bucket e2e_request_latency_seconds_count
    e2e_request_latency_seconds_sum generation_tokens_total inter_token_latency_seconds_bucket
    inter_token_latency_seconds_count inter_token_latency_seconds_sum iteration_tokens_total_count
    kv_cache_usage_perc num_requests_running num_requests_waiting prompt_tokens_total
    request_decode_time_seconds_sum request_generation_tokens_bucket
    request_max_num_generation_tokens_sum request_prefill_time_seconds_sum
    request_prompt_tokens_bucket request_queue_time_seconds_sum request_success_total
    request_time_per_output_token_seconds_bucket request_time_per_output_token_seconds_count
    request_time_per_output_token_seconds_sum time_to_first_token_seconds_bucket
    time_to_first_token_seconds_count time_to_first_token_seconds_sum"""


@pytest.fixture(scope="module")
def watched(wordy_folder):
    with Server(wordy_folder, *FLAGS.split(), env={"CORE_CPU_THREADS": "1"}) as server:
        yield server


def lines(server, **wanted):
    """Every whole line of the log must be JSON."""
    found = map(json.loads, server.log.split("\n")[:-1])
    return [line for line in found if wanted.items() <= line.items()]


def logged(server, path, body=None, **options):
    """A request's line in the log, found by the id in its response."""
    with contextlib.closing(server.begin(path, body, **options)) as link:
        response = link.getresponse()
        response.read()
    (line,) = eventually(lambda: lines(server, request_id=response.getheader("x-request-id")))
    assert line["status"] == response.status
    return line


def samples(server):
    families = text_string_to_metric_families(server.call("/metrics")[1])
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_logged_with_its_tokens_and_latency(watched, stream):
    body = {"prompt": [[5, 6, 7], [8]], "n": 2, "max_tokens": 3, "ignore_eos": True}
    line = logged(watched, COMPLETE, body | {"stream": stream})
    assert (line["message"], line["client"]) == ("POST /v1/completions", "127.0.0.1")
    assert (line["prompt_tokens"], line["completion_tokens"], line["cached_tokens"]) == (4, 12, 0)
    assert (line["finish_reason"], line["level"]) == ("length", "INFO")
    assert 0 < line["time_to_first_token"] <= line["latency"]


def test_every_process_logs_in_the_one_format_and_probes_are_left_out(watched):
    watched.call("/health")
    logged(watched, "/version")
    loggers = {line["logger"] for line in lines(watched)}
    assert {
        "core.cli.flags",
        "core.executor.model_runner",
        "core.server",
        "uvicorn.error",
    } <= loggers
    assert "/health" not in watched.log


def test_a_refusal_is_logged_with_its_reason_and_none_of_the_requests_text(watched):
    said = [{"role": "user", "content": SECRET}]
    for path, body, reason in [
        (COMPLETE, {"prompt": SECRET * 10**6}, "maximum context length is 200000"),
        (COMPLETE, {"prompt": {"text": SECRET}}, "prompt"),
        (COMPLETE, {"prompt": SECRET, "temperature": SECRET}, "temperature: .* number"),
        (COMPLETE, {"prompt": SECRET, "logit_bias": {SECRET: 1}}, "logit_bias"),
        (COMPLETE, {"prompt": SECRET, "model": SECRET}, "is not here"),
        (COMPLETE, {"prompt": SECRET, "suffix": SECRET}, "suffix=... is not supported"),
        (COMPLETE, {"prompt": SECRET, "structured_outputs": {"regex": f"({SECRET}"}}, "struct"),
        (COMPLETE, f'{{"prompt": "{SECRET}'.encode(), "JSON"),
        (TALK, {"messages": [SECRET]}, "role"),
        (TALK, {"messages": SECRET}, "messages"),
        (TALK, {"messages": [{"role": "user", "content": [{"type": SECRET}]}]}, "messages"),
        (TALK, {"messages": said, "chat_template": "{{raise_exception(messages)}}"}, "template"),
        ("/v1/responses", {"input": [{"type": SECRET}]}, "."),
        ("/v1/messages", {"messages": [{"role": SECRET, "content": SECRET}], "max_tokens": 1}, "."),
        (f"/nowhere?{SECRET}", {"prompt": SECRET}, "Not Found"),
    ]:
        line = logged(watched, path, body)
        assert line["level"] == "WARNING" and re.search(reason, line["reason"]), line
    assert "valid key" in logged(watched, TALK, {"messages": said}, key=SECRET)["reason"]
    assert logged(watched, TALK, {"messages": said, "max_tokens": 1})["status"] == 200
    assert SECRET not in watched.log and KEY not in watched.log


def test_a_fault_gets_500_and_its_message_stays_out_of_the_log(caplog):
    sent = []

    async def app(*_):
        raise KeyError(SECRET)

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [(b"x-request-id", b"r")]}
    asyncio.run(MonitorMiddleware(app, ServerOptions(), (), HttpMetrics(), None)(scope, None, send))
    assert sent[0]["status"] == 500 and (b"x-request-id", b"r") in sent[0]["headers"]
    assert "Traceback" in caplog.text and SECRET not in caplog.text


def test_an_error_in_mid_stream_is_logged_as_the_requests_status(watched):
    body = {"prompt": [5], "stream": True, "structured_outputs": {"choice": ["a b"]}}
    link = watched.begin(COMPLETE, body | {"bad_words": ["b"]}, headers={"X-Request-Id": "mid"})
    with contextlib.closing(link):
        response = link.getresponse()
        assert response.status == 200 and b'"error"' in response.read()
    (line,) = eventually(lambda: lines(watched, request_id="mid"))
    assert line["status"] == 400 and "cannot go on" in line["reason"]


def test_every_response_has_the_clients_id_or_a_new_one(watched):
    for number, path in enumerate(["/v1/models", "/nowhere", COMPLETE, "/load"]):
        mine = f'my "id" {number}'
        assert logged(watched, path, headers={"X-Request-Id": mine})["request_id"] == mine
        assert re.fullmatch("[0-9a-f]{32}", logged(watched, path, key=None)["request_id"])
    for bad in "x" * 257, "é", "a\tb":
        line = logged(watched, "/v1/models", headers={"X-Request-Id": bad})
        assert line["status"] == 400 and "X-Request-Id" in line["reason"]
    assert logged(watched, "/a%0Ab%1B c".replace(" ", "%20"))["message"] == "GET /a%0Ab%1B%20c"


def test_every_series_that_vllms_dashboards_query_is_there(watched):
    before = watched.metric("iteration_tokens_total_sum")
    watched.complete([9, 10, 11], max_tokens=1)
    assert watched.metric("iteration_tokens_total_sum") == before + 3
    labels = {sample.name: sample.labels for sample in samples(watched)}
    for name in DASHBOARD_SERIES.split():
        assert labels[f"vllm:{name}"]["model_name"] == "m"
    assert "finished_reason" in labels["vllm:request_success_total"]
    assert {"process_cpu_seconds_total", "process_resident_memory_bytes"} <= labels.keys()
    assert "None" not in labels["vllm:cache_config_info"].values()


def test_http_statuses_are_counted_under_labels_that_no_client_chooses(watched):
    def counts():
        names = "http_requests_total", "core:http_responses_total"
        ours = [each for each in samples(watched) if each.name in names]
        return {" ".join(sorted(each.labels.values())): each.value for each in ours}

    before = counts()
    for number in range(3):
        logged(watched, f"/unknown/{number}", method="PROPFIND")
        logged(watched, f"/v1/models/{number}")
    logged(watched, COMPLETE, {}, key=None)
    logged(watched, COMPLETE, {"prompt": [5], "max_tokens": 1})
    added = {key: n - before.get(key, 0) for key, n in counts().items() if n != before.get(key)}
    assert added == {
        "4xx none other": 3,
        "404 none": 3,
        "/v1/models/{name:path} 4xx GET": 3,
        "/v1/models/{name:path} 404": 3,
        "/v1/completions 4xx POST": 1,
        "/v1/completions 401": 1,
        "/v1/completions 2xx POST": 1,
        "/v1/completions 200": 1,
    }
    names = {sample.name for sample in samples(watched)}
    assert {"http_request_duration_seconds_sum", "http_request_duration_highr_seconds_sum"} <= names


def test_load_and_throughput_show_an_open_request_and_its_clients_leaving_is_logged(watched):
    with contextlib.closing(watched.endless()):
        eventually(lambda: watched.call("/load") == (200, {"server_load": 1}))
        busy = {"message": "Throughput", "running": 1, "waiting": 0}
        eventually(lambda: any(n["completion_tokens_per_second"] for n in lines(watched, **busy)))
    (left,) = eventually(lambda: lines(watched, status=499))
    assert left["completion_tokens"] > 0
    assert watched.call("/load")[1] == {"server_load": 0}


def test_the_prefix_cache_is_reset_only_with_the_key(watched):
    def cached():
        return logged(watched, COMPLETE, {"prompt": [7] * 100, "max_tokens": 1})["cached_tokens"]

    assert cached() == 0
    assert watched.call("/reset_prefix_cache", b"", key=None)[0] == 401
    assert cached() == 96
    assert watched.call("/reset_prefix_cache", b"") == (200, {"success": True})
    assert cached() == 0


def test_sleep_and_wake_up_need_the_key_and_requests_between_them_get_503(watched):
    body = {"prompt": [7] * 9, "max_tokens": 3, "temperature": 0}
    expected = watched.call(COMPLETE, body)[1]["choices"]
    for path, given in ("/sleep", b""), ("/wake_up", b""), ("/is_sleeping", None):
        assert watched.call(path, given, key=None)[0] == 401
    for path in "/sleep?level=3", "/sleep?mode=drop", "/wake_up?tags=cache":
        assert watched.call(path, b"")[0] == 400
    assert watched.call("/sleep?level=2", b"") == (200, {"status": "sleeping", "level": 2})
    assert watched.call("/wake_up?tags=weights", b"")[1]["status"] == "sleeping"
    assert watched.call("/is_sleeping") == (200, {"is_sleeping": True})
    for stream in False, True:
        status, answer = watched.call(COMPLETE, body | {"stream": stream})
        assert status == 503 and "asleep" in answer["error"]["message"]
    assert watched.call("/health")[0] == 200
    assert watched.call("/wake_up", b"") == (200, {"status": "awake", "tags": None})
    assert watched.call(COMPLETE, body)[1]["choices"] == expected


def test_a_drain_answers_probes_refuses_new_work_and_finishes_what_is_open(watched):
    """Last, since it ends the module's server."""
    body = json.dumps({"prompt": [5], "max_tokens": 4, "ignore_eos": True}).encode()
    unfinished = watched.begin(COMPLETE, body[:5], headers={"Content-Length": str(len(body))})
    kept_alive = watched.begin("/health")
    kept_alive.getresponse().read()
    watched.complete([5])
    watched.process.terminate()
    eventually(lambda: watched.call("/health")[0] == 503)
    assert kept_alive.sock.recv(1) == b""
    assert (watched.call("/ping")[0], watched.call("/metrics")[0]) == (503, 200)
    refused = watched.begin(COMPLETE, {"prompt": "a" * 10**7}).getresponse()
    assert (refused.status, refused.getheader("retry-after"), refused.will_close) == (
        503,
        "1",
        True,
    )
    assert "shutting down" in json.load(refused)["error"]["message"]
    unfinished.send(body[5:])
    assert json.load(unfinished.getresponse())["usage"]["completion_tokens"] == 4
    assert watched.process.wait(30) == 0
    assert lines(watched, message="Draining", open_requests=1) and "Traceback" not in watched.log


@pytest.mark.slow
def test_a_server_on_a_unix_socket(tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "s"
    with Server(tiny_folder, "--uds", path, key=None, wait=False) as server:
        eventually(lambda: f"at unix:{path}\n" in server.log)
        with contextlib.closing(http.client.HTTPConnection("any.name")) as link:
            link.sock = socket.socket(socket.AF_UNIX)
            link.sock.connect(str(path))
            link.request("POST", COMPLETE, '{"prompt": [5], "max_tokens": 1}')
            assert json.load(link.getresponse())["usage"]["total_tokens"] == 2
        server.process.terminate()
        assert server.process.wait(30) == 0 and not path.exists()
        assert re.search(r"Z INFO core.requests: POST \S+ request_id=\w+ status=200 ", server.log)


def test_a_failure_to_start_is_a_json_line_too():
    with Server("./absent", "--log-format", "json", "--port", -1, wait=False) as server:
        assert server.process.wait(60) == 1
        (line,) = lines(server)
        assert line["level"] == "ERROR" and "--port" in line["message"]
