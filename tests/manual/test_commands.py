"""The manual's `core` commands run, on a tiny model, and its benchmarks take the flags shown.

The rest of its commands are run elsewhere: installs and a generated plugin in test_install.py,
lm-eval in test_lm_eval.py, and a cluster in test_ray.py.
"""

import json
import re
import shlex

import pytest

from core import cli
from tests.server.running import Server
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
PLACEHOLDERS = {"mydevice": "cpu", "acme": "cpu"}
ONLY_PARSED = re.compile(r"hpu|neuron|backend ray|conformance(?!.* -k )")
"""These need hardware or a cluster, or repeat a whole suite that each plugin's tests run."""
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def shell_lines(text):
    """The lines of `sh` blocks and of indented ones. Other fences hold programs or output."""
    text = text.replace("\\\n", " ")
    fenced = "".join(block for language, block in FENCED.findall(text) if language == "sh")
    return fenced.splitlines() + re.findall(r"^    (\S.*)", FENCED.sub("", text), re.MULTILINE)


def test_sample_output_is_not_taken_for_a_command():
    page = "```sh\ncore a\n```\n\n```text\ncore b\n    core c\n```\n\n    core d\n"
    assert shell_lines(page) == ["core a", "core d"]


def commands(program):
    found = set()
    for page in PAGES:
        for line in shell_lines(page.read_text()):
            if command := re.match(rf"(?:[A-Z_]+=\S+ +)*{program}([^>]*)", line):
                found.add(shlex.join(shlex.split(command[1], comments=True)))
    assert found
    return sorted(found)


@pytest.mark.parametrize("command", commands("core "))
def test_a_command_is_understood(command):
    name, words = cli.split_command(shlex.split(command))
    _, unknown = cli.parser_of(name).parse_known_intermixed_args(words)
    assert not unknown


@pytest.mark.slow
@pytest.mark.parametrize("command", [c for c in commands("core ") if not ONLY_PARSED.search(c)])
def test_a_command_runs(command, stand_in, tmp_path):
    name, words = cli.split_command(shlex.split(command))
    if name == "bench serve":
        with Server(stand_in, key=None) as server:
            assert cli.main(["bench", "serve", *words, "--base-url", server.url]) == 0
        return
    if name != "new-plugin":
        words = [PLACEHOLDERS.get(word, word) for word in words]
    if name in ("generate", "chat", "serve", "run-batch", "bench", "verify"):
        words[0] = stand_in
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    if name == "serve":
        with Server(*words) as server:
            assert server.call("/v1/chat/completions", body)[0] == 200
        return
    request = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "requests.jsonl").write_text(json.dumps(request))
    done = run_python("-m", "core", name, *words, cwd=tmp_path, input="Hello\n")
    assert done.returncode == 0, done.stderr
    if name == "run-batch":
        assert json.loads((tmp_path / words[-1]).read_text())["response"]["status_code"] == 200
    else:
        assert done.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("command", commands(r"python -m benchmarks\."))
def test_a_benchmark_takes_its_flags(command):
    name, *words = shlex.split(command)
    done = run_python("-m", f"benchmarks.{name}", "--help", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert {word for word in words if word.startswith("-")} <= set(re.split(r"[\s,]", done.stdout))
