"""The newer ops, cache groups, and named inputs and outputs."""

import importlib
import re

import numpy as np
import pytest

from core.models import attention, experts, linear, named_input, route
from core.plugin import Attention, Parts, Rank, Route, RoutedExperts, SinkAttention
from core.testing import Chunk, Harness, table
from tests.executor import every_op, hosting
from tests.executor.every_op import TOKENS, WIDTH, WINDOW, weights
from tests.executor.families import check_family, selected
from tests.images import towers
from tests.pooling.cases import check_backend

pytestmark = [pytest.mark.slow, pytest.mark.simulated]


@pytest.fixture
def device(installed):
    with installed("cuda") as device:
        yield device


@pytest.fixture
def replays():
    from gpu_stand_ins.runtime import Graph

    Graph.replays = 0
    return lambda: Graph.replays


def worker():
    parts = importlib.import_module("core_plugin_cuda.parts")
    given = {"attention": parts.CudaAttention(), "generator": parts.CudaGenerator()}
    return parts.CudaWorker(Parts(rank=Rank(), communicator=None, **given))


@pytest.mark.parametrize(
    ("vendor", "family"),
    [
        (vendor, family)
        for vendor, usual in {"cuda": "qwen3_5_text", "rocm": "gpt_oss", "xpu": "lfm2"}.items()
        for family in selected(usual)
    ],
)
def test_a_family_matches_transformers(vendor, family, installed, tmp_path):
    with installed(vendor):
        check_family(family, tmp_path, vendor)


@pytest.mark.parametrize("vendor", ["cuda", "rocm", "xpu"])
def test_pooling_models_match_transformers(vendor, installed, tmp_path):
    with installed(vendor):
        check_backend(tmp_path, vendor)


def test_every_op_with_named_outputs_that_later_steps_do_not_overwrite(device, monkeypatch):
    from core_gpu_kernels import staging

    layouts, lay_out = [], staging._lay_out
    monkeypatch.setattr(staging, "_lay_out", lambda *a: layouts.append(lay_out(*a)) or layouts[-1])
    assert WINDOW in every_op.check_every_op(worker(), overlap=True).windows
    assert None not in layouts, "A step did not fit the staging buffer"


def test_a_short_chunk_is_padded_with_its_tables_and_inputs(device, replays):
    w = weights()
    x = table(w(TOKENS, WIDTH).read()) + named_input("extra", WIDTH)
    steps = [[every_op.chunk(0, 31)], [every_op.chunk(31, 32)], [every_op.chunk(32, 35)]]
    output = attention(x, x, x, Attention(4, 4, 3, 0.5, WINDOW))
    every_op.check_every_op(worker(), output, steps, max_num_seqs=4)
    assert replays()


@pytest.mark.parametrize("case", ["a long context", "a long chunk", "a few tokens"])
def test_no_step_of_a_reference_outgrows_the_measured_peak(case, device, monkeypatch):
    monkeypatch.setattr("core_gpu_kernels.profiling.SLACK", 0)
    rejection = "core.reference.kernel_checks.KernelChecker.rejection_reason"
    monkeypatch.setattr(rejection, lambda *_, **__: "is not wanted")
    w = weights()
    x = table(w(TOKENS, WIDTH).read())
    sinks = attention(x, x, x, SinkAttention(4, 4, 3, 0.5, w(4)))
    up, down = (tuple(w(*shape) for _ in range(8)) for shape in [(999, WIDTH), (WIDTH, 999)])
    routing = route(linear(x, w(8, WIDTH)), Route("softmax", 2, True))
    mixed = experts(x, routing, RoutedExperts(None, up, down, 2, "relu"))
    output, tokens, chunks = {
        "a long context": (sinks, 4, [Chunk([1], range(1, 33), 511)] * 4),
        "a long chunk": (sinks, 256, [Chunk([1] * 256, range(1, 33), 256)]),
        "a few tokens": (mixed, 4, [Chunk([1, 2, 3], [1])]),
    }[case]
    limits = {"context": 512, "max_num_seqs": 4, "max_num_batched_tokens": tokens, "blocks": 32}
    with Harness(worker(), output, dtype="float32", enforce_eager=True, **limits) as harness:
        device.memory.peak = 0
        harness.run(harness.plan(chunks, [0]))
        assert device.memory.peak <= harness.footprint.fixed + 33 * harness.footprint.per_block


def test_a_tower_updates_and_sleep_under_captured_graphs(device, monkeypatch):
    monkeypatch.setattr("core_gpu_kernels.staging.SMALLEST_GAP", 1)
    graph, vision = hosting.decoder(), hosting.tower()
    runner, changes = hosting.start(graph, worker, tower=vision), hosting.moved(graph.weights)
    hosting.assert_encodes(runner, vision.graph)
    assert runner.replace_weights(changes)
    graph, extra = hosting.changed(graph, changes), hosting.PIXELS.reshape(-1, hosting.WIDTH)[:1]
    for inputs in {"extra": extra}, {}:  # Each is a replay of the same graph.
        hosting.assert_as_equations(hosting.logits(runner, [3], **inputs), graph, [3], **inputs)
    runner.sleep()
    assert device.memory.used == 0
    runner.wake_up()
    hosting.assert_as_equations(hosting.logits(runner, [3]), graph, [3])


def test_a_head_that_no_tile_holds_is_refused(device):
    x = table(np.zeros((1, 513)))
    with pytest.raises(ValueError, match=r"heads of size 513.*some from 1 to 512"):
        Harness(worker(), attention(x, x, x, Attention(1, 1, 513, 1.0)))


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_a_decoder_that_takes_images_keeps_our_attention(family, device, tmp_path, caplog):
    model = towers.tiny_tower_model(family, tmp_path)
    tokens, images = towers.prompt_of(family)
    expected = towers.logits_with_images(model, tokens, [image.pixels() for image in images])
    found = towers.logits_of(family, towers.load(tmp_path).vision, worker, max_num_seqs=2)
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=0)
    [slow] = re.findall("slow path, in plain torch: (.*)", caplog.text)
    assert slow in ("pick_mean", "pick_joined")
