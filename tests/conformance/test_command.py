"""The two ways to run the suite: `core conformance`, and a plugin's own pytest run."""

import json

import pytest

from core.cli import main
from tests.support import ROOT, run_python

FAULTY = {"worker": "tests.conformance.faulty.workers:FalseBfloat16"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_failure_is_printed_and_reported(install, tmp_path, capsys):
    device = install(**FAULTY)
    assert main(["conformance", device, "-k", "ops/add"]) == 1

    printed = capsys.readouterr().out
    assert "1 passed, 1 failed, 1 skipped" in printed
    report = json.loads((tmp_path / f"conformance-{device}.json").read_text())
    assert report["versions"]["plugin"] == f"core-plugin-{device} 1.0"
    assert report["capabilities"]["dtypes"] == ["float32", "bfloat16"]
    assert report["selection"] == "ops/add"
    passed, failed, skipped = report["checks"]
    assert (passed["name"], passed["outcome"]) == ("ops/add[float32]", "pass")
    assert (failed["outcome"], skipped["outcome"]) == ("fail", "skip")
    assert "unsupported scalar type" in failed["message"]
    assert "in load" in failed["traceback"]
    assert failed["message"] in printed
    assert skipped["message"] in printed


def test_it_can_stop_at_the_first_failure_and_says_nothing_of_loads(install, capsys, caplog):
    assert main(["conformance", install(**FAULTY), "-k", "ops/", "-x", "-v"]) == 1
    assert "1 passed, 1 failed, 0 skipped" in capsys.readouterr().out
    assert not caplog.messages


def test_a_check_that_is_left_out_is_reported_as_skipped(install, capsys):
    skips = "--skip", "[bfloat16]", "--skip", "[float16]"
    assert main(["conformance", install(**FAULTY), "-k", "ops/add", *skips]) == 0
    printed = capsys.readouterr().out
    assert "1 passed, 0 failed, 2 skipped" in printed
    assert printed.count("left out by --skip") == 2


def test_shards_divide_the_checks_and_share_a_log(install, tmp_path):
    device = install(**FAULTY)
    command = ["conformance", device, "-k", "ops/add", "--log", "log", "--shard"]
    assert [main([*command, shard]) for shard in ("1/2", "2/2")] == [0, 1]
    paths = [tmp_path / f"conformance-{device}-{i}-of-2.json" for i in (1, 2)]
    first, second = (json.loads(path.read_text()) for path in paths)
    assert (first["shard"], second["shard"]) == ("1/2", "2/2")
    logged = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert logged == first["checks"] + second["checks"]
    assert [each["outcome"] for each in logged] == ["pass", "skip", "fail"]


def test_the_log_keeps_what_ended_before_an_interruption(install, tmp_path, monkeypatch):
    from core.cli.conformance import run_check

    def interrupted(check, device):
        if "float32" not in check.name:
            raise KeyboardInterrupt
        return run_check(check, device)

    monkeypatch.setattr("core.cli.conformance.run_check", interrupted)
    assert main(["conformance", install(), "-k", "ops/add", "--log", "log"]) == 130
    assert json.loads((tmp_path / "log").read_text())["name"] == "ops/add[float32]"


def test_a_pass_exits_with_zero(install, tmp_path):
    assert main(["conformance", install(), "-k", "generator/", "--report", "mine.json"]) == 0
    totals = json.loads((tmp_path / "mine.json").read_text())["totals"]
    assert totals["pass"] > 0 == totals["fail"]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["cpu", "-k", "nonsense"], "try one of lifecycle, ops"),
        (["cpu", "--max-context", "0"], "make it 1024 or more"),
        (["cpu", "--report", "missing/report.json"], "name a file in a folder that exists"),
        (["cpu", "--log", "."], "name a file in a folder that exists"),
        (["cpu", "--shard", "0/2"], "with I from 1 to N"),
        (["cpu", "--shard", "2"], "give I/N"),
        (["cpu", "-k", "ops/add", "--shard", "1/4"], "at most the 3 checks"),
        (["absent"], "Give pip the plugin's folder"),
    ],
)
def test_bad_arguments_are_refused_before_any_check(arguments, remedy, capsys):
    assert main(["conformance", *arguments]) == 1
    captured = capsys.readouterr()
    assert remedy in captured.err
    assert captured.out == ""


@pytest.mark.slow
def test_a_plugins_own_pytest_run_has_a_test_for_each_check(install, tmp_path):
    device = install(**FAULTY)
    (tmp_path / "test_mine.py").write_text(
        "from core.testing import conformance_tests\n"
        f"test_conformance = conformance_tests({device!r})\n"
    )
    run = run_python(
        "-m", "pytest", "-k", "ops/add", "test_mine.py", path=[tmp_path / device, ROOT]
    )
    assert "1 failed, 1 passed, 1 skipped" in run.stdout
    assert "test_conformance[ops/add[bfloat16]]" in run.stdout


def test_the_command_needs_no_pytest():
    program = """
import sys
sys.modules["pytest"] = None
from core.cli import main
sys.exit(main(["conformance", "cpu", "-k", "ops/add"]))
"""
    run = run_python("-c", program)
    assert run.returncode == 0, run.stderr
