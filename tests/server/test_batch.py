"""`core run-batch`."""

import asyncio
import contextlib
import hashlib
import io
import json
import random
import subprocess
import sys

import pytest

from core.cli import main, run_batch
from core.config import EngineConfig
from core.entrypoints.openai import batch_files
from core.entrypoints.openai.batch import BatchRunner, check_requests
from core.entrypoints.openai.batch_files import Results, numbered_lines
from core.entrypoints.serving import response
from core.entrypoints.serving.options import ServiceOptions
from core.entrypoints.serving.service import Service
from tests.api.cases import CHAT
from tests.files.fuzzing import altered, fuzz, memory_cap, spliced
from tests.support import ROOT, eventually


def line(custom_id, url="/v1/completions", **body):
    body = {"prompt": None if "messages" in body else "é", "max_tokens": 3, "seed": 1} | body
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False)


def results_in(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def service(wordy_folder):
    config = EngineConfig(model=wordy_folder, device="cpu", max_num_seqs=2, max_model_len=96)
    with contextlib.closing(
        Service(config, ServiceOptions(served_model_name=["M"]), verified=True)
    ) as service:
        yield service


@pytest.fixture
def run(service, tmp_path):
    def run(data, output=tmp_path / "out.jsonl", keep_all=False):
        def lines():
            return numbered_lines(io.BufferedReader(io.BytesIO(data)))

        with contextlib.closing(Results(output)) as results:
            check_requests(results, lines(), service.names[0], keep_all)
            batch = BatchRunner(service, results, keep_all)
            asyncio.run(batch.run(lines()))
        return results_in(output), batch.counts

    return run


def test_a_line_may_ask_for_a_response(run):
    body = {"input": CHAT, "max_output_tokens": 3, "seed": 1, "stream": True}
    lines = [
        json.dumps({"custom_id": "a", "url": "/v1/responses", "body": body}),
        line("b", "/v1/chat/completions", messages=CHAT),
    ]
    results, _ = run("\n".join(lines).encode())
    response, chat = (r["response"]["body"] for r in sorted(results, key=lambda r: r["custom_id"]))
    assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]


def test_a_bad_line_is_reported_and_stops_nothing(run, monkeypatch, caplog):
    monkeypatch.setattr(batch_files, "MAX_IMAGE_BODY_BYTES", 5000)
    lines = [
        line("a", stream=True).encode(),
        b"{oops",
        line("b", "/v1/embeddings").encode(),
        line("a").encode(),
        line("c", "/v1/chat/completions", messages=[{"content": "PRIVATE"}]).encode(),
        line("d").encode("latin-1"),
        line("e", prompt="x" * 20_000).encode(),
        b"[" * 4000,
        line("f", model="nobody").encode(),
        line(7, "/v1/chat/completions", messages=CHAT).encode(),
    ]
    results, counts = run(b"\n".join(lines))
    assert counts == {"succeeded": 2, "failed": 8}
    good = {r["custom_id"]: r["response"]["body"]["object"] for r in results if not r["error"]}
    assert good == {"a": "text_completion", "7": "chat.completion"}
    places = sorted(r["error"]["message"].split(":")[0] for r in results if r["error"])
    assert places == [f"Line {number}" for number in range(2, 10)]
    assert "Line 5 failed" in caplog.text and "PRIVATE" not in caplog.text


def test_a_file_as_windows_saves_it_gives_the_same_results(run, tmp_path):
    def texts(results):
        return {r["custom_id"]: r["response"]["body"]["choices"] for r in results}

    lines = [line("a"), line("b", prompt="x\u2028y")]
    clean, _ = run("\n".join(lines).encode(), tmp_path / "clean.jsonl")
    saved = "\r\n \r\n".join(lines) + "\r\n\r\n"
    assert texts(run(saved.encode("utf-8-sig"))[0]) == texts(clean)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_utf_16_file_gets_one_message_before_the_model_loads(tmp_path, capsys, encoding):
    (source := tmp_path / "in").write_text(f"{line('a')}\n{line('b')}", encoding)
    assert main(["run-batch", "M", "-i", str(source), "-o", str(tmp_path / "out")]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert "UTF-16" in message and "save it as UTF-8" in message
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("custom_id", "Custom_ID"),
        ("method", "Method"),
        ("url", "URL"),
        ("body", "body "),
        ("prompt", "Prompt"),
        ("max_tokens", "MAX_TOKENS"),
        ("POST", "post"),
        ("/v1/completions", "/V1/completions"),
    ],
)
def test_a_key_in_another_case_fails_its_line_by_name(run, right, wrong):
    (result,), _ = run(line("a").replace(right, wrong).encode())
    assert result["response"]["status_code"] == 400 and repr(wrong) in result["error"]["message"]


