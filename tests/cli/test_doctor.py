import json

import pytest

from core.cli import main
from core.executor import diagnosis
from tests.support import ROOT, run_python, write_plugin

ABSENT = """
from core.plugin import Backend, hookimpl
print("Absent SDK 1.0")

@hookimpl
def core_backend():
    return Backend(name="absent", api=1, probe=lambda: "no card in any slot")
"""


FAILING = """
import ctypes, os, resource, sys, time
from core.plugin import Backend, Capabilities, hookimpl

def reach(stage):
    if stage == {stage!r}:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("chatter\\n" * 5000 + "\\x1b[31mlast words", end="")
        ctypes.CDLL(None).puts(b" in C")
        {fault}

class Worker:
    def __init__(self, parts):
        reach("start")

    def capabilities(self):
        reach("state its capabilities")
        return Capabilities()

    def close(self):
        reach("close")

reach("be imported")

@hookimpl
def core_backend():
    parts = dict(worker=__name__ + ":Worker", attention=None)
    return Backend(name={name!r}, api=1, probe=lambda: reach("probe its device"), **parts)
"""


@pytest.fixture
def examine(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, on `cpu` and on plugins with the given sources."""

    def examine(sources, *flags):
        for name, source in sources.items():
            write_plugin(tmp_path, name, source)
        if sources:  # Without any, it has the plugins of the last call.
            monkeypatch.syspath_prepend(tmp_path)
            found = diagnosis.installed_plugins()
            chosen = {name: found[name] for name in sorted({*sources, "cpu"})}
            monkeypatch.setattr(diagnosis, "installed_plugins", lambda: chosen)
        return main(["doctor", *flags]), capfd.readouterr().out

    return examine


def doctor(*flags, **options):
    # As the installed command runs: without the current folder on the module path.
    script = "import sys; del sys.path[0]; from core.cli import main; sys.exit(main())"
    return run_python("-c", script, "doctor", *flags, **options)


@pytest.mark.parametrize("folder", [".", "plugins/cpu"])
def test_a_checkout_is_healthy_from_its_own_folders(folder):
    done = doctor("--json", cwd=ROOT / folder)
    found = json.loads(done.stdout)
    assert (done.returncode, found["auto"], found["shadows"]) == (0, "cpu", [])
    assert found["versions"]["torch"]
    assert "kernels" in found["plugins"][0]["kernels"]


def test_the_native_library_loads_even_from_the_plugins_source_folder():
    done = run_python("-m", "core", "doctor", "--json", cwd=ROOT / "plugins/cpu/src")
    assert json.loads(done.stdout)["auto"] == "cpu"


def test_each_plugin_has_a_state_and_a_reason(examine):
    status, text = examine({"absent": ABSENT, "broken": "import libacme"}, "--json")
    absent, broken, cpu = json.loads(text)["plugins"]
    assert status == 1
    assert [plugin["state"] for plugin in (absent, broken, cpu)] == [
        "unavailable",
        "broken",
        "ready",
    ]
    assert "no card in any slot" in absent["reason"]
    assert "import libacme" in broken["traceback"]

    _, text = examine({})
    assert all(part in text for part in ("no card in any slot", "No module named 'libacme'"))


@pytest.mark.parametrize(
    ("stage", "fault", "cause"),
    [
        ("start", "os.abort()", "its process was killed by SIGABRT"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("be imported", "ctypes.string_at(0)", "its process was killed by SIGSEGV"),
                ("probe its device", "os._exit(0)", "its process exited with status 0"),
                ("state its capabilities", "sys.exit(3)", "SystemExit: 3"),
                ("close", "os.fork() and os._exit(1); time.sleep(600)", "its process exited"),
            ]
        ),
    ],
)
def test_a_plugin_that_crashes_is_named_with_its_last_words(examine, stage, fault, cause):
    failing = FAILING.format(name="acme", stage=stage, fault=fault)
    status, text = examine({"absent": ABSENT, "acme": failing}, "--json")
    absent, acme, cpu = json.loads(text)["plugins"]
    assert (status, acme["state"], cpu["state"]) == (1, "broken", "ready")
    assert f"(core-plugin-acme 1.0) failed to {stage}: {cause}" in acme["reason"]
    assert acme["output"] == "chatter\n" * 19 + "last words in C"
    assert (absent["output"], cpu["output"]) == ("Absent SDK 1.0", None)
    assert "_exit" in fault or "in reach" in acme["traceback"]


@pytest.mark.slow
def test_a_plugin_that_hangs_is_named_with_where_it_stood(examine, monkeypatch, caplog):
    monkeypatch.setattr("core.executor.plugin_trial.NOTICE_SECONDS", 1)
    failing = FAILING.format(name="acme", stage="start", fault="ctypes.PyDLL(None).sleep(600)")
    status, text = examine({"acme": failing}, "--timeout", "5")
    assert status == 1 and "for acme to start" in caplog.text
    for part in "failed to start: it hung for 5 s", "last words", "in reach", "chooses cpu":
        assert part in text


@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_senseless_timeout_is_refused(capsys, seconds):
    assert main(["doctor", "--timeout", seconds]) == 1
    assert "--timeout must be above 0" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["core/__init__.py", "core.py", "core_plugin_cpu/__init__.py"])
def test_a_users_file_that_shadows_a_package_is_named(tmp_path, monkeypatch, capsys, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diagnosis, "try_plugins", lambda *_: [])
    main(["doctor"])
    assert f"{tmp_path / file.removesuffix('/__init__.py')} shadows" in capsys.readouterr().out
