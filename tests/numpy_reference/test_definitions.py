"""The numpy definitions, and the plugin that is generated on them, against transformers."""

import math
import re
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

from core import LLM
from core.executor.discovery import find_plugin, open_device
from core.graph import functions as f
from core.graph import ops
from core.models import TOWERS, apply
from core.numpy_reference import DEFINITIONS, NUMPY_OPS, NumpyWorker, attention
from core.plugin import Graph, Op, Parts, PhiloxGenerator, Rank
from core.testing import Chunk, Harness, table, tiny_model
from tests.executor.every_op import check_after_an_overflow, check_every_op, weights
from tests.images import towers
from tests.lora.adapters import assert_matches, engine, request, scored, write_adapter
from tests.models.oracle import assert_agrees, random_prompts
from tests.models.variants import FAMILIES, RECENT_FAMILIES, is_known
from tests.pooling.cases import check_backend
from tests.support import ROOT, run_python

QUICK = ["qwen3_next", "gpt_oss", "deepseek_v3", "nemotron_h", "gemma2"]
"""Between them: both scans, experts, sinks, windows, soft caps and latent attention."""


def worker(**options):
    parts = Parts(rank=Rank(), attention=None, generator=PhiloxGenerator(), communicator=None)
    return NumpyWorker(parts, **options)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK else pytest.mark.slow)
        for family in [*FAMILIES, *RECENT_FAMILIES]
    ],
)
def test_a_family_gives_the_logprobs_of_transformers(family, generated, tmp_path):
    if not is_known(family, tmp_path):
        return
    model = tiny_model(family, tmp_path, **FAMILIES.get(family, {}))
    limits = {"max_model_len": 64, "max_num_batched_tokens": 40, "num_gpu_blocks_override": 16}
    llm = LLM(tmp_path, device=generated, **limits)
    assert_agrees(llm, model, random_prompts(53, 26), new_tokens=4, tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("one_torch_thread")
@pytest.mark.parametrize("family", TOWERS)
def test_images_give_the_logits_of_transformers(family, tmp_path):
    model, (tokens, images) = towers.tiny_tower_model(family, tmp_path), towers.prompt_of(family)
    expected = towers.logits_with_images(model, tokens, [image.pixels() for image in images])
    found = towers.logits_of(family, towers.load(tmp_path).vision, worker)
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=0)


def test_encoders_and_pooling(generated, tmp_path):
    check_backend(tmp_path, generated)


def test_requests_of_one_step_use_different_adapters(generated, tmp_path):
    model = tiny_model("llama", tmp_path / "model")
    a, b = (write_adapter(model, tmp_path / name, seed) for seed, name in enumerate("ab"))
    llm = engine(tmp_path / "model", generated, enable_lora=True, max_loras=2)
    first, second = (request(tmp_path / name, name) for name in "ab")
    assert_matches(scored(llm, [first, None, second, first]), [a, model, b, a])


@pytest.mark.parametrize("tiles", [(128, 1 << 20), (5, 100)])
def test_the_worker_agrees_with_torchs_in_tiles_of_any_size(tiles, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", tiles[0])
    monkeypatch.setattr(attention, "TILE_VALUES", tiles[1])
    check_every_op(worker())
    check_after_an_overflow(worker())


def test_gelu_is_that_of_the_error_function():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    expected = [0.5 * each * math.erfc(-each / math.sqrt(2)) for each in x.tolist()]
    found = DEFINITIONS["gelu"](ops.Activation("gelu"), x)
    np.testing.assert_allclose(found, expected, atol=5e-7, rtol=3e-7)


@dataclass(frozen=True)
class Clip(Op):
    name = "clip"


@dataclass(frozen=True)
class Square(Op):
    name = "square"

    def decompose(self, x):
        return x * x


def test_a_model_plugins_op_needs_a_kernel_or_a_decomposition():
    x, step = table(np.array([[0.5, -3]])), [Chunk([0], [1])]
    with Harness(worker(), apply(Square(), x)) as harness:
        assert harness.values(step).tolist() == [[0.25, 9]]
    with Harness(
        worker(kernels={"clip": lambda op, x: x.clip(-1, 1)}), apply(Clip(), x)
    ) as harness:
        assert harness.values(step).tolist() == [[0.5, -1]]
    with pytest.raises(ValueError, match="This model needs clip"):
        Harness(worker(), apply(Clip(), x))


def _latent(x, w):
    op = ops.LatentAttention(8, 8, 0.1, w(512, 512), w(512, 512))
    return f.latent_attention(x, f.linear(x, w(64, 512)), x, f.linear(x, w(8, 512)), op)


def _delta(x, w):
    gates = f.linear(x, w(8, 512))
    return f.gated_delta(x, x, x, gates, gates, ops.GatedDelta(8, 8, 64, 64, w(8), w(8)))


def _experts(x, w):
    matrices = [(w(*shape), w(*shape)) for shape in ((1024, 512), (1024, 512), (512, 1024))]
    return f.experts(x, f.linear(x, w(2, 512)), ops.Experts(*matrices, 2, True, "gelu"))


LAYERS = {
    "attention": lambda x, w: f.attention(x, x, x, ops.Attention(8, 8, 64, 0.1)),
    "sinks": lambda x, w: f.attention(x, x, x, ops.SinkAttention(8, 8, 64, 0.1, w(8))),
    "latent": _latent,
    "delta": _delta,
    "experts": _experts,
    "gelu": lambda x, w: f.activate(f.linear(x, w(4096, 512)), "gelu"),
    "logits": lambda x, w: f.soft_cap(f.linear(f.pick(x), w(8192, 512)), 30.0),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_the_footprint_covers_the_largest_step(layer, generated):
    w, plugin = weights(), find_plugin(generated)
    output = LAYERS[layer](table(w(4, 512).read()), w)
    limits = {"context": 4096, "blocks": 2048, "max_num_batched_tokens": 256, "max_num_seqs": 1}
    with Harness(plugin.start(plugin.load()), output, **limits) as harness:
        step = [Chunk([1] * 256, range(1, 257), 4096 - 256)]
        tracemalloc.start()
        try:
            harness.values(step)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    held = 4 * sum(weight.size for weight in Graph.ending_at(output).weights)
    assert peak <= harness.footprint.fixed - held <= 3 * peak + (40 << 20)


def test_the_manual_lists_how_each_op_runs():
    page = (ROOT / "docs/backends-without-torch.md").read_text()
    rows = re.findall(r"^\| (.*?) \| (.*?) \|$", page.partition("## Ops")[2], re.MULTILINE)
    listed = {way: set(re.findall(r"`(\w+)`", names)) for way, names in rows}
    kinds = [getattr(ops, name) for name in ops.__all__]
    assert not [kind for kind in kinds if getattr(kind, "decompose", None)]
    assert not listed["A decomposition"] & ops.OPS
    assert listed["A numpy definition"] == DEFINITIONS.keys()
    assert listed["`NumpyNodes` itself"] == NUMPY_OPS - DEFINITIONS.keys()
    assert listed["Only with torch"] & ops.OPS == ops.OPS - NUMPY_OPS == {"transformers"}


def test_a_generated_plugin_is_not_the_automatic_choice(generated):
    name, chosen = open_device("auto")
    chosen.close()
    assert name == "cpu"


def test_the_plugin_api_loads_neither_the_definitions_nor_torch():
    code = """import sys
from core.plugin import sample
assert "core.numpy_reference" not in sys.modules
import core.numpy_reference
assert not {"torch", "transformers"} & sys.modules.keys()"""
    assert run_python("-c", code).stderr == ""
