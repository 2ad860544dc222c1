"""Finding plugins hides nothing, and a broken one harms no other."""

import logging
import re
import sys

import pytest

from core import LLM, BackendError, SamplingParams, __version__
from core.config import EngineConfig
from core.executor.discovery import find_plugin, open_device
from core.executor.factory import open_worker
from core.plugin import Rank
from core.testing import tiny_model
from tests.support import run_python, write_plugin

PLUGIN = """
from core.plugin import Backend, hookimpl

@hookimpl
def core_backend():
    return Backend(**{{"name": "{name}", "api": 1, **dict({fields})}})
"""
BROKEN = {
    "import": 'raise ImportError("libacme.so.1: cannot open shared object file")',
    "exit": 'raise SystemExit("libacme.so.1 is too old")',
    "probe": PLUGIN.format(name="acme", fields="probe=lambda: open('/libacme.so.1')"),
    "worker": PLUGIN.format(name="acme", fields="worker='libacme.so:create'"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def install(name, fields="", source=None, distribution=None):
        source = source or PLUGIN.format(name=name, fields=fields)
        modules.append(write_plugin(tmp_path, name, source, distribution))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def chosen(device="auto"):
    name, worker = open_device(device)
    worker.close()
    return name


def test_a_plugin_made_only_of_defaults_generates_what_the_cpu_does(install, tmp_path):
    install("acme")
    tiny_model("llama", tmp_path / "model")
    params = SamplingParams(seed=3, top_p=0.9, ignore_eos=True)
    acme, cpu = (LLM(tmp_path / "model", device=device) for device in ("acme", "cpu"))
    assert (acme.device, cpu.device) == ("acme", "cpu")
    assert acme.generate([5, 6, 7], params)[0].outputs == cpu.generate([5, 6, 7], params)[0].outputs


def test_auto_goes_by_priority_then_name_and_logs_its_choice(install, caplog):
    caplog.set_level(logging.INFO, "core")
    install("slow", "priority=-1")
    assert chosen() == "cpu"
    install("zeta")
    install("beta")
    assert chosen() == "beta"
    assert "Chose the device beta" in caplog.text
    install("omega", "priority=60")
    assert chosen() == "omega"
    assert chosen("zeta") == "zeta"


@pytest.mark.parametrize("stage", BROKEN)
def test_a_broken_plugin_shows_its_own_error_and_harms_no_other(install, caplog, stage):
    install("acme", source=BROKEN[stage])
    with pytest.raises(BackendError, match=r"core-plugin-acme.*libacme.*reinstall") as raised:
        chosen("acme")
    assert "libacme" in str(raised.value.__cause__)

    assert chosen("cpu") == "cpu"
    assert not caplog.records
    assert chosen() == "cpu"
    (warning,) = [record for record in caplog.records if "acme" in record.message]
    assert warning.levelname == "WARNING"
    assert "core-plugin-acme" in warning.message
    assert "libacme" in warning.message


def test_falling_back_to_the_cpu_costs_one_short_warning_for_all_absent_devices(install, caplog):
    install("acme", "probe=lambda: 'no /dev/acme0'")
    with pytest.raises(BackendError, match="no /dev/acme0"):
        chosen("acme")
    install("beta", "probe=lambda: 'no /dev/beta0'")
    with caplog.at_level(logging.INFO, "core"):
        assert chosen() == "cpu"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and len(record.message) < 120
    assert "acme, beta" in record.message and "core doctor" in record.message
    caplog.clear()
    install("zeta", "device_count=lambda: 8")
    assert chosen() == "zeta" and not caplog.records


def test_a_choice_among_several_usable_devices_is_named(install, caplog):
    def warning():
        caplog.clear()
        name = chosen()
        (record,) = caplog.records
        assert record.levelname == "WARNING" and f"Chose the device {name} over " in record.message
        return record.message

    install("draft", "priority=-1, probe=lambda: 1 / 0")
    assert "cpu over draft (" in warning()
    install("zeta", "probe=lambda: None")
    assert "zeta over cpu, draft (" in warning()
    install("beta", "device_count=lambda: 8")
    install("gone", "probe=lambda: 'no card'")
    assert "beta over zeta, cpu, draft (" in warning()


def test_a_backend_on_the_host_does_not_replace_the_cpu_in_silence(install, caplog):
    install("acme", "probe=lambda: None")
    assert chosen() == "acme" and "Chose the device acme over cpu" in caplog.text


def test_a_device_that_was_not_needed_is_not_started_but_is_named_if_broken(install, caplog):
    install("beta", "device_count=lambda: 8")
    install("omega", "worker='libacme.so:create'")
    install("zeta", "probe=lambda: open('/libzeta.so.1')")
    assert chosen() == "beta"
    assert "libzeta" in caplog.text and "libacme" not in caplog.text


def test_a_last_resort_is_called_so(install, caplog, monkeypatch):
    install("draft", "priority=-1")
    plugin = find_plugin("draft")
    monkeypatch.setattr("core.executor.discovery.installed_plugins", lambda: {"draft": plugin})
    assert chosen() == "draft" and "draft, as a last resort" in caplog.text


def test_with_no_usable_device_every_reason_is_given(install, monkeypatch):
    install("acme", "probe=lambda: 'no /dev/acme0'")
    monkeypatch.setenv("CORE_CPU_ISA", "z80")
    with pytest.raises(BackendError, match=r"(?s)no /dev/acme0.*CORE_CPU_ISA=z80"):
        chosen()


def test_a_missing_plugin_names_those_installed_and_guesses_no_distribution():
    with pytest.raises(ValueError, match=r"'acme'.*folder.*URL.*installed device: .*cpu") as raised:
        chosen("acme")
    assert "plugin-acme" not in str(raised.value)
    with pytest.raises(ValueError, match="did you mean 'cpu'"):
        chosen("cpuu")


def test_two_plugins_that_claim_one_name_are_both_named(install, caplog):
    install("acme")
    install("acme", distribution="rival-acme")
    with pytest.raises(BackendError, match=r"(?=.*core-plugin-acme)(?=.*rival-acme).*uninstall"):
        chosen("acme")
    assert chosen() == "cpu"
    assert "rival-acme" in caplog.text


@pytest.mark.parametrize(("api", "remedy"), [(99, "upgrade core"), (0, "upgrade the plugin")])
def test_another_api_version_is_refused_with_both_numbers(install, api, remedy):
    install("acme", f"api={api}")
    with pytest.raises(BackendError, match=f"core-plugin-acme.*API {api}.*API 1.*{remedy}"):
        chosen("acme")


@pytest.mark.parametrize(
    ("core", "least", "runs"),
    [
        ("0.2.0", "0.2.0", True),
        ("0.2.0", "0.2", True),
        ("0.10.0", "0.9.1", True),
        ("0.3.0.dev1", "0.3.0", True),
        ("0.2.0", "0.2.1", False),
        ("0.2.0", "0.10", False),
        ("0.9.9", "1", False),
    ],
)
def test_a_plugin_states_the_oldest_core_that_it_runs_on(install, monkeypatch, core, least, runs):
    monkeypatch.setattr("core.executor.discovery.__version__", core)
    install("acme", f"requires_core={least!r}")
    if runs:
        assert chosen("acme") == "acme"
    else:
        with pytest.raises(BackendError, match=f"acme.*core {least} or later.*{core}; upgrade"):
            chosen("acme")


@pytest.mark.parametrize(
    "field", ["requires_core='>=0.2'", "requires_core=0.2", "requires_core=''", "priority=None"]
)
def test_a_malformed_field_names_the_plugin_and_harms_no_other(install, field):
    install("acme", field)
    with pytest.raises(BackendError, match=f"core-plugin-acme.*{re.escape(field)}"):
        chosen("acme")
    assert chosen() == "cpu"


@pytest.mark.parametrize(
    ("source", "is_newer"),
    [
        ("from core.plugin import Teleport", True),
        ("import core.plugin.teleport", True),
        ("import core.plugin; core.plugin.Teleport", True),
        (PLUGIN.format(name="acme", fields="teleports=True"), True),
        (PLUGIN.format(name="acme", fields="worker='core.plugin:Teleport'"), True),
        ("from core.plugin import Capabilities; Capabilities(teleports=True)", True),
        ("import core_sdk", False),
        ("import json; json.teleport", False),
        ("import json; json.JSONDecoder(teleports=True)", False),
    ],
)
def test_asking_for_what_this_core_lacks_suggests_that_it_is_too_old(install, source, is_newer):
    install("acme", source=source)
    with pytest.raises(BackendError, match="core-plugin-acme") as raised:
        chosen("acme")
    assert (f"{__version__}, may be too old" in str(raised.value)) == is_newer


def test_a_worker_may_do_without_an_attention_backend_unless_it_is_torchs(install):
    install("bare", "attention=None, worker='copy:copy'")
    assert open_device("bare")[1].attention is None
    install("acme", "attention=None")
    with pytest.raises(BackendError, match=r"acme.*TorchWorker needs an attention backend"):
        chosen("acme")


@pytest.mark.parametrize(
    ("fields", "size", "message"),
    [
        ("", 1, "worker is core.reference:TorchWorker"),
        ("worker='copy:copy'", 1, "attention is .* needs torch.*attention=None"),
        ("worker='copy:copy', attention=None", 2, "communicator is .*tensor_parallel_size"),
    ],
)
def test_a_default_part_without_torch_is_named(install, monkeypatch, fields, size, message):
    install("acme", fields)
    monkeypatch.setitem(sys.modules, "torch", None)
    plugin = find_plugin("acme")
    with pytest.raises(BackendError, match=f"core-plugin-acme.*{message}"):
        plugin.start(plugin.load(), Rank(size=size))


@pytest.mark.parametrize("source", ["x = 1", PLUGIN.format(name="other", fields="")])
def test_a_plugin_without_the_right_hook_is_told_what_is_wanted(install, source):
    install("acme", source=source)
    with pytest.raises(BackendError, match=r"core_backend hook.*name='acme'"):
        chosen("acme")


def test_finding_plugins_imports_no_part_and_no_torch(tmp_path):
    write_plugin(tmp_path, "acme", PLUGIN.format(name="acme", fields=""))
    script = """
import sys, core
assert not {"numpy", "pydantic"} & set(sys.modules)
from core.executor.discovery import installed_plugins
print({"acme", "cpu"} <= {plugin.load().name for plugin in installed_plugins().values()})
print({"torch", "transformers", "core.reference", "core_plugin_cpu.native"} & set(sys.modules))
"""
    done = run_python("-c", script, path=[tmp_path])
    assert done.stdout.splitlines() == ["True", "set()"], done.stderr


def test_the_environment_pins_the_device(install, monkeypatch):
    install("fast")
    install("absent", "probe=lambda: 'no card was found'")
    monkeypatch.setenv("CORE_DEVICE", "cpu")
    assert chosen() == chosen("cpu") == "cpu"
    with pytest.raises(ValueError, match="device='fast' contradicts CORE_DEVICE=cpu"):
        chosen("fast")
    monkeypatch.setenv("CORE_DEVICE", "absent")
    with pytest.raises(BackendError, match=r"CORE_DEVICE is absent, but .* no card was found"):
        chosen()
    monkeypatch.setenv("CORE_DEVICE", "fats")
    with pytest.raises(ValueError, match=r"CORE_DEVICE is fats\. No plugin .*'fast'"):
        chosen()
    monkeypatch.setenv("CORE_DEVICE", "")
    assert chosen() == "fast"


def test_under_an_external_launcher_the_worker_is_in_this_process(install, monkeypatch):
    def index(device, **options):
        options |= {"distributed_executor_backend": "external_launcher"}
        _, worker = open_worker(EngineConfig(model="m", device=device, **options))
        return worker.rank.local_index

    for name, count in ("pair", 2), ("lone", 1), ("any", None):
        install(name, f"device_count=lambda: {count}, worker='copy:copy'")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (index("pair"), index("lone"), index("any")) == (1, 0, 0)
    with pytest.raises(ValueError, match=r"external_launcher.* tensor_parallel_size.* must be 1"):
        index("pair", tensor_parallel_size=2)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="LOCAL_RANK is '2', but this host has 2 pair devices"):
        index("pair")
