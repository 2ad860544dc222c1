"""Starting the server as vLLM's users do."""

import contextlib
import http.client
import socket
import ssl
import subprocess
import sys

import pytest

from core.cli import main, serve
from core.entrypoints.http.listener import bind
from core.entrypoints.serving.options import ServerOptions
from tests.server.running import Server
from tests.support import free_port

VLLMS_LINE = """--gpu-memory-utilization 0.95 --tensor-parallel-size 1 --dtype bfloat16
    --kv-cache-dtype auto --swap-space 32 --max-num-seqs 128 --block-size 128 --host 127.0.0.1"""


@pytest.fixture
def parsed(monkeypatch):
    """What a command line would be served with."""
    calls = []
    monkeypatch.setattr(serve, "serve", lambda *both: calls.append(both))

    def parse(*words):
        assert main(["serve", *map(str, words)]) == 0
        return calls.pop()

    return parse


def test_flags_take_either_spelling_and_one_without_effect_says_so_once(parsed, caplog):
    line = """--enable-log-requests M --swap_space=4 --max_model_len 8K -tp 2
        --no_enable_prefix_caching --api-key a b --api_key c --kv-cache-dtype auto
        --hf-overrides {"factor":2} --max-num-batched-tokens 1.5k -O3 --load-format safetensors
        --distributed-executor-backend uni --scheduling-policy fcfs"""
    config, options = parsed(*line.split())
    assert (config.model, config.max_model_len, config.tensor_parallel_size) == ("M", 8192, 2)
    assert (config.enable_prefix_caching, config.max_num_batched_tokens) == (False, 1500)
    assert config.hf_overrides == {"factor": 2}
    assert (options.host, options.port, options.api_key) == ("127.0.0.1", 8000, ["a", "b", "c"])
    assert caplog.messages == [
        "These flags have no effect in core: --enable-log-requests, --optimization-level, "
        "--swap-space"
    ]


def test_vllms_flags_for_operators_have_their_effect(parsed, caplog):
    line = """M --disable-log-stats --enable-request-id-headers --enable-server-load-tracking
        --enable-auto-tool-choice --disable-access-log-for-endpoints /health,/ping /metrics"""
    options = parsed(*line.split())[1]
    assert options.disable_log_stats and not caplog.messages
    assert options.disable_access_log_for_endpoints == ["/health", "/ping", "/metrics"]


def test_vllms_dev_mode_adds_routes_only_behind_a_key(parsed, monkeypatch, caplog):
    assert not parsed("M", "--api-key", "k")[1].enable_admin_endpoints
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    assert parsed("M", "--api-key", "k")[1].enable_admin_endpoints
    assert not parsed("M")[1].enable_admin_endpoints and "has no key" in caplog.text


def test_traces_without_their_extra_stop_the_start(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "core.entrypoints.http.traces", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    assert main(["serve", "./M", "--otlp-traces-endpoint", "grpc://127.0.0.1:1"]) == 1
    assert "pip install opentelemetry-sdk" in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["CORE_API_KEY", "VLLM_API_KEY"])
