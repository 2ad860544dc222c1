"""`core generate`, `chat`, `bench` and `new-plugin`."""

import io
import json
import re
import sys

import pytest

from core.cli import main, terminal
from core.testing import tiny_model
from tests.support import SMOLLM, run_python

GREEDY = [SMOLLM, "--dtype", "float32", "--temperature", "0"]
ABC = "A B C D E F G H"


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_generate_takes_flags_in_either_spelling_among_the_prompts(run):
    status, out, _ = run("generate", *GREEDY, ABC, "--max_tokens", 10, ABC, "--stop", " L")
    assert (status, out) == (0, f"{ABC} I J K\n" * 2)


def test_generate_reads_a_prompt_as_windows_saves_it(run):
    stdin = f"{ABC}\r\n".encode("utf-8-sig")
    assert run("generate", *GREEDY, "--max-tokens=3", stdin=stdin)[:2] == (0, f"{ABC} I J K\n")


def test_generate_refuses_endless_input(run, monkeypatch):
    monkeypatch.setattr("core.cli.generate.MAX_INPUT_BYTES", 1 << 20)
    status, _, said = run("generate", *GREEDY, stdin=bytes(2 << 20))
    assert status and "larger than the limit of 1 MiB" in said


def test_chat_answers_each_line_with_the_conversation_so_far(run):
    asked = b"What is the capital of France?\r\n"
    status, out, _ = run("chat", *GREEDY, stdin=asked + b"\nAnd of Italy?\n/clear\n" + asked)
    first, second, third = out.splitlines()
    assert (status, first, third) == (0, "The capital of France is Paris.", first)
    assert "Rome" in second


def test_chat_commands_do_not_reach_the_model(run):
    typed = "/help\r\n/quit\r\n/exit\r\nHello\r\n".encode("utf-8-sig")
    status, out, err = run("chat", *GREEDY, stdin=typed)
    assert (status, out) == (0, "")
    assert all(command in err for command in ("/clear", "/exit", "/help"))


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_input_in_another_encoding_is_refused_with_the_remedy(run, command):
    status, out, err = run(command, *GREEDY, stdin="Hello\n".encode("utf-16"))
    assert (status, out) == (1, "") and "convert it to UTF-8" in err


@pytest.mark.parametrize(
    "words", [["generate", "Hi", "--max-tokens=1"], ["chat"], ["bench", "--workloads=prefill"]]
)
def test_one_line_at_the_start_says_what_was_loaded(run, words):
    sizes = "--max-model-len=1000", "--block-size=32", "--num-gpu-blocks-override=40"
    _, out, err = run(words[0], SMOLLM, *words[1:], "--device=cpu", "--dtype=float32", *sizes)
    line = f"Loaded {SMOLLM} on cpu: float32, context of 1,000 tokens, KV cache of 1,280 tokens"
    assert err.splitlines().count(line) == 1 and "Loaded" not in out


def test_text_needs_a_tokenizer(run, tiny_folder):
    status, _, err = run("generate", tiny_folder, "Hi")
    assert status == 1 and "name it with --tokenizer" in err


def test_warnings_name_flags(tiny_folder):
    sizes = "--max-num-seqs=64", "--max-num-batched-tokens=32"
    done = run_python("-m", "core", "chat", tiny_folder, "--device=cpu", *sizes, input="")
    assert re.search(r"--max-num-batched-tokens 32 .* --max-num-seqs ", done.stderr)


def test_help_shows_choices_and_defaults(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    text = " ".join(run("serve", "--help")[1].split())
    for pattern in [
        r"--dtype \{auto,float32,bfloat16,float16\} [^-]*\(default: auto\)",
        r"--quantization \{int8,int4\}",
        r"--tool-call-parser \{\S*hermes",
        r"--reasoning-parser \{\S*qwen3",
        r"--port N [^-]*\(default: 8000\)",
        r"--no-enable-prefix-caching [^-]*\(default: on\)",
        r"--download-dir DIR ",
    ]:
        assert re.search(pattern, text)
    assert " X " not in text and "--swap-space" not in text


@pytest.mark.parametrize(
    "flag",
    ["--task", "--rope-scaling", "--disable-frontend-multiprocessing"],
)
def test_a_flag_that_vllm_has_removed_gets_a_short_error_and_no_correction(run, flag):
    status, _, err = run("serve", "M", flag)
    assert status == 2 and len(err.splitlines()) == 2
    assert f"unknown argument {flag}; see `core serve --help`" in err


def test_bench_times_the_workloads_that_fit(run, tmp_path, monkeypatch):
    monkeypatch.delattr("core_plugin_cpu.worker.CpuWorker.profile")  # The next test has that.
    tiny_model("llama", tmp_path)
    status, out, err = run("bench", tmp_path, "--rounds", 1, "--json")
    results = [json.loads(line) for line in out.splitlines()]
    assert (status, [result["workload"] for result in results]) == (0, ["decode", "batch"])
    assert all(result["seconds"] > 0 for result in results)
    assert "long needs 4160 tokens" in err
    status, _, err = run("bench", tmp_path, "--max-model-len", 100)
    assert status and "No workload fits" in err


def test_bench_gives_each_op_beside_the_machines_limits(run, tmp_path):
    tiny_model("llama", tmp_path)
    status, out, _ = run("bench", tmp_path, "--rounds", 1, "--workloads", "decode", "--ops")
    assert status == 0
    for name in "all", "attention", r"gated_linear \d+ to \d+":
        assert re.search(rf"\n  {name} .* ms .* GB/s, +\d+% of \d+ .* GOP/s, +\d+% of \d+", out)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "./nowhere", "Hi"], "does not exist"),
        (["generate", SMOLLM, "Hi", "--temprature", "1"], "did you mean '--temperature'"),
        (["generate", SMOLLM, "Hi", "--temperature", "nan"], "finite"),
        (["generate", SMOLLM, "Hi", "--device", "abacus"], "No plugin for the device 'abacus'"),
        (["generate", SMOLLM, "Hi", "--max-model-len", "many"], "generate: --max-model-len 'many'"),
        (["generate", SMOLLM, "Hi", "--min-tokens", "5", "--top-p", "2"], "generate: --top-p '2'"),
        (["generate", SMOLLM, "Hi", "--max-model-len", "9k"], "--max-model-len 9000 is beyond"),
        (["generate", "./a max_model_len b", "Hi"], "a max_model_len b does not exist"),
        (["new-plugin", "../Up"], "cannot name a device"),
        (["serv"], "invalid choice"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(run, words, message):
    status, out, err = run(*words)
    assert status in (1, 2)
    assert not out
    assert message in err


def test_a_models_control_characters_do_not_reach_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    terminal.show("\x1b[2Ja\tb\n")
    assert capsys.readouterr().out == "\\x1b[2Ja\tb\n"


def test_a_new_plugin_is_short_and_overwrites_nothing(run, tmp_path):
    assert run("new-plugin", "my-npu", "--folder", tmp_path)[0] == 0
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "src/core_plugin_my_npu/parts.py" in files
    assert sum(len(path.read_text().splitlines()) for path in files) < 100
    assert "priority=-1" in (tmp_path / "src/core_plugin_my_npu/__init__.py").read_text()
    assert "already exists" in run("new-plugin", "other", "--folder", tmp_path)[2]
