"""Whole requests through `LLM` on strict devices, against the CPU plugin."""

import functools
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from core import LLM, SamplingParams
from core.plugin import Buckets, Capabilities
from core.reference import TorchWorker
from core.testing import tiny_model
from core.testing.simulated import SimulatedDevice, dynamic_worker, static_worker
from tests.support import write_plugin

pytestmark = pytest.mark.simulated

PLUGIN = """
    from core.plugin import Backend, hookimpl

    @hookimpl
    def core_backend():
        return Backend(name="strict", api=1, worker="core_plugin_strict:worker")
"""
LIMITS = {"max_model_len": 96, "max_num_seqs": 6, "max_num_batched_tokens": 32, "block_size": 8}
BUCKETS = Buckets(
    prefill_tokens=(7, 32),
    prefill_context=(36, 96),
    decode_sequences=(1, 3, 6),
    decode_context=(44, 100),
)


@pytest.fixture
def device():
    """Lacks what XLA's compilers are known to reject."""
    return SimulatedDevice(
        banned_ops=["gather", "sort", "topk", "rand", "exponential", "multinomial", "searchsorted"],
        banned_dtypes=[torch.float64],
    )


@pytest.fixture
def start(tmp_path, monkeypatch, device, tiny_llama):
    """Makes an LLM on a worker, and notes each step after warm-up with the syncs that it took."""
    name = write_plugin(tmp_path, "strict", PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)

    def start(factory, model=tiny_llama, **options):
        steps = []

        def worker(parts):
            worker = factory(parts, device)
            worker.step = functools.partial(observed, worker.step)
            return worker

        def observed(step, plan):
            before = device.syncs
            collect = step(plan)
            assert device.syncs == before, "Beginning a step must not wait for the device"
            result = collect()
            steps.append(SimpleNamespace(batch=plan.batch, syncs=device.syncs - before))
            return lambda: result

        __import__(name).worker = worker
        llm = LLM(model, device="strict", skip_tokenizer_init=True, **LIMITS | options)
        steps.clear()
        return llm, steps

    yield start
    sys.modules.pop(name, None)


def bucketed(parts, device):
    return static_worker(parts, device, BUCKETS)


def mixed_requests(count):
    # Rounding decides a draw whose best two tokens are within about 1e-6, and the seed 0 has one.
    rng = random.Random(1)

    def tokens(length):
        return [rng.randrange(3, 333) for _ in range(length)]

    prefixes = [[], [], tokens(16), tokens(29)]
    prompts, params = [], []
    for index in range(count):
        prompts.append(rng.choice(prefixes) + tokens(rng.choice([1, 2, rng.randint(3, 50)])))
        sampling = rng.choice(
            [
                {"temperature": 0},
                {"seed": index},
                {"seed": index, "n": 3, "top_k": 20},
                {"seed": index, "temperature": 0.7, "top_p": 0.9, "min_p": 0.02},
            ]
        )
        edits = rng.choice(
            [{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.5, "presence_penalty": 0.4}]
        )
        scores = rng.choice([{}, {}, {"logprobs": 3}, {"prompt_logprobs": 2, "logprobs": 0}])
        params.append(SamplingParams(max_tokens=rng.randint(1, 16), **sampling, **edits, **scores))
    return prompts, params


def assert_same_as_cpu(outputs, model, requests):
    def logprobs(output):
        """Of each position's own token, which comes first."""
        positions = (output.prompt_logprobs or [])[1:]
        positions += [each for choice in output.outputs for each in choice.logprobs or []]
        return [next(iter(position.values())).logprob for position in positions]

    cpu = LLM(model, device="cpu", dtype="float32", skip_tokenizer_init=True)
    for output, expected in zip(outputs, cpu.generate(*requests, use_tqdm=False), strict=True):
        assert [c.token_ids for c in output.outputs] == [c.token_ids for c in expected.outputs]
        assert logprobs(output) == pytest.approx(logprobs(expected), abs=1e-3)


