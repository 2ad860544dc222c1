"""`NumpyCommunicator`, with a thread for each rank."""

import contextlib
import functools
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from core.executor.distributed.rank_process import RankProcess
from core.numpy_reference import NumpyCommunicator
from core.plugin import BackendError, Rank
from tests.support import PATIENCE, eventually, free_port


@pytest.fixture(params=["file", "tcp"])
def rendezvous(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/rendezvous#unique"
    return f"tcp://127.0.0.1:{free_port()}#secret"


def joined(rendezvous, index, size, stages=1, timeout=PATIENCE):
    rank = Rank(index=index, size=size, stages=stages, rendezvous=rendezvous)
    return contextlib.closing(NumpyCommunicator(rank, timeout))


def on_ranks(work, rendezvous, size, stages=1):
    def run(index):
        with joined(rendezvous, index, size, stages) as communicator:
            return work(communicator, index)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("rows", [0, 300])
def test_collectives_keep_to_their_stage_and_to_the_order_of_ranks(rendezvous, rows):
    """300 rows are more than a socket's buffer holds, and each value is not contiguous."""
    values = np.random.default_rng(0).normal(size=(6, 1031, rows)).astype("f").swapaxes(1, 2)
    values.flags.writeable = False

    def work(communicator, index):
        x = values[index]
        passed = (
            communicator.send(x, index + 3) if index < 3 else communicator.receive(x, index - 3)
        )
        return communicator.all_reduce(x), communicator.all_gather(x), passed

    for index, (total, columns, passed) in enumerate(on_ranks(work, rendezvous, 6, stages=2)):
        group = values[index // 3 * 3 :][:3]
        expected = functools.reduce(np.add, group)
        assert total.dtype == expected.dtype and np.array_equal(total, expected)
        assert columns.dtype == expected.dtype and np.array_equal(columns, np.hstack(group))
        np.testing.assert_array_equal(passed, values[index - 3] if index >= 3 else None)


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_rank_that_leaves_fails_all_the_others(rendezvous, leaver):
    def work(communicator, index):
        if index != leaver:
            with pytest.raises(BackendError, match=f"Rank {index} has lost rank"):
                communicator.all_reduce(np.ones((1, 2), "f"))

    on_ranks(work, rendezvous, 3)


def test_arrays_of_different_sizes_are_an_error(rendezvous):
    def work(communicator, index):
        with pytest.raises(BackendError, match="lost rank 0" if index else "sent 8 bytes"):
            communicator.all_reduce(np.ones((1, 1 + index), "f"))

    on_ranks(work, rendezvous, 2)


@pytest.mark.parametrize("index", [0, 1])
def test_a_rank_that_never_comes_is_an_error(rendezvous, index):
    with pytest.raises(BackendError, match=r"waited 0\.05 s for the rest of 2 ranks"):
        joined(rendezvous, index, 2, timeout=0.05)


def test_callers_without_the_secret_neither_join_nor_delay_the_ranks():
    port = free_port()
    rendezvous = f"tcp://127.0.0.1:{port}#secret"

    def total(index):
        with joined(rendezvous, index, 2) as communicator:
            return communicator.all_reduce(np.ones(1, "f")).tolist()

    def call():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(total, 0)
        with eventually(call) as silent, call() as wrong:
            wrong.sendall(struct.pack("<IH32s", 1, 1, b""))
            assert wrong.recv(1) == b""
            with pytest.raises(BackendError, match="could not meet"):
                joined(rendezvous + "s", 1, 2)
            assert total(1) == first.result() == [2]
            assert silent.recv(1) == b""


@pytest.mark.parametrize(
    ("url", "error"),
    [("tcp://127.0.0.1:1", "secret"), ("", "file://"), ("tcp://127.0.0.2:1#a", "Rank.hosts")],
)
def test_an_unsafe_rendezvous_is_refused(url, error):
    with pytest.raises(ValueError, match=error):
        joined(url, 0, 2)


def test_the_secret_is_not_written_where_others_could_read_it(tmp_path):
    (path := tmp_path / "rendezvous").touch()
    path.chmod(0o644)
    with pytest.raises(BackendError, match="other users have access"):
        joined(path.as_uri(), 0, 2)
    assert path.read_bytes() == b""


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
def test_ranks_meet_where_core_tells_them_to(address):
    process = RankProcess(socket.socket())
    try:
        gathered = on_ranks(
            lambda c, i: c.all_gather(np.array([i])), process.rendezvous(address), 2
        )
    finally:
        process.stop(0)
    np.testing.assert_array_equal(gathered, [[0, 1]] * 2)
