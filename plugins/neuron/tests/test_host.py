"""Finding the device and placing ranks, on a stand-in for the driver's files."""

import queue
import subprocess
import sys
from types import SimpleNamespace

import pytest

from core.plugin import Rank
from core_plugin_neuron import core_backend, groups, host
from core_plugin_neuron.base import core_memory
from core_plugin_neuron.communicator import agree_on_root

NATIVE = {"modules": ["neuronxcc"], "native": True}


@pytest.fixture(autouse=True)
def instance(make_instance, tmp_path, monkeypatch):
    for name in "PJRT_DEVICE", host.VISIBLE, host.PAIRING:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "DEVICES", tmp_path)
    monkeypatch.setattr(host, "SYSFS", tmp_path / "sys")
    monkeypatch.syspath_prepend(tmp_path / "packages")

    def make(chip="Inferentia2", count=6, modules=host.SDK, native=False):
        make_instance(chip, count, modules, native)

    return make


def test_the_probe_imports_no_framework():
    code = (
        "import sys, core_plugin_neuron as plugin; plugin.core_backend().probe();"
        "assert not {'torch', 'torch_xla', 'torch_neuronx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


@pytest.mark.parametrize(
    ("machine", "variables", "reason"),
    [
        ({"count": 0}, {}, "aws-neuronx-dkms"),
        ({"modules": ["torch_xla"]}, {}, "no libneuronxla or neuronx-cc; for Inferentia2, "),
        ({"modules": []}, {}, "install torch-neuronx==2.9.* (Neuron SDK 2.31)"),
        (
            {"chip": "Trainium1", **NATIVE},
            {},
            "or later; for Trainium1, install torch-neuronx==2.9",
        ),
        ({"chip": "Trainium3", "modules": []}, {}, "Trainium3, install torch-neuronx==2.14.*"),
        ({"chip": "Trainium2", "modules": [], "native": True}, {}, "with no neuronx-cc; for"),
        ({"chip": "Inferentia"}, {}, "the chip is Inferentia, but it runs on Inferentia2, "),
        ({}, {"PJRT_DEVICE": "TPU"}, "PJRT_DEVICE is 'TPU'; unset it"),
        ({"modules": []}, {"PJRT_DEVICE": "CPU"}, "needs torch-xla"),
        *(({}, {host.VISIBLE: bad}, "cores from 0 to 11") for bad in ("12", "3-1", "a", "0,,1")),
    ],
)
def test_the_probe_says_what_is_missing(machine, variables, reason, instance, monkeypatch):
    instance(**machine)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert reason in core_backend().probe()


@pytest.mark.parametrize(
    ("chip", "count", "pairing", "cores", "gib"),
    [
        ("Inferentia2", 6, "", 12, 16),  # inf2.24xlarge
        ("Trainium1", 16, "", 32, 16),  # trn1.32xlarge
        ("Trainium2", 16, "", 64, 24),  # trn2.48xlarge
        ("Trainium2", 16, "1", 128, 12),
    ],
)
def test_cores_and_memory_are_as_aws_lists_them(
    chip, count, pairing, cores, gib, instance, monkeypatch
):
    instance(chip, count)
    monkeypatch.setenv(host.PAIRING, pairing)
    backend, memory = core_backend(), core_memory()
    assert (backend.probe(), backend.device_count()) == (None, cores)
    assert memory.total == memory.free == gib << 30
    assert 0 < memory.cache_limit < 0.3 * memory.total


def test_auto_takes_a_dry_run_last(monkeypatch):
    assert core_backend().priority > 0
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert core_backend().priority < 0


def test_a_rank_takes_one_of_the_cores_that_the_user_allows(instance, monkeypatch):
    instance()
    monkeypatch.setenv(host.VISIBLE, "2-4,9")
    assert core_backend().device_count() == 4
    second_replica = Rank(index=1, size=2, local_index=3, local_size=4)
    assert core_backend().environment(second_replica) == {
        "NEURON_RT_VISIBLE_CORES": "9",
        "NEURON_PJRT_PROCESS_INDEX": "1",
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": "1,1",
        "PJRT_LOCAL_PROCESS_RANK": "1",
        "PJRT_LOCAL_PROCESS_COUNT": "2",
    }


def test_a_rank_takes_the_core_that_a_cluster_allotted(instance):
    instance()
    hosts = ("127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.2")
    found = host.rank_environment(Rank(index=2, size=4, hosts=hosts, devices=("6", "7")))
    assert found[host.VISIBLE] == "6"
    assert (found["PJRT_LOCAL_PROCESS_RANK"], found["PJRT_LOCAL_PROCESS_COUNT"]) == ("0", "2")


def test_ranks_agree_on_where_their_runtimes_meet():
    boxes = [queue.Queue() for _ in range(3)]

    def agree(index):
        link = SimpleNamespace(
            send=lambda x, rank: boxes[rank].put(x), receive=lambda like, rank: boxes[index].get()
        )
        return agree_on_root(Rank(index=index, size=3), link)

    (root,) = set(map(agree, range(3)))
    address, _, port = root.partition(":")
    assert address == "127.0.0.1"
    assert 1024 <= int(port) < 65536


@pytest.mark.parametrize(
    ("software", "variables", "worker"),
    [
        (NATIVE, {"PJRT_DEVICE": "TPU"}, "NativeWorker"),
        ({"native": True}, {}, "NativeWorker"),  # Beside a torch-xla that was left behind.
        ({}, {}, "NeuronWorker"),
        ({"native": True}, {"PJRT_DEVICE": "CPU"}, "NeuronWorker"),
    ],
)
def test_what_is_installed_chooses_the_path(software, variables, worker, instance, monkeypatch):
    instance("Trainium2", **software)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert core_backend().probe() is None
    assert core_backend().worker.endswith(worker)


@pytest.mark.parametrize(
    ("chip", "size", "core", "warning"),
    [
        ("Inferentia2", 8, 0, ""),
        ("Inferentia2", 12, 0, "is 12, but AWS lists only 1, 2, 4, 8, 24 for Inferentia2"),
        ("Trainium1", 4, 0, "is 4, but AWS lists only 1, 2, 8, 16, 32 for Trainium1"),
        ("Trainium2", 4, 4, ""),
        ("Trainium2", 4, 2, "starts at core 2, which is no multiple of 4"),
        ("Trainium3", 6, 0, ""),
    ],
)
def test_a_doubtful_group_is_warned_of_once(
    chip, size, core, warning, instance, monkeypatch, caplog
):
    instance(chip)
    monkeypatch.setenv("NEURON_RT_EXEC_TIMEOUT", "77")
    for index in range(size):
        monkeypatch.setenv(host.VISIBLE, str(core + index))
        groups.prepare(Rank(index=index, size=size))
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
