"""An FP8 KV cache holds what torch's own conversion gives, in every kind of attention."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from core import LLM, SamplingParams
from core.graph import functions, ops
from core.models import Op, apply
from core.plugin import Buckets, Capabilities, Paged
from core.reference import KERNELS, TorchWorker, kv_storage
from core.testing import Chunk, Harness, table
from core.testing.simulated import SimulatedDevice
from tests.executor.every_op import weights
from tests.executor.parts import default_parts
from tests.models.oracle import logprobs_of, random_prompts
from tests.support import write_plugin

FP8 = {"kv_cache_dtypes": ("fp8",)}
Worker = partial(TorchWorker, capabilities=Capabilities(**FP8))
GRID = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def test_codes_are_torchs_at_and_beside_every_value_and_tie():
    points = torch.cat([GRID, (GRID[1:] + GRID[:-1]) / 2])[1:]
    beside = [points.nextafter(torch.tensor(end)) for end in (0.0, 448.0)]
    values = torch.cat([points, *beside])
    values = torch.cat([values, -values])[None]
    codes, scales = kv_storage.encode(values)
    expected = (values / scales).to(torch.float8_e4m3fn)
    assert scales.item() == 1
    assert torch.equal(codes, expected.view(torch.uint8))
    assert torch.equal(kv_storage.decode(codes, scales), expected.float())


@pytest.mark.parametrize("size", [1e-20, 1e-3, 900, 6e4, 1e37])
def test_nothing_saturates_or_vanishes(size):
    values = torch.randn(9, 3, 40, generator=torch.Generator().manual_seed(0)) * size
    found = kv_storage.decode(*kv_storage.encode(values))
    torch.testing.assert_close(found, values, rtol=2**-4, atol=size * 1e-5)


def test_zeros_stay_zeros_and_an_overflow_stays_in_its_own_head():
    values = torch.tensor([[0, 0], [1, torch.nan], [1, torch.inf], [-7, 2]])
    found = kv_storage.decode(*kv_storage.encode(values))
    assert found[[0, 3]].tolist() == [[0, 0], [-7, 2]]
    assert not found[1:3].isfinite().any()


def layer(kind, round_first):
    """With `round_first`, torch has rounded the keys and values before the graph sees them."""
    w, rng = weights(), np.random.default_rng(0)

    def cached(heads, size, spread=1):
        x = torch.from_numpy(rng.normal(0, spread, (50, heads, size)).astype(np.float32))
        return table((rounded(x) if round_first else x).flatten(1).numpy())

    q = table(rng.normal(size=(50, 12)))
    if kind == "latent":
        op = ops.LatentAttention(4, 2, 0.2, w(12, 5), w(12, 5))
        q_rope = table(rng.normal(size=(50, 8)))
        return functions.latent_attention(q, q_rope, cached(1, 5), cached(1, 2), op)
    op = {
        "full": ops.Attention(4, 2, 3, 1e-3),
        "window": ops.Attention(4, 2, 3, 1e-3, 9),
        "sink": ops.SinkAttention(4, 2, 3, 1e-3, w(4), 9),
        "chunked": ops.ChunkedAttention(4, 2, 3, 1e-3, 9),
    }[kind]
    return functions.attention(q, cached(2, 3, spread=700), cached(2, 3), op)


def static_worker(parts):
    device = SimulatedDevice(banned_ops=["gather"], banned_dtypes=[torch.float64])
    buckets = Buckets(prefill_tokens=(32,), decode_sequences=(2,))
    capabilities = Capabilities(device=device.name, buckets=buckets, captures_caches=True, **FP8)
    return TorchWorker(parts, capabilities, capture=device.capture, scope=device.scope)


@pytest.mark.parametrize("kind", ["full", "window", "sink", "chunked", "latent"])
@pytest.mark.parametrize(
    "worker", [Worker, pytest.param(static_worker, marks=pytest.mark.simulated)], ids=["", "static"]
)
def test_attention_sees_rounded_keys_and_values_in_any_chunk(worker, kind):
    with Harness(TorchWorker(default_parts()), layer(kind, round_first=True)) as plain:
        expected = plain.values([Chunk(range(30), [1, 2])])
    limits = {"context": 32, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    output = layer(kind, round_first=False)
    with Harness(worker(default_parts()), output, kv_cache_dtype="fp8", **limits) as ours:
        spans = (0, 19), (19, 20), (20, 30)
        found = [ours.values([Chunk(range(*span), [3, 1], span[0])]) for span in spans]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["full", "sink", "latent"])
def test_the_footprint_counts_codes_and_scales(kind):
    worker = Worker(default_parts())
    with Harness(worker, layer(kind, False), blocks=9, kv_cache_dtype="fp8") as harness:
        values, scales = (7, 2) if kind == "latent" else (12, 4)
        assert harness.footprint.per_block == 16 * (values + 4 * scales)
        held = sum(x.numel() * x.element_size() for x in worker.cache_tensors)
        assert held == 10 * harness.footprint.per_block


def test_a_kernel_that_passed_on_a_plain_cache_is_tried_again():
    def sink_attention(op, q, k, v, sinks, cache, meta):
        keys, values = cache
        return KERNELS["sink_attention"](op, q, k, v, sinks, (keys, values), meta)

    for name, rejected in ("auto", set()), ("fp8", {"sink_attention"}):
        worker = Worker(default_parts(), kernels={"sink_attention": sink_attention})
        with Harness(worker, layer("sink", False), kv_cache_dtype=name):
            assert worker.rejected_kernels.keys() == rejected


@dataclass(frozen=True)
class Recall(Op):
    name = "recall"
    cache = Paged((4,))

    def reference(self, x, cache, meta):
        return cache[0].index_put_(meta[:2], x)[meta[:2]]


def test_a_model_plugins_op_keeps_its_dtype_with_a_warning(caplog):
    values = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    output = apply(Recall(), table(values))
    with Harness(Worker(default_parts()), output, kv_cache_dtype="fp8") as harness:
        np.testing.assert_array_equal(harness.values([Chunk(range(5), [1])]), values)
    assert "The cache of recall stays in float32" in caplog.text


class RoundingCache(DynamicCache):
    def update(self, keys, values, *rest, **named):
        return super().update(rounded(keys), rounded(values), *rest, **named)


PLUGIN = f"""
    from core.plugin import Backend, Capabilities, hookimpl
    from core.reference import TorchWorker

    def worker(parts):
        return TorchWorker(parts, Capabilities(**{FP8}))

    @hookimpl
    def core_backend():
        return Backend(name="eight", api=1, worker="core_plugin_eight:worker")