def test_every_damaged_line_gets_a_result_and_none_is_the_servers_fault(run, tmp_path):
    rng = random.Random(0)
    lines = [spliced(rng, line(f"a{n}").encode()) for n in range(60)]
    lines += [json.dumps(altered(rng, json.loads(line(f"b{n}")))).encode() for n in range(60)]
    data = b"\n".join(lines)
    results, counts = run(data)
    assert len(results) == len([each for each in data.splitlines() if each.strip()])
    assert {result["response"]["status_code"] for result in results} == {200, 400}
    assert run(data)[1]["done earlier"] == counts["succeeded"]

    output = tmp_path / "out.jsonl"
    sound = b"".join(output.read_bytes().splitlines(keepends=True)[:3])
    fuzz(
        60,
        lambda rng: spliced(rng, sound),
        lambda d: (output.write_bytes(d), Results(output).close()),
    )


def test_only_a_result_is_read_past_the_limit_of_a_line(run, tmp_path, monkeypatch):
    before, _ = run(line("a").encode())
    monkeypatch.setattr(batch_files, "MAX_IMAGE_BODY_BYTES", 200)
    assert run(line("a").encode()) == (before, {"succeeded": 0, "failed": 0, "done earlier": 1})
    assert run(b" " * 300 + line("b").encode(), keep_all=True)[1]["failed"] == 1
    with (huge := tmp_path / "huge").open("wb") as file:
        file.write(b"Something else")
        file.truncate(1 << 30)
    with memory_cap(), pytest.raises(ValueError, match="not a batch result"):
        Results(huge)


@pytest.mark.parametrize("cut", [1, 5, 200])
def test_a_rerun_keeps_successes_and_redoes_the_rest(run, tmp_path, cut):
    output = tmp_path / "out.jsonl"
    run(f"{line('a')}\n{line('b', n=0)}".encode())
    before, _ = run(f"{line('a')}\n{line('b', n=0)}\n{line('c')}".encode())
    assert [r["custom_id"] for r in before] == ["a", "b", "c"]
    output.write_bytes(output.read_bytes()[:-cut])
    after, counts = run("\n".join(map(line, "abc")).encode())
    whole = 1 + (cut == 1)  # A result that lacks only its newline stays.
    assert counts == {"done earlier": whole, "succeeded": 3 - whole, "failed": 0}
    assert after[0] == before[0] and sorted(r["custom_id"] for r in after) == ["a", "b", "c"]
    assert list(tmp_path.iterdir()) == [output]


def test_results_of_another_batch_with_the_same_ids_are_not_passed_off(run, tmp_path):
    before, _ = run(line("a").encode())
    with pytest.raises(ValueError, match="another request or model"):
        run(line("a", prompt="other").encode())
    with pytest.raises(ValueError, match="'a', which the input does not ask for"):
        run(line("b").encode())
    assert results_in(tmp_path / "out.jsonl") == before
    assert run(line("b").encode(), keep_all=True)[0][0] == before[0]


def test_unseeded_lines_get_the_same_distinct_samples_however_the_run_is_cut(run, tmp_path):
    def samples(results):
        choices = {r["custom_id"]: r["response"]["body"]["choices"] for r in results}
        return [each["text"] for _, own in sorted(choices.items()) for each in own]

    lines = [line(n, seed=None, prompt=["a", "a"], max_tokens=6) for n in range(6)]
    run("\n".join(lines[:3]).encode())
    resumed = samples(run("\n".join(lines).encode())[0])
    assert len(set(resumed)) == 12
    assert resumed == samples(run("\n".join(lines).encode(), tmp_path / "at once")[0])


def test_results_of_other_weights_or_settings_are_not_resumed(run, service, tmp_path, monkeypatch):
    data = f"{line('a')}\n{line('b', n=0)}".encode()
    output, client = tmp_path / "out.jsonl", service.client
    run(data)
    before = output.read_bytes()
    for owner, name, value in [
        (client, "digest", "retrained"),
        (client, "dtype", "float16"),
        (client, "chat_template", "{{ messages }}"),
        (client.config, "quantization", "int4"),
        (client.config, "override_generation_config", {"temperature": 0.5}),
        (service.options, "reasoning_parser", "qwen3"),
    ]:
        with (
            monkeypatch.context() as patch,
            pytest.raises(ValueError, match="other weights or set"),
        ):
            patch.setattr(owner, name, value)
            run(data)
        assert output.read_bytes() == before
    monkeypatch.setattr(client.config, "max_num_seqs", 7)
    assert run(data)[1]["done earlier"] == 1


