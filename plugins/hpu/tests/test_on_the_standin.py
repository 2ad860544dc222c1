"""The plugin's own code on the stand-in. A process can load the bridge in only one mode."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from core import LLM, SamplingParams
from tests.server.running import Server
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

LAZY = {"PT_HPU_LAZY_MODE": "1"}


def run(environment, *arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_plugin_conforms(gaudi, host, costly, tmp_path):
    """On two cards, so the ranks fail if the command has already taken one for itself."""
    (host / "dev/accel/accel0").unlink()
    shutil.rmtree(host / "sys/class/accel/accel0")
    path = tmp_path / "report.json"
    roomy = {"STANDIN_MEMORY": str(8 << 30)}  # Its graphs keep every value that they compute.
    options = "--report", path, "--max-context", 8192, *(f"--skip={text}" for text in costly)
    run(gaudi | LAZY | roomy, "core", "conformance", "hpu", *options)
    report = json.loads(path.read_text())
    [checks] = [value for value in report.values() if isinstance(value, list)]
    undeclared = ("[float16]", "-float16]", "mixed_batches", "invarian", "four_ranks")
    undeclared += ("quantization", "float16_cache", "int8_cache", "fp8_cache")
    undeclared += ("quantized_cache", "quantized_inputs", "many_texts", *costly)
    declared = [c for c in checks if not any(word in c["name"] for word in undeclared)]
    assert declared
    for check in declared:
        assert (check["outcome"], check["message"]) == ("pass", ""), check


@pytest.mark.parametrize(("file", "mode"), [("in_lazy_mode.py", LAZY), ("in_compile_mode.py", {})])
def test_each_mode(file, mode, gaudi, tmp_path):
    options = "-pno:cacheprovider", "-pno:logging", "--basetemp", tmp_path / "inner"
    run(gaudi | mode, "pytest", Path(__file__).with_name(file), *options)


def test_sixteen_seeded_requests_to_the_server_repeat_exactly(model, gaudi, tmp_path):
    settings = [
        {"seed": 2**40 * i + i, "temperature": 0.9, "max_tokens": 5 + i, "ignore_eos": True}
        | [{}, {"top_p": 0.8}, {"top_k": 20}, {"presence_penalty": 0.5}][i % 4]
        for i in range(16)
    ]
    prompts = [list(range(3, 6 + 9 * i)) for i in range(16)]
    on_cpu = LLM(tmp_path, device="cpu", skip_tokenizer_init=True)
    outputs = on_cpu.generate(prompts, [SamplingParams(**s) for s in settings], use_tqdm=False)
    on_cpu.close()

    flags = "--skip-tokenizer-init", "--max-num-seqs=16", "--max-num-batched-tokens=128"
    with Server(tmp_path, *flags, env=gaudi | LAZY) as server, ThreadPoolExecutor(16) as clients:
        assert " on hpu at " in server.log

        def ask(i):
            answer = server.complete(prompts[i], return_token_ids=True, **settings[i])
            return answer["choices"][0]["token_ids"]

        first = list(clients.map(ask, range(16)))
        second = list(clients.map(ask, reversed(range(16))))[::-1]
        assert first == second == [list(output.outputs[0].token_ids) for output in outputs]
        metrics = server.call("/metrics", key=None)[1]
        [line] = [x for x in metrics.splitlines() if x.startswith("core:compilations_total")]
        assert line.endswith(" 0.0")
