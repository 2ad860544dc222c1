"""The boundary with native code: what crosses it, how often, and what it refuses."""

import os
import threading
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

import core.models as f
from core import LLM, SamplingParams
from core.plugin import (
    BIAS,
    DRAW,
    Attention,
    GatedDelta,
    Graph,
    LatentAttention,
    Linear,
    Node,
    PhiloxGenerator,
    Pick,
    Route,
    RoutedExperts,
    Weight,
)
from core.testing import Chunk, Harness, table, tiny_model
from core_plugin_cpu import native, options
from core_plugin_cpu.codings import choose_codings
from core_plugin_cpu.instructions import Columns, Declarations, declarations


@pytest.fixture
def harness(new_worker):
    x = table(np.random.default_rng(0).normal(size=(10, 8)))
    output = Node(Attention(1, 1, 8, 1.0), (x, x, x), 8, picked=False)
    return Harness(new_worker(), output, blocks=4, block_size=16, max_num_batched_tokens=32)


@pytest.mark.parametrize("family", ["llama", "opt", "gpt2"])
def test_a_step_with_its_sampling_is_one_native_call(tmp_path, monkeypatch, family):
    tiny_model(family, tmp_path)
    llm, calls, call = LLM(tmp_path, device="cpu"), [], native.Engine.call
    monkeypatch.setattr(native.Engine, "call", lambda *a: calls.append(a[1]) or call(*a))
    params = SamplingParams(
        top_p=0.9, presence_penalty=1, logprobs=2, max_tokens=5, ignore_eos=True
    )
    llm.generate([[5, 6, 7], [8]], params)
    assert calls == ["cpu_step"] * 5


def test_the_library_releases_the_gil_and_needs_neither_torch_nor_python():
    library = native.library()
    assert not library._func_flags_ & native.ctypes._FUNCFLAG_PYTHONAPI
    with open(library._name, "rb") as file:
        contents = file.read()
    assert not any(name in contents for name in (b"libtorch", b"libc10", b"libpython", b"PyErr_"))


def test_draws_are_laid_out_as_the_native_struct_expects():
    names = (
        "seed position token logprobs temperature top_p min_p top_k repetition_penalty "
        "frequency_penalty presence_penalty history_start output_start history_stop bias_start "
        "bias_stop mask"
    )
    assert [DRAW.fields[name][1] for name in names.split()] == [0, *range(8, 72, 4)]


def test_python_and_the_library_agree_on_every_instruction():
    """The library accepts each struct's size, and reads the first field as its output."""
    engine, declared = native.Engine("portable", "float32", "float32", 1, 4, 16), declarations()
    assert declared.enums["Collective"] == [kind.name.lower() for kind in native.Collective]
    buffer = engine.call("cpu_buffer", 8, 0, False, 1)
    for name in declared.instructions:
        opcode, arguments = declared.pack(name, {"out": Columns(buffer, 0, 9)})
        with pytest.raises(ValueError, match="outside its buffer"):
            engine.call("cpu_emit", opcode, arguments, len(arguments))
        with pytest.raises(ValueError, match="wrong size"):
            engine.call("cpu_emit", opcode, arguments, len(arguments) - 4)
    with pytest.raises(ValueError, match="unknown opcode"):
        engine.call("cpu_emit", len(declared.instructions), b"", 0)
    with pytest.raises(TypeError, match="Rope has no field heads"):
        declared.pack("Rope", {"heads": 1})
    with pytest.raises(ImportError, match="lays Pick out in another way"):
        Declarations("20 Pick: Columns out, x;")


def spoil_batch(**fields):
    arrays = {name: np.array(values, np.int32) for name, values in fields.items()}
    return lambda plan: replace(plan, batch=replace(plan.batch, **arrays))