"""


def check_against_transformers(folder, tmp_path, monkeypatch, **options):
    """In chunks, and then from the prefix cache, the model gives what a rounded cache should."""
    write_plugin(tmp_path, "eight", PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    [prompt] = random_prompts(40)
    tokens, model = prompt["prompt_token_ids"], AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), past_key_values=RoundingCache()).logits
    expected = logits[0, -1].log_softmax(-1).numpy()
    rounding = np.abs(logprobs_of(model, tokens)[-1] - expected).mean()

    limits = {"max_num_batched_tokens": 23, "max_logprobs": -1}
    llm = LLM(folder, device="eight", kv_cache_dtype="fp8_e4m3", **limits | options)
    try:
        for cached in 0, 32:
            [result] = llm.generate([prompt], SamplingParams(max_tokens=1, logprobs=-1))
            found = [result.outputs[0].logprobs[0][token].logprob for token in range(333)]
            assert result.num_cached_tokens == cached
            # Not exactly, since a key's last bit may decide between two codes.
            assert np.abs(found - expected).mean() < rounding / 5
    finally:
        llm.close()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_whole_model(ranks, tiny_llama, tmp_path, monkeypatch):
    check_against_transformers(tiny_llama, tmp_path, monkeypatch, tensor_parallel_size=ranks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cpu plugin cannot run kv_cache_dtype='fp8'; use 'auto' or 'float16' or 'int8'"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2.*'auto', 'float16', 'int8' or 'fp8'"),
    ],
    ids=str,
)
def test_a_refusal_names_what_would_work(options, message, tiny_llama):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_llama, device="cpu", **{"kv_cache_dtype": "fp8"} | options)
