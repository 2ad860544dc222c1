"""Where the default communicator listens, how it adds and closes. Conformance tests the rest."""

import contextlib
import sys

import psutil
import pytest
import torch

from core.plugin import Rank
from core.reference import TorchCommunicator
from tests.support import free_port, run_python


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


@pytest.mark.parametrize("scheme", ["file", "tcp"])
def test_local_ranks_listen_only_on_loopback_and_only_until_closed(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "meant-for-a-cluster")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch replaces it.
    place = {"file": tmp_path / "meeting", "tcp": f"127.0.0.1:{free_port()}"}[scheme]
    before = listening()
    with contextlib.closing(TorchCommunicator(Rank(rendezvous=f"{scheme}://{place}"))):
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    assert listening() <= before


def test_an_address_that_this_host_lacks_is_refused(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(psutil, "net_if_addrs", dict)
    with pytest.raises(ValueError, match="set GLOO_SOCKET_IFNAME"):
        TorchCommunicator(Rank(hosts=("127.0.0.2",)))


def test_collectives_are_captured_only_if_the_plugin_says_so(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "")
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    assert not TorchCommunicator(Rank(), "accl").capturable
    assert TorchCommunicator(Rank(), "accl", capturable=True).capturable
    with pytest.raises(ValueError, match="cannot be captured"):
        TorchCommunicator(Rank(), capturable=True)


def test_a_devices_own_backend_adds_in_the_order_of_the_ranks_when_asked(monkeypatch):
    terms = [torch.tensor([value]) for value in (1e8, -1e8, 1.0)]

    def all_gather(shards, own, group):
        for shard, term in zip(shards, terms, strict=True):
            shard.copy_(term)

    def all_reduce(total, group):
        total.copy_(terms[2] + terms[1] + terms[0])

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "")  # So that it is put back.
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    communicator = TorchCommunicator(Rank(size=3), "acme")
    assert communicator.all_reduce(terms[0]).item() == 0
    communicator.in_order = True
    assert communicator.all_reduce(terms[0]).item() == 1


CLOSES_WHILE_GLOO_FREES = """
import sys, time, torch
from core.plugin import Rank
from core.reference import TorchCommunicator

communicator = TorchCommunicator(Rank(rendezvous=sys.argv[1]))
sys.setswitchinterval(1000)  # From here, gloo's threads get the GIL only when it is let go.
for _ in range(2):
    torch.distributed.all_gather([torch.empty(1 << 24)], torch.empty(1 << 24), async_op=True)
until = time.monotonic() + 0.3
while time.monotonic() < until:
    pass
communicator.close()
"""


def test_closing_lets_a_late_thread_of_gloos_free_its_tensors(tmp_path):
    done = run_python("-c", CLOSES_WHILE_GLOO_FREES, f"file://{tmp_path}/meeting", timeout=60)
    assert done.returncode == 0, done.stderr