def test_results_of_the_first_release_stay_whole_and_resume_when_asked(run, service, tmp_path):
    output = tmp_path / "out.jsonl"
    stored = (ROOT / "tests/server/results-0.1.0.jsonl").read_bytes()
    output.write_bytes(stored)
    data = "\n".join(map(line, "abc")).encode()
    with pytest.raises(ValueError, match=r"do not record.*--keep-earlier-results"):
        run(data)
    assert output.read_bytes() == stored
    assert run(data, keep_all=True)[1] == {"done earlier": 1, "succeeded": 2, "failed": 0}
    assert output.read_bytes().startswith(stored.splitlines(keepends=True)[0])


FAILURE = {"status_code": 400, "request_id": "req_1", "body": {}}


@pytest.mark.parametrize(
    "content",
    [
        {"custom_id": "a", "prompt": "why?", "response": "labelled"},
        {
            "id": "vllm-1",
            "custom_id": "a",
            "response": FAILURE | {"status_code": 200},
            "error": None,
        },
        {"id": "batch_req_" + "0" * 32, "custom_id": "a", "response": FAILURE, "error": None},
        b"\0" * 100,
        b"{\n",
        b'{"id":"batch_req_1"}\ta label\n',
        b'{"id":"batch_req_1"}\ta label',
    ],
    ids=["data", "vLLM's", "OpenAI's", "zeros", "indented", "labelled", "labelled, last"],
)
def test_a_file_that_core_did_not_write_is_left_alone(tmp_path, content):
    data = content if isinstance(content, bytes) else json.dumps(content).encode() + b"\n"
    (path := tmp_path / "out").write_bytes(data)
    with pytest.raises(ValueError, match="not a batch result"):
        Results(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize("key", ["temperature", "Temperature"])
def test_a_setting_beside_the_body_fails_its_line_and_a_label_does_not(run, key):
    lines = [json.loads(line("a")) | {"topic": 1}, json.loads(line("b")) | {key: 0}]
    results, _ = run("\n".join(map(json.dumps, lines)).encode())
    errors = {each["custom_id"]: each["error"] for each in results}
    assert errors["a"] is None and f'{key} stands beside "body"' in errors["b"]["message"]


def test_an_answer_that_grows_past_the_limit_fails_alone(run, monkeypatch):
    monkeypatch.setattr(response, "MAX_OUTPUT_ENTRIES", 20)
    results, _ = run(f"{line('a')}\n{line('b', max_tokens=30, ignore_eos=True)}".encode())
    assert [each["response"]["status_code"] for each in results] == [200, 400]


def test_the_status_is_1_if_a_line_failed(service, tmp_path, monkeypatch):
    monkeypatch.setattr(run_batch, "Service", lambda *_, **__: service)
    monkeypatch.setattr(service, "close", lambda: None)
    command = ["run-batch", "M", "-i", str(source := tmp_path / "in"), "-o", str(tmp_path / "out")]
    for text, status in (line("a", n=0), 1), (f"[{line('a')}]", 1), (line("a"), 0), (line("a"), 0):
        source.write_text(text)
        assert main(command) == status


def test_the_digest_in_stored_results_keeps_its_recipe():
    spelled = b'["M", "a", "/v1/completions", {"n": 1, "prompt": "\\u00e9"}]'
    digest = batch_files.digest_of("M", "a", "/v1/completions", {"prompt": "é", "n": 1})
    assert digest == hashlib.sha256(spelled).hexdigest()[:32]


def test_an_output_that_is_something_else_or_in_use_is_left_alone(tmp_path, capsys):
    (path := tmp_path / "in.jsonl").write_text(line("a"))
    assert main(["run-batch", "--model", "M", "-i", str(path), "-o", str(path)]) == 1
    assert "is the input too" in capsys.readouterr().err and path.read_text() == line("a")
    output = tmp_path / "out.jsonl"
    with contextlib.closing(Results(output)), pytest.raises(ValueError, match="Another run"):
        Results(output)


@pytest.mark.slow
def test_a_killed_run_goes_on_where_it_stopped(wordy_folder, tmp_path):
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("\n".join(line(i, max_tokens=50, ignore_eos=True) for i in range(100)))
    command = [sys.executable, "-m", "core", "run-batch", wordy_folder, "-i", requests]
    command += ["-o", output, "--max-num-seqs", "2"]
    with subprocess.Popen(command) as first:
        eventually(lambda: output.exists() and output.read_bytes().count(b"\n") >= 3)
        first.kill()
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert len(kept.splitlines()) < 100
    subprocess.run(command, check=True)
    assert output.read_bytes().startswith(kept)
    assert sorted(int(result["custom_id"]) for result in results_in(output)) == list(range(100))
