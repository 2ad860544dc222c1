"""What the shared worker promises beyond conformance, through `LLM` on the simulated device."""

import contextlib
import gc
import importlib
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from core import LLM, BackendError, SamplingParams
from core.models import attention
from core.plugin import Attention, Parts, PhiloxGenerator, Rank
from core.testing import Chunk, Harness, table, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

PROMPTS = [[5, 6, 7], list(range(10, 40)), [9]]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
MIB = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_model("llama", folder, num_hidden_layers=1)
    return folder


@pytest.fixture
def opened(folder):
    def opened(device="cuda", **options):
        limits = {"max_model_len": 64, "max_num_seqs": 4, "skip_tokenizer_init": True}
        return contextlib.closing(LLM(folder, device=device, **limits | options))

    return opened


@pytest.fixture
def device(installed):
    with installed("cuda") as device:
        yield device


@pytest.fixture
def replays():
    from gpu_stand_ins.runtime import Graph

    Graph.replays = 0
    return lambda: Graph.replays


def tokens(llm, params=GREEDY, prompts=PROMPTS):
    return [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)]


@contextlib.contextmanager
def noting(names, note):
    """`note(result, *arguments)` for each call of torch's functions of those names."""
    notes = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__ in names:
                notes.append(note(result, *args))
            return result

    with Noting():
        yield notes


def is_upload(result, *arguments):
    return not result.is_cpu and any(torch.is_tensor(each) and each.is_cpu for each in arguments)


def test_every_step_has_one_upload_one_replay_and_one_wait(device, opened, replays):
    with opened() as llm:
        syncs, replayed = device.syncs, replays()
        with noting({"copy_", "to"}, is_upload) as uploads:
            tokens(llm)
    assert (sum(uploads), replays() - replayed, device.syncs - syncs) == (6, 6, 6)


def test_mixed_steps_with_any_sampling_launch_nothing_but_one_graph_that_warm_up_made(
    device, opened, replays, monkeypatch
):
    from core_gpu_kernels.worker import GpuWorker

    kinds = {"top_p": 0.8}, {"top_k": 3, "repetition_penalty": 1.05}, {"logit_bias": {4: 3}}
    kinds += {"allowed_token_ids": [3, 4, 5]}, {"temperature": 0}, {"min_p": 0.2}
    params = [
        SamplingParams(seed=1, max_tokens=3 + i, ignore_eos=True, **x) for i, x in enumerate(kinds)
    ]
    prompts = [list(range(3, 3 + n)) for n in (2, 50, 9, 31, 1, 17)]
    counts, step, launch = [], GpuWorker.step, device.launch
    with opened(max_num_batched_tokens=24) as llm, opened("cpu") as cpu:
        expected, before, launches = tokens(cpu, params, prompts), replays(), []
        monkeypatch.setattr(device, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
        monkeypatch.setattr(torch.cuda, "graph", None)
        monkeypatch.setattr(
            GpuWorker, "step", lambda w, p: counts.append(np.diff(p.batch.starts)) or step(w, p)
        )
        assert tokens(llm, params, prompts) == expected
    assert sum(each.min() == 1 < each.max() for each in counts) > 3
    assert replays() - before == len(counts) and not launches


def test_a_long_context_does_not_widen_the_tables_of_other_sequences(device):
    x = table(np.eye(16))
    output, blocks = attention(x, x, x, Attention(1, 1, 16, 1.0, 60_000)), [1] * 2000
    limits = {"context": 1 << 17, "max_num_seqs": 32, "max_num_batched_tokens": 32}
    with Harness(worker(), output, dtype="float32", **limits) as running:
        chunks = [Chunk([3], blocks, 31_999), *[Chunk([3], [2], 5)] * 31]
        with (
            mock.patch("gpu_stand_ins.runtime.Graph.replay"),
            noting({"copy_"}, lambda to, *given: to.nbytes * is_upload(to, *given)) as sizes,
        ):
            running.run(running.plan(chunks))
    assert 4 * 2000 < sum(sizes) < 4 * 5000


def test_a_step_that_outgrows_its_graphs_arrays_runs_without_it(device, replays, monkeypatch):
    with harness(worker()) as running:
        for length, replayed in (16, 1), (5000, 0):
            plan, before = running.plan([Chunk([3], [1])]), replays()
            plan.history = np.array([0] * (length - 1) + [3], np.int32)
            plan.draws["history_stop"], plan.draws["presence_penalty"] = length, 2
            assert running.run(plan).tokens.tolist() == [1]
            assert replays() - before == replayed
        assert running.run(running.plan([Chunk([7], [1])])).tokens.tolist() == [7]


def test_a_driver_that_cannot_say_what_is_free(installed, opened, monkeypatch, caplog):
    def refuse():
        raise RuntimeError("The device doesn't support querying the available free memory")

    with installed("xpu"), monkeypatch.context() as patch:
        patch.setattr(torch.xpu, "mem_get_info", refuse)
        with opened("xpu") as llm, opened("cpu") as cpu:
            assert tokens(llm) == tokens(cpu)
    assert "If other programs use it, set kv_cache_memory_bytes" in caplog.text


def test_a_gpu_without_matrix_units_is_named(installed, monkeypatch, caplog):
    from gpu_stand_ins.machines import VENDORS

    monkeypatch.setitem(VENDORS["cuda"].properties, "major", 7)
    with installed("cuda"), harness(worker()):
        assert "Triton uses no matrix units on a simulated GPU (sm_70)" in caplog.text


def test_every_kind_of_sampling_gives_the_tokens_of_the_cpu(device, opened):
    def params(**fields):
        return SamplingParams(seed=3, max_tokens=6, ignore_eos=True, **fields)

    plain = [params(temperature=0.7), params(top_p=0.8), params(top_k=5, min_p=0.1)]
    edited = [params(repetition_penalty=9), params(logit_bias={4: 3}), params(logprobs=2)]
    with opened() as llm, opened("cpu") as cpu:
        for each in plain, edited:
            assert tokens(llm, each) == tokens(cpu, each)


def test_batch_invariant_results_have_the_same_bits_alone_and_in_a_batch(device, opened):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=3)
    with opened(batch_invariant=True, enable_prefix_caching=False) as llm:
        alone, *_ = llm.generate(PROMPTS[:1], params, use_tqdm=False)
        among, *_ = llm.generate(PROMPTS, params, use_tqdm=False)
    assert alone.outputs[0].logprobs == among.outputs[0].logprobs