def spoil_draw(**fields):
    def spoil(plan):
        for name, value in fields.items():
            plan.draws[name] = value
        return plan

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoil_batch(tokens=[1, 10]), "embedding table"),
        (spoil_batch(tokens=[1, -1]), "embedding table"),
        (spoil_batch(tokens=[1] * 33, starts=[0, 33]), "too many tokens"),
        (spoil_batch(starts=[0, 3]), "do not cover"),
        (spoil_batch(cached=[15]), "longer than its blocks"),
        (spoil_batch(cached=[-1]), "longer than its blocks"),
        (spoil_batch(block_table=[[5]]), "block table"),
        (lambda plan: replace(plan, rows=np.int32([0, 2])), "row is out of range"),
        (lambda plan: replace(plan, history=np.int32([8])), "history"),
        (lambda plan: replace(plan, biases=np.array([(8, 1)], BIAS)), "biased token"),
        (spoil_draw(token=8), "token to score"),
        (spoil_draw(logprobs=9), "logprobs"),
        (spoil_draw(temperature=np.nan), "setting"),
        (spoil_draw(history_stop=1), "history"),
        (spoil_draw(bias_stop=1), "biases"),
        (spoil_draw(mask=0), "mask"),
    ],
)
def test_an_index_out_of_range_is_refused_and_harms_nothing(harness, spoil, message):
    chunks = [Chunk([1, 2], [1])]
    before = harness.values(chunks)
    with pytest.raises(ValueError, match=message):
        harness.run(spoil(harness.plan(chunks)))
    np.testing.assert_array_equal(harness.values(chunks), before)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state_slots": np.int32([[1, 5], [2, 2]])}, "slot is out of range"),
        ({"state_slots": np.int32([[-1, 1], [2, 2]])}, "slot is out of range"),
        ({"state_slots": np.int32([[1, 1]])}, "slot is out of range"),
        ({"state_slots": np.int32([[1, 3], [2, 3]])}, "another uses"),
        ({"state_slots": np.int32([[1, 2], [2, 3]])}, "another uses"),
        ({"state_slots": None}, "no state slots"),
        ({"window_tables": {5: np.int32([[1], [3]])}}, "window's table is out of range"),
        ({"window_tables": {5: np.int32([[1]])}}, "shape of the block table"),
    ],
)
def test_a_bad_slot_or_window_table_is_refused(new_worker, inputs, weight, fields, message):
    x = f.causal_conv(inputs(8), weight(8, 2))
    output = f.attention(x, x, x, Attention(1, 1, 8, 1.0, 5))
    harness = Harness(new_worker(), output, blocks=4, windows={5: 2})
    plan = harness.plan([Chunk([1], [1], 1), Chunk([2], [2], 1)])
    with pytest.raises(ValueError, match=message):
        harness.run(replace(plan, batch=replace(plan.batch, **fields)))


def test_named_inputs_and_outputs(new_worker, rng):
    """There are more picked rows than the head takes at once."""
    a, b = (f.named_output(f.named_input(label, 3), f"{label} again") for label in "ab")
    picked = Node(Pick(), (a + b,), 3, picked=True)
    output = f.named_output(f.scale(f.named_output(picked, "sum"), 2.0), "last")
    harness, rows = Harness(new_worker(), output), rng.permutation(120)[:110]
    plan = replace(harness.plan([Chunk([0] * 120, range(1, 9))], rows), return_logits=True)
    given = {label: rng.normal(size=(120, 3)).astype(np.float32) for label in "ab"}
    total = (given["a"] + given["b"])[rows]

    result = harness.run(replace(plan, inputs=given))
    expected = {"a again": given["a"], "b again": given["b"], "sum": total, "last": 2 * total}
    np.testing.assert_equal(result.outputs, expected)
    np.testing.assert_array_equal(result.logits, 2 * total)
    only_b = harness.run(replace(plan, inputs={"b": given["b"]}))
    np.testing.assert_array_equal(only_b.outputs["sum"], given["b"][rows])
    with pytest.raises(ValueError, match=r"'a' must be \(120, 3\)"):
        harness.run(replace(plan, inputs={"a": given["a"][:1]}))


def test_routers_and_the_gates_of_a_scan_are_not_quantised(inputs, weight):
    x = inputs(8)
    q, k, v, a, b, logits, share = (f.linear(x, weight(n, 8)) for n in (4, 4, 8, 2, 2, 2, 1))
    h = f.gated_delta(q, k, v, a, b, GatedDelta(2, 1, 4, 4, weight(2), weight(2)))
    for routing in f.route(logits, Route("softmax", 1, True)), f.sigmoid(share):
        up, down = (tuple(weight(8, 8) for _ in range(routing.width)) for _ in range(2))
        h = f.experts(h, routing, RoutedExperts(None, up, down, 1, "relu2"))
    codings = choose_codings(Graph.ending_at(h), "int4", "float32")
    bits = [codings[node.op.weight].bits for node in (q, k, v, a, b, logits, share)]
    assert bits == [5, 5, 5, 0, 0, 0, 0]


@pytest.mark.parametrize(("cache", "bits"), [("auto", 16), ("int8", 8.5)])
def test_latent_attention_caches_only_the_latent_and_k_rope(
    new_worker, inputs, weight, cache, bits
):
    op = LatentAttention(2, 64, 1.0, weight(2, 64), weight(2, 64))
    output = f.latent_attention(*map(inputs, (2, 128, 64, 64)), op)
    harness = Harness(new_worker(), output, dtype="bfloat16", block_size=16, kv_cache_dtype=cache)
    assert harness.footprint.per_block * 8 == bits * 128 * 16


def test_the_footprint_counts_the_scratch_memory_of_a_step(new_worker, inputs, weight):
    def per_token(output, **options):
        small, large = (
            Harness(new_worker(), output, max_num_batched_tokens=n, **options).footprint.fixed
            for n in (1024, 2048)
        )
        return (large - small) / 1024

    x, kv = inputs(1024), inputs(64)
    attended = f.attention(x, kv, kv, Attention(16, 1, 64, 1.0))
    # The queries lie in their own buffer, and again in the order of tiles. Then comes the output.
    assert per_token(attended, dtype="float32") >= 3 * 4 * 1024
    product = f.linear(f.causal_conv(f.linear(x, weight(8, 1024)), weight(8, 2)), weight(8, 8))
    assert per_token(product, quantization="int8") - per_token(product, dtype="float32") >= 1024


