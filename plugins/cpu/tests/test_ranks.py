"""Several ranks: their links, within a host and between hosts, and their places on the cores."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from core.plugin import Parts, PhiloxGenerator, Rank
from core_plugin_cpu import placement
from core_plugin_cpu.attention import PagedAttention
from core_plugin_cpu.communicator import CpuCommunicator
from core_plugin_cpu.worker import CpuWorker

# A mailbox takes 2**18 values at a time.
SHAPES = [(1, 1), (3, 17), (700, 1031), (2, 2**18 + 5)]


def exchange_everything(rank):
    """Holds each result to numpy's, bit for bit, with sums in the order of the ranks."""
    communicator, count = CpuCommunicator(rank), len(rank.group)
    communicator.check_links()
    for shape in SHAPES:
        values = np.random.default_rng(0).standard_normal((rank.size, *shape), np.float32)
        own, shares = values[rank.index], [values[i] for i in rank.group]
        np.testing.assert_array_equal(communicator.all_reduce(own), sum(shares))
        np.testing.assert_array_equal(communicator.all_gather(own), np.hstack(shares))
        if (before := rank.index - count) >= 0:
            np.testing.assert_array_equal(communicator.receive(own, before), values[before])
        if (after := rank.index + count) < rank.size:
            communicator.send(own, after)
    if rank.hosts:
        sockets = psutil.Process().net_connections()
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    communicator.close()


def die_once_waited_for(rank):
    with contextlib.closing(CpuCommunicator(rank)):
        for _ in range(300):
            time.sleep(0.2)
            if Path(f"/proc/{os.getppid()}/comm").read_text() == "core-waiting\n":
                os.kill(os.getpid(), signal.SIGKILL)


def start(program):
    """A process that has this module's names."""
    return subprocess.Popen(
        [sys.executable, "-c", f"from {Path(__file__).stem} import *\n{program}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])},
    )


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (5, 1), (3, 3), (6, 2)])
def test_ranks_of_one_host_exchange_values_of_any_size(size, stages, tmp_path):
    ranks = [Rank(index=i, size=size, stages=stages, rendezvous=str(tmp_path)) for i in range(size)]
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(exchange_everything, ranks[::-1]))
    assert psutil.Process().num_fds() <= before
    assert "core-cpu" not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
def test_ranks_of_several_hosts_get_the_same_bits_over_gloo():
    """The first stage is on one host, the second on two, and one link between them is local."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    hosts = ("127.0.0.1",) * 4 + ("127.0.0.2",) * 2
    ranks = [Rank(index=i, size=6, stages=2, rendezvous=rendezvous, hosts=hosts) for i in range(6)]
    processes = [start(f"exchange_everything({rank!r})") for rank in ranks]
    try:
        assert [process.wait(200) for process in processes] == [0] * 6
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("wait", ["all_reduce", "send", "receive"])
def test_a_rank_sleeps_while_it_waits_and_learns_that_its_peer_was_killed(wait, tmp_path):
    ours, stages = int(wait == "receive"), 1 if wait == "all_reduce" else 2
    ranks = [Rank(index=i, size=2, stages=stages, rendezvous=str(tmp_path)) for i in range(2)]
    names = set(os.listdir("/dev/shm"))
    peer = start(f"die_once_waited_for({ranks[1 - ours]!r})")
    communicator, x = CpuCommunicator(ranks[ours]), np.ones((1000, 1000), np.float32)
    assert set(os.listdir("/dev/shm")) <= names

    began = time.thread_time()
    with pytest.raises(ConnectionError, match=f"rank {1 - ours} has gone"):
        getattr(communicator, wait)(x, *[1 - ours] * (stages - 1))
    assert time.thread_time() - began < 0.1
    assert peer.wait() == -signal.SIGKILL
    assert Path("/proc/self/comm").read_text() != "core-waiting\n"
    communicator.close()


@pytest.mark.parametrize(
    ("allowed", "shares"),
    [
        (range(16), [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]),
        (range(8), [{0, 1}, {2, 3}, {4, 5}, {6, 7}]),
        ([1, 2, 3, 5, 6], [{1, 2}, {5, 6}]),  # Not {3, 5}, which lie on two nodes.
        ([3, 4, 5, 6], [{3, 4}, {5, 6}]),
        ([0, 8, 1], [{0, 1, 8}] * 3),
    ],
)
def test_ranks_get_whole_cores_of_their_own_node_by_node(allowed, shares, tmp_path, monkeypatch):
    """Two nodes of four cores, whose second threads are numbered from 8."""
    for cpu in range(16):
        (tmp_path / f"cpu{cpu}/node{cpu % 8 // 4}").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology").mkdir()
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 8},{cpu % 8 + 8}"
        )
    monkeypatch.setattr(placement, "TOPOLOGY", tmp_path)
    ranks = [Rank(local_index=i, local_size=len(shares)) for i in range(len(shares))]
    assert [placement.share_of(set(allowed), rank) for rank in ranks] == shares


def test_a_worker_that_shares_its_host_keeps_to_its_cores_until_it_is_closed():
    allowed, rank = os.sched_getaffinity(0), Rank(local_index=1, local_size=2)
    worker = CpuWorker(
        Parts(rank=rank, attention=PagedAttention(), generator=PhiloxGenerator(), communicator=None)
    )
    pinned = os.sched_getaffinity(0)
    worker.close()
    assert pinned == placement.share_of(allowed, rank)
    assert os.sched_getaffinity(0) == allowed


def test_a_ranks_second_worker_has_the_same_cores_and_threads(monkeypatch):
    affinity = [set(range(8))]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity[0])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: affinity.__setitem__(0, cpus))
    monkeypatch.setattr(placement, "TOPOLOGY", Path("/nowhere"))
    monkeypatch.setattr(placement, "host_cores", lambda: len(affinity[0]))
    for name in "CORE_CPU_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    rank = Rank(local_index=1, local_size=2)
    parts = Parts(
        rank=rank, attention=PagedAttention(), generator=PhiloxGenerator(), communicator=None
    )
    for worker in CpuWorker(parts), CpuWorker(parts):
        assert affinity == [{4, 5, 6, 7}]
        assert worker.capabilities().description.endswith("4 threads")
        worker.close()
    assert affinity == [set(range(8))]