@pytest.mark.parametrize(
    ("name", "variable", "options", "captured"),
    [
        ("rocm", "", {}, True),
        ("rocm", "0", {}, False),
        ("rocm", "", {"enforce_eager": True}, False),
        ("xpu", "", {}, False),
        ("xpu", "1", {}, True),
    ],
)
def test_when_graphs_are_captured(
    installed, opened, replays, monkeypatch, name, variable, options, captured
):
    monkeypatch.setenv("CORE_GPU_GRAPHS", variable)
    with installed(name), opened(name, **options) as llm, opened("cpu") as cpu:
        assert tokens(llm) == tokens(cpu)
    assert bool(replays()) == captured


def test_a_bad_or_unsupported_graphs_variable_is_refused(installed, opened, monkeypatch):
    with installed("xpu"), monkeypatch.context() as patch:
        patch.setenv("CORE_GPU_GRAPHS", "yes")
        with pytest.raises(BackendError, match="CORE_GPU_GRAPHS is 'yes'; set it to 1"):
            opened("xpu")
        patch.setenv("CORE_GPU_GRAPHS", "1")
        patch.delattr(torch.xpu, "XPUGraph")
        with pytest.raises(BackendError, match="this torch has no xpu graphs"):
            opened("xpu")


def test_the_cache_takes_what_the_largest_step_leaves(installed, opened, monkeypatch):
    monkeypatch.setattr("core_gpu_kernels.profiling.SLACK", 0)
    monkeypatch.setattr("gpu_stand_ins.runtime.CONTEXT_BYTES", 0)
    options = {"max_model_len": 256, "max_num_batched_tokens": 512, "max_num_seqs": 2}
    scored = SamplingParams(max_tokens=1, prompt_logprobs=0, temperature=0)
    for share in 0.7, 0.95:
        with installed("cuda", memory=8 * MIB) as device:
            with opened(gpu_memory_utilization=share, **options) as llm:
                tokens(llm, scored, [[7] * 255, [8] * 255])
                tokens(llm, prompts=[[7] * 250, [9] * 250])
                assert (share - 0.1) * 8 * MIB < device.memory.peak <= share * 8 * MIB
            assert device.memory.used == 0


def test_running_out_of_memory_names_the_setting(installed, opened, monkeypatch):
    monkeypatch.setattr("gpu_stand_ins.runtime.CONTEXT_BYTES", 0)
    options = {"max_model_len": 256, "max_num_seqs": 64}
    with installed("cuda", memory=2 * MIB), pytest.raises(ValueError) as caught:
        opened(**options)
    assert re.search("out of memory loading.*lower max_num_batched_tokens", str(caught.value))

    with installed("cuda") as device, opened(enforce_eager=True) as llm:
        device.memory.total = device.memory.used  # Another process takes the rest.
        with pytest.raises(RuntimeError, match=r"out of memory running.*gpu_memory_utilization"):
            tokens(llm)
        device.memory.total *= 100
        assert len(tokens(llm)[0]) == 6


def worker(**given):
    parts = importlib.import_module("core_plugin_cuda.parts")
    usual = {"attention": parts.CudaAttention(), "generator": parts.CudaGenerator()}
    return parts.CudaWorker(Parts(**{"rank": Rank(), "communicator": None} | usual | given))


def harness(worker):
    """The likeliest token after t is t."""
    return Harness(worker, table(np.eye(40)), context=16, max_num_seqs=2, dtype="float32")