def test_the_key_may_come_from_the_environment(parsed, monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    assert parsed("M")[1].api_key == ["secret"]


@pytest.mark.parametrize("variable", ["CORE_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_variable_stops_the_start(parsed, monkeypatch, capsys, variable, value):
    monkeypatch.setenv(variable, value)
    assert main(["serve", "M"]) == 1 and f"{variable} is empty" in capsys.readouterr().err


def test_several_config_files_add_up(parsed, tmp_path):
    (tmp_path / "a").write_text("api-key: ONE\nport: 1")
    (tmp_path / "b").write_text("port: 2")
    options = parsed("M", "--config", tmp_path / "a", "--config", tmp_path / "b")[1]
    assert (options.api_key, options.port) == (["ONE"], 2)


@pytest.mark.parametrize(
    "text",
    [
        "api-key: @PRIVATE",
        "api-key: 'PRIVATE",
        "api-key:PRIVATE\nport: 1",
        "api-key PRIVATE: 1",
        "apikey: PRIVATE",
        "api-key: [[PRIVATE]]",
        "api-key: {a: !!int PRIVATE}",
    ],
)
def test_no_error_shows_a_key(parsed, tmp_path, capsys, text):
    (tmp_path / "c").write_text(text)
    with pytest.raises((SystemExit, AssertionError)):
        parsed("M", "--config", tmp_path / "c")
    assert "private" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_fills_in_what_the_command_line_leaves_out(parsed, tmp_path, encoding):
    lines = [
        *["# A comment", "model: M", "Port: 1", "max_num_seqs: 7", "", "dtype: half"],
        *["served-model-name: [a, 3.10]", "enable-prefix-caching: false", "tokenizer:"],
        *["hf-overrides: {x: [1]}", "disable-log-stats: true", "api-key: 0123"],
    ]
    (path := tmp_path / "serve.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    config, options = parsed("--config", path, "--port", 2)
    assert (config.model, config.max_num_seqs, config.dtype) == ("M", 7, "float16")
    assert (config.enable_prefix_caching, config.hf_overrides) == (False, {"x": [1]})
    assert (options.port, options.served_model_name, options.api_key) == (
        2,
        ["a", "3.10"],
        ["0123"],
    )
    assert parsed("N", "--config", path)[0].model == "N"


def test_a_config_file_in_another_encoding_is_refused_with_the_remedy(tmp_path, capsys):
    (path := tmp_path / "serve.yaml").write_bytes("served-model-name: Zoé".encode("latin-1"))
    assert main(["serve", "M", "--config", str(path)]) == 1
    assert "save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "config", "message"),
    [
        ([], None, "Name the model"),
        (["./M", "--served-model-nam", "a"], None, "did you mean '--served-model-name'"),
        (["./M", "--kv-cache-dtype", "fp8_e5m2"], None, "'auto', 'float16', 'int8' or 'fp8'"),
        (["./M", "--headless"], None, "serve: --headless is not supported; leave it out"),
        (["./M", "--port", "-1"], None, "serve: --port '-1': "),
        (["./M"], "rope-scaling: a", "unknown flag --rope-scaling; "),
        (["./M"], "enable-loras: true", "did you mean '--enable-lora'"),
        (["./M", "--api-key", ""], None, "--api-key is empty"),
        (["./M", "--tool-call-parser", "hermse"], None, "did you mean 'hermes'"),
        (["./M", "--enable-admin-endpoints"], None, "--enable-admin-endpoints needs a key"),
        (["./M", "--disable-access-log-for-endpoints", "health"], None, "such as /health"),
        (["./M", "--log-format", "xml"], None, "'text' or 'json'"),
        (["./M", "--uds", "absent/s"], None, "choose another --uds"),
        (["./M", "--uds", "s" * 200], None, "too long; choose another --uds"),
        (["./M", "--ssl-certfile", "nowhere.pem"], None, "--ssl flags cannot be used"),
        (["./M"], "prot: 1", "did you mean '--port'"),
        (["./M"], "api-key:", "--api-key is empty"),
        (["./M"], "api-key: []", "empty list"),
        (["./M"], "config: other.yaml", "once for each file"),
        (["./M"], "- port", "lines such as"),
        (["./M"], "a: &a [1]\nb: [*a, *a]", "alias"),
        (["./M"], "a: " + "[" * 2000, "cannot be read as YAML"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(capsys, tmp_path, words, config, message):
    if config:
        (tmp_path / "c.yaml").write_text(config)
        words = [*words, "--config", str(tmp_path / "c.yaml")]
    try:
        status = main(["serve", *words])
    except SystemExit as exit:
        status = exit.code
    assert status in (1, 2) and message in capsys.readouterr().err


def bound(**options):
    return contextlib.closing(bind(ServerOptions(**options)))


def refuses_the_port(port, capsys):
    status = main(["serve", "./absent", "--port", str(port)])
    return status == 1 and "choose another --port" in capsys.readouterr().err


def test_a_port_in_use_is_named_before_anything_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert refuses_the_port(taken.getsockname()[1], capsys)


def test_a_port_is_in_use_while_its_server_still_loads(capsys):
    with bound(port=free_port()) as loading:
        assert refuses_the_port(loading.socket.getsockname()[1], capsys)


def test_of_two_servers_that_follow_a_stopped_one_the_later_is_told():
    port = free_port()
    with bound(port=port) as stopped:
        stopped.listen()
        with socket.create_connection(stopped.socket.getsockname()):
            stopped.socket.accept()[0].close()  # The side that closes first lingers.
    with bound(port=port) as first, bound(port=port) as second:
        first.listen()
        with pytest.raises(ValueError, match="choose another --port"):
            second.listen()


def test_a_unix_socket_replaces_only_one_that_nobody_listens_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with bound(uds="s") as first, bound(uds="s") as second:
        second.listen()
        with pytest.raises(ValueError, match="replaced"):
            first.listen()
        first.close()
        with pytest.raises(ValueError, match="in use; choose another --uds"):
            bound(uds="s")
    assert not (tmp_path / "s").exists()
    (tmp_path / "s").write_text("kept")
    with pytest.raises(ValueError, match="in use"):
        bound(uds="s")
    assert (tmp_path / "s").read_text() == "kept"


@pytest.mark.slow
def test_vllms_module_and_line_work_and_over_https(tiny_folder, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True)
    flags = [*VLLMS_LINE.split(), "--ssl-keyfile", key, "--ssl-certfile", certificate]
    module = "-m", "core.entrypoints.openai.api_server"
    with Server("--model", tiny_folder, *flags, command=module, key=None) as server:
        trust = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=trust)
        connection.request("POST", "/v1/completions", '{"prompt": [5], "logprobs": 1}')
        assert b"token_id:" in connection.getresponse().read()
        assert server.log.count("--swap-space") == server.log.count("has no tokenizer") == 1
        server.process.terminate()
        assert server.process.wait(30) == 0
