"""Messages arrive whole, in order and unchanged, and only from who they should."""

import dataclasses
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from core.executor.distributed import serialization, tcp
from core.executor.distributed.sockets import LOST, RankSockets
from core.plugin import BIAS, Batch, Shape, StepResult
from core.plugin.step import blank_scores, greedy_plan
from core.utils.processes import HEADER, Channel


def assert_equal(found, wanted):
    assert type(found) is type(wanted)
    if dataclasses.is_dataclass(wanted):
        for field in dataclasses.fields(wanted):
            assert_equal(getattr(found, field.name), getattr(wanted, field.name))
    elif isinstance(wanted, np.ndarray):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes() and found.flags.writeable
    else:
        assert found == wanted


def test_plans_and_results_cross_unchanged():
    ints = np.arange(12, dtype=np.int32)
    batch = Batch(ints, ints[::4], ints[:2], ints.reshape(6, 2).T, 16, Shape(2, 12, 6, 3))
    plan = greedy_plan(batch, ints[:3])
    plan.draws["logprobs"], plan.biases = 2, np.array([(3, -np.inf)], BIAS)
    scored = StepResult(ints.astype(np.int64), blank_scores(plan.draws), np.ones((3, 5), "f4"))
    for record in plan, scored, StepResult(ints[:0]):
        assert_equal(
            serialization.restore(pickle.loads(pickle.dumps(serialization.flatten(record)))), record
        )


@pytest.mark.parametrize("other_hosts", [True, False])
def test_a_file_must_be_the_same_where_a_graph_arrives(tmp_path, other_hosts):
    path, tail = tmp_path / "model.safetensors", bytes(1 << 20)
    path.write_bytes(b"header, weights" + tail)
    os.utime(path, (1, 1))
    (sent,) = serialization.dumps_with_files([[path]], other_hosts)
    assert pickle.loads(sent) == [path]
    path.write_bytes(b"header, tunings" + tail)
    with pytest.raises(ValueError, match="has a different"):
        pickle.loads(sent)


def test_large_messages_both_ways_do_not_deadlock():
    ours, theirs = zip(*(socket.socketpair() for _ in range(2)), strict=True)
    messages = [bytes([size % 251]) * size for size in (1 << 20, 0, 3, 70_000, 1 << 20, 1)]

    def echo(connection):
        with connection:
            for _ in messages:
                Channel(connection).send(Channel(connection).receive())

    sockets, received = RankSockets(ours, {}), [[], []]
    for message in messages:
        sockets.send([pickle.dumps(message)] * 2)
    with ThreadPoolExecutor() as threads:
        threads.map(echo, theirs)
        while not all(LOST in each for each in received):
            for rank, message in sockets.receive(30):
                received[rank].append(message)
    sockets.close()
    assert [each[: each.index(LOST)] for each in received] == [messages] * 2


def test_a_message_may_come_a_byte_at_a_time():
    ours, theirs = socket.socketpair()
    sockets, data, received = RankSockets([ours], {}), pickle.dumps("hello"), []
    with ours, theirs:
        for byte in 2 * (HEADER.pack(len(data)) + data):
            theirs.send(bytes([byte]))
            received += sockets.receive(30)
    assert received == [(0, "hello")] * 2


def test_a_listener_accepts_only_the_client_with_the_secret_and_then_closes():
    listener = tcp.Listener("127.0.0.1")
    place = listener.endpoint.address, listener.endpoint.port
    with ThreadPoolExecutor() as threads, socket.create_connection(place) as silent:
        accepted = threads.submit(listener.accept, 30)
        with pytest.raises(ConnectionError):
            tcp.connect(dataclasses.replace(listener.endpoint, client_secret=bytes(32)), 30)
        with tcp.connect(listener.endpoint, 30) as client, accepted.result() as host:
            assert host.getpeername() == client.getsockname()
        assert silent.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(place)


def test_a_client_trusts_only_the_server_with_the_secret():
    listener = tcp.Listener("127.0.0.1")
    with ThreadPoolExecutor() as threads:
        accepted = threads.submit(listener.accept, 30)
        with pytest.raises(ConnectionError, match="Another program"):
            tcp.connect(dataclasses.replace(listener.endpoint, server_secret=bytes(32)), 30)
        accepted.result().close()


def test_a_listener_does_not_wait_for_ever():
    with pytest.raises(TimeoutError):
        tcp.Listener("127.0.0.1").accept(0.01)