def test_decoding_takes_memory_only_for_the_spans_that_each_sequence_sees(new_worker, inputs):
    """Partials for every span of the longest sequence, in each of the 15, would take 377 MB."""
    output = f.attention(inputs(1024), inputs(16), inputs(16), Attention(64, 1, 16, 1.0, 600))
    shared, alone = (
        Harness(new_worker(threads), output, context=2**20, blocks=142, block_size=8192)
        for threads in (2, 1)
    )
    chunks = [Chunk([1], range(1, 129), 2**20 - 1), *(Chunk([2], [129 + i]) for i in range(14))]
    before = psutil.Process().memory_info().rss
    values = shared.values(chunks)
    assert psutil.Process().memory_info().rss - before < 100e6
    np.testing.assert_array_equal(values, alone.values(chunks))


def test_another_generators_noise_is_used(new_worker):
    class Shifted(PhiloxGenerator):
        def noise(self, seeds, positions, count):
            return super().noise(seeds + np.uint64(1), positions, count)

    def tokens(generator, first_seed):
        harness = Harness(new_worker(generator=generator), table(np.zeros((20, 999))))
        plan = harness.plan([Chunk(range(20), [1])])
        plan.draws["temperature"][::2], plan.draws["seed"] = 1, np.arange(20) + first_seed
        return harness.run(plan).tokens.tolist()

    assert tokens(Shifted(), 0) == tokens(PhiloxGenerator(), 1) != tokens(PhiloxGenerator(), 0)


def test_an_int8_cache_takes_8_and_a_half_bits_a_value(new_worker):
    x = table(np.zeros((2, 64)))
    output = Node(Attention(1, 1, 64, 1.0), (x, x, x), 64, picked=False)
    harness = Harness(new_worker(), output, block_size=16, kv_cache_dtype="int8")
    assert harness.footprint.per_block * 8 == 8.5 * 2 * 64 * 16


def test_a_profile_counts_what_was_read_and_multiplied_since_the_last(new_worker, inputs, weight):
    x, worker = table(np.ones((10, 32))), new_worker()
    x = Node(Linear(Weight.from_array("w", np.ones((64, 32)))), (x,), 64, picked=False)
    x = f.causal_conv(Node(Attention(2, 2, 32, 1.0), (x, x, x), 64, picked=False), weight(64, 4))
    output = f.gated_delta(x, x, x, *[inputs(2)] * 2, GatedDelta(2, 2, 32, 32, *[weight(2)] * 2))
    harness = Harness(worker, output, dtype="float32")
    harness.values([Chunk([1, 2], [1])])
    assert not any(op.seconds for op in worker.profile().ops)
    harness.values([Chunk([3, 4, 5], [1], 2)])
    bandwidth, ops = worker.profile()
    assert {op.name: (op.bytes, op.operations) for op in ops if op.multiply_rate} == {
        "linear 32 to 64": (4 * 32 * 64, 2 * 3 * 32 * 64),
        "attention": (4 * 2 * 5 * 64, 4 * (3 + 4 + 5) * 64),
        "causal_conv": (4 * (4 + 2 * 3) * 64, 2 * 3 * 4 * 64),
        "gated_delta": (2 * 4 * 32 * 64, 7 * 3 * 32 * 64),
    }
    assert bandwidth > 0 and ops[-1].name == "sample" and sum(op.seconds for op in ops) > 0


def test_the_callers_floating_point_mode_is_kept(harness):
    harness.values([Chunk([1, 2], [1])])
    assert (torch.tensor(1e-40) * 2).item() > 0


def test_closing_ends_the_threads(new_worker):
    def native_threads():
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    harness = Harness(new_worker(threads=40), table(np.eye(4)))
    with_pool = native_threads()
    harness.close()
    assert with_pool - native_threads() >= 38  # The last may not have left /proc yet.


@pytest.mark.parametrize(
    ("name", "value"),
    [("CORE_CPU_ISA", "sse9"), ("CORE_CPU_THREADS", "0"), ("CORE_CPU_THREADS", "x")],
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}={value}"):
        options.instruction_set(), options.thread_count()


def test_a_job_schedulers_share_limits_the_threads(monkeypatch):
    monkeypatch.setattr(options, "host_cores", lambda: 8)
    monkeypatch.delenv("CORE_CPU_THREADS", raising=False)
    for share, threads in ("3", 3), ("64", 8), ("", 8):
        monkeypatch.setenv("OMP_NUM_THREADS", share)
        assert options.thread_count() == threads


def test_a_library_that_does_not_load_gives_the_cause_and_the_remedy(tmp_path):
    (tmp_path / "broken.so").write_bytes(b"not a library" * 10)
    with pytest.raises(ImportError, match=r"invalid ELF header.*pip install"):
        native.open_library(str(tmp_path / "broken.so"))