def test_200_mixed_requests_never_compile_sync_once_a_step_and_match_the_cpu(
    start, device, tiny_llama
):
    llm, steps = start(bucketed, num_gpu_blocks_override=20)
    compiled, synced, requests = device.compilations, device.syncs, mixed_requests(200)
    outputs = llm.generate(*requests, use_tqdm=False)

    assert device.compilations == compiled
    assert {step.syncs for step in steps} == {1}
    assert device.syncs - synced == len(steps)
    assert_same_as_cpu(outputs, tiny_llama, requests)

    # The workload was as hard as it is meant to be.
    assert llm._engine.scheduler.preemptions > 0
    assert any(output.num_cached_tokens for output in outputs)
    assert len({step.batch.shape for step in steps}) > 10


def test_dynamic_shapes_do_compile_and_still_sync_once_a_step(start, device, tiny_llama):
    llm, steps = start(dynamic_worker)
    compiled, requests = device.compilations, mixed_requests(8)
    outputs = llm.generate(*requests, use_tqdm=False)
    assert device.compilations > compiled
    assert {step.syncs for step in steps} == {1}
    assert any(map(is_mixed, steps))
    assert_same_as_cpu(outputs, tiny_llama, requests)


def test_a_sync_hidden_in_a_kernel_is_seen(start):
    def cautious_silu(op, x):
        return torch.nn.functional.silu(x) if x.isfinite().all() else x

    def worker(parts, device):
        capabilities = Capabilities(device=device.name)
        return TorchWorker(parts, capabilities, scope=device.scope, kernels={"silu": cautious_silu})

    llm, _ = start(worker)
    with pytest.raises(AssertionError, match="must not wait for the device"):
        llm.generate([5, 6], use_tqdm=False)


def is_mixed(step):
    return len(step.batch.tokens) > len(step.batch.cached) > 1


def test_a_worker_without_mixed_batches_never_gets_one(start, tiny_llama):
    llm, steps = start(lambda parts, _: TorchWorker(parts, Capabilities(mixed_batches=False)))
    requests = mixed_requests(30)
    outputs = llm.generate(*requests, use_tqdm=False)
    assert not any(map(is_mixed, steps))
    assert any(len(step.batch.cached) > 1 for step in steps)
    assert all(step.batch.shape is None for step in steps)
    assert_same_as_cpu(outputs, tiny_llama, requests)


def test_enforce_eager_captures_nothing_and_keeps_static_shapes(
    start, device, tiny_llama, monkeypatch
):
    monkeypatch.setattr(device, "capture", lambda *_: pytest.fail("A graph was captured"))
    llm, _ = start(bucketed, enforce_eager=True)
    compiled, requests = device.compilations, mixed_requests(6)
    outputs = llm.generate(*requests, use_tqdm=False)
    assert device.compilations == compiled
    assert_same_as_cpu(outputs, tiny_llama, requests)


@pytest.mark.parametrize("family", ["opt", "gpt2"])
def test_other_families_on_the_default_buckets(family, start, device, tmp_path):
    tiny_model(family, tmp_path / family)
    llm, _ = start(static_worker, tmp_path / family)
    compiled, requests = device.compilations, mixed_requests(12)
    outputs = llm.generate(*requests, use_tqdm=False)
    assert device.compilations == compiled
    assert_same_as_cpu(outputs, tmp_path / family, requests)


def test_a_seeded_request_needs_no_generator_and_ignores_its_neighbours(start, monkeypatch):
    llm, _ = start(static_worker, max_num_seqs=3, max_num_batched_tokens=16)
    monkeypatch.setattr(torch, "Generator", lambda *_, **__: pytest.fail("A generator was made"))
    state = torch.get_rng_state()

    def first(*seeds):
        params = [SamplingParams(seed=seed, ignore_eos=True) for seed in seeds]
        return llm.generate([[5, 6, 7]] * len(seeds), params, use_tqdm=False)[0].outputs[0]

    assert first(1).token_ids == first(1, 2, None).token_ids != first(2).token_ids
    assert torch.equal(torch.get_rng_state(), state)
