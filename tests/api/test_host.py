"""Keeping within the memory and cores that the process was given."""

import os

import psutil
import pytest

from core import LLM
from core.plugin import host
from tests.api.cases import complete

GIB = 1 << 30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out stand-ins for the kernel's files."""
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return write


def bytes_claimed(llm):
    runner = llm._engine.runner
    return runner.footprint.fixed + (runner.blocks + 1) * runner.footprint.per_block


@pytest.mark.parametrize(
    ("name", "unlimited"),
    [("memory.max", "max"), ("memory/memory.limit_in_bytes", 2**63 - 4096)],
)
def test_the_cache_is_sized_from_the_containers_limit(name, unlimited, cgroups, smol_folder):
    cgroups({name: 2 * GIB})
    assert bytes_claimed(LLM(smol_folder, device="cpu", skip_tokenizer_init=True)) < 2 * GIB
    cgroups({name: unlimited})
    assert host.host_memory().total == psutil.virtual_memory().total


def test_the_machines_memory_comes_from_linux_or_else_from_psutil(cgroups, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "MEMINFO", tmp_path / "meminfo")
    assert host.host_memory().total == psutil.virtual_memory().total
    cgroups({"meminfo": "MemTotal:    8 kB\nMemFree:     1 kB\nMemAvailable:    3 kB"})
    assert (host.host_memory().total, host.host_memory().free) == (8 << 10, 3 << 10)
    cgroups({"meminfo": "MemTotal:    8 kB\nMemAvailable:    0 kB"})
    assert host.host_memory().total == psutil.virtual_memory().total


def test_a_full_cache_leaves_room_for_the_rest_of_the_process(cgroups, tiny_folder):
    cgroups({"memory.max": GIB, "memory.current": GIB - (64 << 20)})
    assert 32 << 20 < bytes_claimed(LLM(tiny_folder, device="cpu")) < 60 << 20


def test_gpu_memory_utilization_is_a_share_of_all_memory_weights_included(cgroups, tiny_folder):
    cgroups({"memory.max": GIB})
    llm = LLM(tiny_folder, device="cpu", gpu_memory_utilization=0.05)
    assert 0.049 * GIB < bytes_claimed(llm) <= 0.05 * GIB


def test_an_ancestors_limit_counts_and_page_cache_is_free(cgroups):
    cgroups(
        {
            "own": "0::/batch jobs/one",
            "batch jobs/one/memory.max": "max",
            "batch jobs/memory.max": 1000,
            "batch jobs/memory.current": 900,
            "batch jobs/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
        }
    )
    memory = host.host_memory()
    assert (memory.total, memory.free) == (1000, 400)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory_utilization": 1e-4}, "Too little memory: the weights.*raise gpu_memory"),
        ({"kv_cache_memory_bytes": 2 * GIB}, "Too little memory: kv_cache_memory_bytes.*lower it"),
        ({"num_gpu_blocks_override": 10**9}, "Too little memory: num_gpu_blocks_override"),
        ({"kv_cache_memory_bytes": 100}, "Too little memory for a KV cache.*raise kv_cache"),
    ],
    ids=str,
)
def test_too_little_memory_is_refused(options, message, cgroups, tiny_folder):
    cgroups({"memory.max": GIB})
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, device="cpu", **options)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": 10000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ({"own": "3:cpu,cpuacct:/a", "cpu/a/cpu.cfs_quota_us": 2, "cpu/a/cpu.cfs_period_us": 1}, 2),
    ],
)
def test_cores_follow_the_quota(files, cores, cgroups, monkeypatch):
    # Numbers that no real processor has, so that none are found to share a core.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(90000, 90008)))
    cgroups(files)
    assert host.host_cores() == cores


def test_one_allowed_core_gives_one_thread(tiny, tiny_folder, monkeypatch):
    monkeypatch.delenv("CORE_CPU_THREADS", raising=False)
    allowed, expected = os.sched_getaffinity(0), complete(tiny, [5, 6])
    os.sched_setaffinity(0, {max(allowed)})
    try:
        llm = LLM(tiny_folder, device="cpu")
        assert complete(llm, [5, 6]) == expected
    finally:
        os.sched_setaffinity(0, allowed)
    assert llm._engine.runner.capabilities.description.endswith(" 1 thread")