@pytest.mark.parametrize("peer_has_kernels", [True, False])
def test_a_rank_pads_and_captures_only_if_its_peer_can(device, replays, peer_has_kernels):
    """The peer's share of a sum is this rank's, or ones: which say that it lacks a kernel."""
    peer = mock.Mock(capturable=True, all_reduce=lambda x: x + (x if peer_has_kernels else 1))
    with harness(worker(rank=Rank(size=2), communicator=peer)) as running:
        assert running.run(running.plan([Chunk([3], [1])])).tokens.tolist() == [3]
    assert bool(replays()) == peer_has_kernels


def test_a_cache_that_no_longer_fits_names_the_setting(device):
    with harness(each := worker()):
        device.memory.total = 0
        with pytest.raises(ValueError, match="making the KV cache; lower gpu_memory_utilization"):
            each.start(10)


def test_a_pinned_buffer_is_not_reused_while_it_is_in_flight(device, monkeypatch):
    def abandon_some_steps():
        with harness(worker()) as running:
            begun = [running.begin(running.plan([Chunk([token], [1])])) for token in range(5)]
            return begun[-1]().tokens.tolist()

    assert abandon_some_steps() == [4]
    monkeypatch.setattr(type(device.event()), "query", lambda event: True)
    with pytest.raises(RuntimeError, match="Pinned memory was written"):
        abandon_some_steps()


def test_another_generator_is_obeyed(device):
    class Favouring(PhiloxGenerator):
        def noise(self, seeds, positions, count):
            noise = np.zeros((len(seeds), count), np.float32)
            noise[range(len(seeds)), 1 + positions] = 99
            return noise

    with harness(worker(generator=Favouring())) as running:
        plan = running.plan([Chunk([3], [1])])
        for position in 11, 12:
            plan.draws["temperature"], plan.draws["position"] = 1, position
            assert running.run(plan).tokens.tolist() == [position]


def test_a_lack_of_memory_outside_torch_names_the_setting(device, monkeypatch):
    def fail(message):
        def replay(graph):
            raise RuntimeError(message)

        monkeypatch.setattr("gpu_stand_ins.runtime.Graph.replay", replay)
        running.run(running.plan([Chunk([3], [1])]))

    with harness(worker()) as running:
        for message in "CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED":
            with pytest.raises(RuntimeError, match="lower gpu_memory_utilization"):
                fail(message)
        with pytest.raises(RuntimeError, match=r"^an illegal memory access$"):
            fail("an illegal memory access")


def test_nothing_else_in_the_process_can_spoil_a_capture(device, monkeypatch):
    from core_gpu_kernels.gpu import NO_CAPTURE

    graph, streams = torch.cuda.graph, []

    def watched(*arguments, stream, **options):
        streams.append(stream)
        with ThreadPoolExecutor(1) as thread:
            assert not thread.submit(NO_CAPTURE.acquire, blocking=False).result()
        assert not gc.isenabled()
        return graph(*arguments, stream=stream, **options)

    monkeypatch.setattr(torch.cuda, "graph", watched)
    with harness(worker()):
        first = streams[-1]
        with harness(worker()):
            assert streams[-1] is not first
    assert gc.isenabled()


def test_a_step_follows_the_last_whatever_its_callers_stream(device, monkeypatch):
    calls = []
    for name in "record", "wait":
        monkeypatch.setattr(
            type(device.event()), name, lambda e, name=name: calls.append((name, e))
        )
    monkeypatch.setattr("core.testing.simulated.stream.Stream.uploading", lambda *_: None)
    monkeypatch.setattr("core.testing.simulated.stream.Stream.downloading", lambda *_: None)
    with harness(worker()):
        waits = [index for index, (name, _) in enumerate(calls) if name == "wait"]
    assert waits and all(calls[index - 1] == ("record", calls[index][1]) for index in waits)


def test_no_buffer_is_made_in_a_callers_inference_mode(device):
    """Torch would refuse to write to it outside that mode."""
    watching = noting({"empty"}, lambda *_: torch.is_inference_mode_enabled())
    with watching as modes, torch.inference_mode(), harness(worker()):
        assert modes and not any(modes)


def test_speculative_steps_replay_graphs(device, opened, replays, folder):
    draft = {"model": str(folder), "num_speculative_tokens": 2}
    with opened(speculative_config=draft) as llm, opened("cpu") as cpu:
        before, prompts = replays(), [list(range(10, 24))]  # The drafts cross into a new block.
        params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True)
        assert tokens(llm, params, prompts) == tokens(cpu, params, prompts)
    # The prompt on each model. Then twice: two steps of the draft and one of the model.
    assert replays() - before == 2 + 2 * 3


def test_a_model_that_transformers_runs_is_not_captured(device, opened, replays):
    with opened(model_impl="transformers") as llm, opened("cpu") as cpu:
        assert tokens(llm) == tokens(cpu)
    assert not replays()
