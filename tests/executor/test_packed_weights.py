"""The torch worker keeps quantised weights small, and computes with exactly their values."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from core.config import EngineConfig
from core.executor.hosted_model import Draft
from core.executor.model_runner import ModelRunner
from core.executor.quantization import prepare_weights
from core.graph import functions as f
from core.plugin import Buckets, Capabilities, Encoding, Graph, Memory, Quantized, Weight
from core.reference import KERNELS, TorchWorker, compact, pack, unpack, unpacking
from core.testing import Chunk, Harness, table
from core.testing.quantized import ENCODINGS, random_quantized
from core.testing.simulated import SimulatedDevice, static_worker
from core.weights.quant.in_memory import quantized_weight
from core.weights.stored import Stored
from core.weights.weight import cut, quantized_bytes
from tests.executor.every_op import LIMITS, weights
from tests.executor.parts import default_parts
from tests.executor.quantized_ops import (
    EXPERTS,
    WIDTH,
    check_against_floats,
    experts_of,
    matrices,
    quantized_ops,
)
from tests.weights.gguf_matrices import KINDS, gguf_matrix

BUCKETS = Buckets(prefill_tokens=(32,), decode_sequences=(1,))


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Of 64 rows, or two experts."""
    for name in "HOST_SLAB", "DEVICE_SLAB":
        monkeypatch.setattr(compact, name, 64 * WIDTH)


def on_host(capabilities=None, **options):
    return TorchWorker(default_parts(), capabilities, **options)


def nbytes(packed):
    return sum(x.numel() * x.element_size() for x in packed.tensors.values())


