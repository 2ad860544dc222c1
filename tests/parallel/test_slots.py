"""Devices that Ray only counts are shared out by the host."""

import secrets

import pytest

from core import BackendError
from core.executor.distributed.ray import slots


def test_each_claim_gets_the_lowest_free_slot_of_its_resource(monkeypatch):
    resource = secrets.token_hex(100)
    claims = [slots.claim(resource, 3) for _ in range(3)]
    claims.append(slots.claim(f"{resource}2", 1))
    claims[1][1].close()
    claims.append(slots.claim(resource, 3))
    assert [slot for slot, _ in claims] == [0, 1, 2, 0, 1]
    monkeypatch.setattr(slots, "CLAIM_SECONDS", 0.1)
    with pytest.raises(BackendError, match="other ranks hold all 3"):
        slots.claim(resource, 3)
    for _, holder in claims:
        holder.close()
