"""The check of an FP8 cache passes a sound backend, and names each fault."""

import re
from dataclasses import replace

import pytest
import torch

from core.reference import TorchAttention, kv_storage

CHECK = "capabilities/fp8_cache"
WORKER = "tests.executor.test_fp8_cache:Worker"


class IgnoresTheOption(TorchAttention):
    def cache(self, op, blocks, settings):
        return super().cache(op, blocks, replace(settings, kv_cache_dtype="auto"))


class Saturates(TorchAttention):
    def attend(self, op, q, k, v, cache, meta):
        return super().attend(op, q, k.clamp(-448, 448), v, cache, meta)


class Underflows(TorchAttention):
    def attend(self, op, q, k, v, cache, meta):
        return super().attend(op, q, k, v * (v.abs() > 2**-10), cache, meta)


class ReadsItsChunkUnrounded(TorchAttention):
    def attend(self, op, q, k, v, cache, meta):
        super().attend(op, q, k, v, cache, meta)
        expanded = tuple(map(kv_storage.decode, cache[:2], cache[2:]))
        return super().attend(op, q, k, v, expanded, meta)


class SwapsScales(TorchAttention):
    def attend(self, op, q, k, v, cache, meta):
        result = super().attend(op, q, k, v, cache, meta)
        cache[3].copy_(torch.flip(cache[3], [2]))
        return result


def test_the_default_attention_passes(results):
    result = results(CHECK, worker=WORKER)[CHECK]
    assert result.outcome == "pass", result.message


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("IgnoresTheOption", "takes 4.00 bytes for each value"),
        ("Saturates", "beyond 448.* instead of"),
        ("Underflows", "below 0.002.* instead of"),
        ("ReadsItsChunkUnrounded", "must read its own keys and values as rounded"),
        ("SwapsScales", "which a scale makes exact.* instead of"),
    ],
)
def test_a_fault_is_caught_and_named(results, fault, message):
    result = results(CHECK, worker=WORKER, attention=f"{__name__}:{fault}")[CHECK]
    assert result.outcome == "fail"
    assert re.search(message, result.message), result.message