def logged(caplog, module):
    return [r.getMessage() for r in caplog.records if r.name == f"core.reference.{module}"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", [range(512), range(96, 352), range(64, 160)], ids=str)
def test_gguf_gives_its_librarys_values_in_little_more_room(kind, columns, tmp_path):
    weight, values = gguf_matrix(tmp_path, kind, (40, 512), columns)
    packed = pack([weight])
    np.testing.assert_array_equal(unpack(packed, torch.float32), values)
    if weight.encoding.kind == "gguf":
        assert nbytes(packed) <= (1.07 if len(columns) == 512 else 1.25) * quantized_bytes(weight)
    else:  # No code takes under 4 bits.
        assert 8 * nbytes(packed) / weight.size <= (5.125 if len(columns) == 512 else 7)


@pytest.mark.simulated
@pytest.mark.parametrize("name", [name for name in ENCODINGS if name not in KINDS])
def test_values_are_exact_at_any_width_on_the_host_and_on_a_device(name):
    device, by_row = SimulatedDevice(), replace(ENCODINGS[name], group=0)
    for encoding, columns in (ENCODINGS[name], 384), (ENCODINGS[name], 48), (by_row, 37):
        whole = random_quantized("w", encoding, 30, columns, 0.1)
        stack = [cut(whole, 0, range(start, start + 12)) for start in (0, 12, 24)]  # With padding.
        packed = pack(stack, stack=True)
        expected = torch.from_numpy(np.stack([weight.read() for weight in stack]))
        assert torch.equal(unpack(packed, torch.bfloat16), expected.bfloat16())
        with device.scope():
            index = torch.tensor([2, 0], dtype=torch.int32).to(device.name)
            found = unpack(packed.to(device.name), torch.float32, index).cpu()
        assert torch.equal(found, expected[[2, 0]])


def test_a_nan_in_fp8_spoils_only_its_own_group():
    codes = np.full((2, 32), 56, np.int8)  # The bits of 1.0.
    codes[1, 3] = 127
    numbers = Quantized(codes, np.ones((2, 2), np.float32))
    weight = quantized_weight("w", Encoding("fp8", 8, 16, kind="fp8"), numbers)
    values = unpack(pack([weight]), torch.float32)
    assert values[1, :16].isnan().all() and values.nansum() == 48


@pytest.mark.parametrize("kernels", [{}, {"merged_linear": KERNELS["linear"]}], ids=len)
def test_every_op_runs_on_packed_weights(kernels, caplog):
    worker, output = on_host(kernels=kernels), quantized_ops()
    check_against_floats(worker, output)
    stored = sum(quantized_bytes(w) or 4 * w.size for w in Graph.ending_at(output).weights)
    assert worker.loaded_weight_bytes <= 1.1 * stored and not worker.rejected_kernels
    (message,) = logged(caplog, "quantized_kernels")
    assert "Q5_K" in message and "dequantize=True" in message


@pytest.mark.simulated
def test_a_strict_device_captures_it():
    device = SimulatedDevice(banned_ops=["gather", "sort", "topk"], banned_dtypes=[torch.float64])
    check_against_floats(static_worker(default_parts(), device, BUCKETS))


@pytest.mark.slow
def test_it_compiles_whole_and_the_codes_are_inputs_that_cannot_be_folded():
    torch._dynamo.reset()
    graphs = []

    def compiler(graph, inputs):
        graphs.append(inputs)
        return graph

    def capture(forward, inputs):
        return torch.compile(forward, backend=compiler, fullgraph=True, dynamic=False)

    capabilities = Capabilities(buckets=BUCKETS, max_scored_rows=1, captures_caches=True)
    check_against_floats(on_host(capabilities, capture=capture))
    assert len(graphs) == 2
    for inputs in graphs:
        assert any(x.dtype == torch.uint8 and x.shape == (150, WIDTH // 2) for x in inputs)


def test_a_plugins_own_kernels_get_slabs_with_ops_that_describe_them(caplog):
    seen = set()

    def linear(op, x, weight, bias):
        ops = op if isinstance(op, tuple) else (op,)
        assert np.array_equal(np.concatenate([each.weight.read() for each in ops]), weight)
        seen.add((len(ops), len(weight)))
        return KERNELS["linear"](op, x, weight, bias)

    def experts(op, x, scores, *stacks):
        seen.add((op.name, len(stacks[0]), len(op.up)))
        return KERNELS[op.name](op, x, scores, *stacks)

    kernels = {"linear": linear, "merged_linear": linear}
    worker = on_host(kernels=kernels | dict.fromkeys(["experts", "routed_experts"], experts))
    check_against_floats(worker)
    assert not worker.rejected_kernels
    assert seen >= {(1, 64), (2, 64), (1, 16), ("experts", 1, 1), ("routed_experts", 1, 1)}


def test_batch_invariant_experts_add_up_in_one_order():
    def by_row(op, x, scores, *stacks):
        each = zip(x.split(1), scores.split(1), strict=True)
        return torch.cat([KERNELS["experts"](op, *row, *stacks) for row in each])

    x, matrix, count = table(weights()(9, WIDTH).read()), matrices("int4"), 8
    stacks = (tuple(matrix(*s) for _ in range(count)) for s in [(32,), (32,), (WIDTH, 32)])
    op = replace(experts_of(x, matrix, routed=False).op, chosen=EXPERTS)
    op = replace(op, **dict(zip(["gate", "up", "down"], stacks, strict=True)))
    output = f.experts(x, table(weights(1)(9, count).read()), op)
    worker = on_host(Capabilities(batch_invariant=True), kernels={"experts": by_row})
    with Harness(worker, output, **LIMITS) as harness:
        whole, alone = (harness.values([Chunk(range(n), [1])]) for n in (9, 1))
    np.testing.assert_array_equal(whole[:1], alone)


def test_a_kernel_for_packed_weights_serves_the_encodings_that_it_gets_right(caplog):
    served = []

    def linear(op, x, weight, bias):
        if weight.encoding.name == "IQ4_NL":
            raise NotImplementedError
        served.append(weight.encoding.name)
        wrong = weight.encoding.kind == "fp8"
        return KERNELS["linear"](op, x, unpack(weight, x.dtype) + wrong, bias)

    def experts(op, x, scores, *stacks):
        served.append(op.name)
        return KERNELS[op.name](op, x, scores, *(unpack(w, x.dtype) for w in stacks))

    worker = on_host(kernels={"quantized_linear": linear, "quantized_experts": experts})
    start = worker.start
    worker.start = lambda blocks: served.clear() or start(blocks)  # The trials are over.
    check_against_floats(worker)
    assert set(served) == {"Q5_K", "Q6_K", "experts"}
    assert "fp8 by block" in worker.rejected_kernels["quantized_linear"]
    assert len(logged(caplog, "kernel_checks")) == 1
    (message,) = logged(caplog, "quantized_kernels")
    assert "IQ4_NL, fp8 by block, int4 with zeros, int8 by row," in message


def test_a_kernel_that_writes_to_packed_weights_is_rejected():
    def linear(op, x, weight, bias):
        result = KERNELS["linear"](op, x, unpack(weight, x.dtype), bias)
        weight.codes.zero_()
        return result

    worker = on_host(kernels={"quantized_linear": linear})
    check_against_floats(worker)
    assert "overwrote an input" in worker.rejected_kernels["quantized_linear"]


def test_a_plugin_may_ask_for_floats(caplog):
    worker, output = on_host(Capabilities(declined_ops=frozenset({"unpack"}))), quantized_ops()
    check_against_floats(worker, output)
    assert worker.loaded_weight_bytes == 4 * sum(w.size for w in Graph.ending_at(output).weights)
    assert "cannot keep" in caplog.text


def test_a_worker_that_names_no_encodings_gets_low_bit_gguf_as_floats(tmp_path):
    """Its author was promised at least 4 bits, 16 levels and no row scales."""
    x = table(weights()(4, WIDTH).read())
    for kind in KINDS:
        x = f.linear(x, gguf_matrix(tmp_path, kind, (WIDTH, WIDTH))[0])
    graph = prepare_weights(Graph.ending_at(x), Capabilities(), EngineConfig(model="graph"))
    assert {weight.encoding.name for weight in graph.weights if weight.encoding} == {
        *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4", "Q4_K", "Q5_K", "Q6_K")
    }


def test_a_draft_model_that_is_expanded_is_logged_too(caplog):
    x, floats = table(weights()(50, WIDTH).read()), Capabilities(declined_ops=frozenset({"unpack"}))
    draft = Graph.ending_at(f.linear(x, matrices("int4")(WIDTH)))
    config, beside = EngineConfig(model="graph"), {"new_worker": lambda: on_host(floats)}
    ModelRunner(on_host(floats), Graph.ending_at(x), config, 64, draft=Draft(draft), **beside)
    assert "cannot keep 1 matrices quantised" in caplog.text


@pytest.mark.simulated
@pytest.mark.parametrize("fault", ["raised", "gives wrong values"])
def test_a_device_that_cannot_unpack_gets_floats(fault, caplog, monkeypatch):
    device = SimulatedDevice(banned_dtypes=[torch.uint8] * (fault == "raised"))
    right = unpacking._from_bytes
    monkeypatch.setattr(unpacking, "_from_bytes", lambda x, *rest: right(x & 127, *rest))
    output = f.linear(table(weights()(50, WIDTH).read()), matrices("int4")(70))
    check_against_floats(on_host(Capabilities(device=device.name), scope=device.scope), output)
    (message,) = logged(caplog, "compact")
    assert "int4 in float32" in message and fault in message


def test_only_a_quantised_model_keeps_its_floats_in_16_bits():
    values = weights()(150, WIDTH).read().astype(np.float16)
    stored = Stored(values.tobytes(), 0, "float16", values.shape, (WIDTH, 1))
    embedding, inner = Weight("embedding", "float16", stored), matrices("int4")(WIDTH)
    output = f.linear(f.pick(f.linear(f.embed_tokens(embedding), inner)), embedding)
    check_against_floats(worker := on_host(), output)
    assert worker.loaded_weight_bytes == values.nbytes + quantized_bytes(inner)
    check_against_floats(worker := on_host(), output, dequantize=True)
    assert worker.loaded_weight_bytes == 4 * (values.size + inner.size)


def test_a_model_that_fits_only_with_its_floats_in_16_bits_is_not_refused():
    values = np.ones((8192, WIDTH), np.float16)
    stored = Stored(values.tobytes(), 0, "float16", values.shape, (WIDTH, 1))
    output = f.linear(f.embed_tokens(Weight("embedding", "float16", stored)), matrices("int4")(64))
    room = Memory(total=2 * values.nbytes, free=2 * values.nbytes)
    Harness(on_host(memory=lambda: room), output, blocks=4, **LIMITS).close()
    with pytest.raises(ValueError, match=r"the weights take 8\.1 MiB in float32"):
        Harness(on_host(memory=lambda: room), output, blocks=4, dequantize=True, **LIMITS)


@pytest.mark.parametrize("name", ["fp8 by block", "Q5_K", "IQ4_NL"])
def test_the_footprint_covers_loading_and_a_step(name, monkeypatch):
    monkeypatch.setattr("core.weights.weight.STRIP_ELEMENTS", 64 * WIDTH)
    weight = matrices(name)(2048)
    output = f.linear(table(weights()(4, WIDTH).read()), weight)
    with torch.profiler.profile(profile_memory=True) as profile:
        options = {"max_num_seqs": 1, "max_num_batched_tokens": 1}
        with Harness(on_host(), output, **options) as harness:
            harness.values([Chunk([1], [1])])
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in events))
    assert peak <= harness.footprint.fixed < 0.5 * 4 * weight.size


def test_what_cannot_be_rounded_at_load_is_named(caplog):
    x = f.linear(table(weights()(4, WIDTH).read()), weights()(24, WIDTH))
    output = f.linear(x, Weight.from_array("narrow", np.ones((8, 24))))
    Harness(on_host(), output, quantization="int8").close()
    assert "1 matrices, such as narrow, are not rounded to int8" in caplog.text
