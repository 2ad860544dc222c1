"""Each tower and its decoder against transformers, as graphs on a worker."""

import functools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from core.executor.discovery import find_plugin
from core.models import TOWERS
from core.plugin import Buckets
from core.reference import TorchWorker
from core.testing import Chunk, Harness
from core.testing.simulated import SimulatedDevice, static_worker
from tests.executor.parts import default_parts
from tests.images.towers import (
    BLOCKS,
    CONFIGS,
    CONTEXT,
    load,
    logits_of,
    logits_with_images,
    prompt_of,
    save_as_published,
    tiny_tower_model,
)
from tests.quantized.checkpoints import quantized
from tests.quantized.formats import FORMATS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]
every_family = pytest.mark.parametrize("family", TOWERS)

SECTIONS = {"type": "mrope", "mrope_section": [2, 3, 3]}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        model, (tokens, images) = tiny_tower_model(family, folder), prompt_of(family)
        logits = logits_with_images(model, tokens, [image.pixels() for image in images])
        return SimpleNamespace(folder=folder, model=model, logits=logits, info=load(folder))

    return save


def torch_worker():
    return TorchWorker(default_parts())


def cpu_worker():
    plugin = find_plugin("cpu")
    return plugin.start(plugin.load())


@every_family
@pytest.mark.parametrize("worker", [torch_worker, cpu_worker])
def test_two_images_give_the_logits_of_transformers(family, worker, saved):
    case = saved(family)
    found = logits_of(family, case.info.vision, worker)
    np.testing.assert_allclose(found, case.logits, atol=2e-4, rtol=0)


@every_family
def test_a_published_checkpoint_is_read_alike(family, saved, tmp_path):
    case = saved(family)
    save_as_published(case.model, tmp_path)
    found = logits_of(family, load(tmp_path).vision, torch_worker)
    np.testing.assert_allclose(found, case.logits, atol=2e-4, rtol=0)


def assert_as_transformers(family, model, vision):
    tokens, images = prompt_of(family)
    expected = logits_with_images(model, tokens, [image.pixels() for image in images])
    for worker, tolerance in (torch_worker, 2e-4), (cpu_worker, 1e-3):
        found = logits_of(family, vision, worker, dtype="float32")
        np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def in_transformers(folder):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("family", "form", "names"),
    [
        ("qwen2_5_vl", "awq", r"layers\..*_proj.weight"),
        ("qwen3_vl", "fp8-block", r"(_proj|qkv|attn.proj|fc\d).weight"),
        ("mistral3", "fp8-row", r"(_proj|merging_layer|linear_\d).weight"),
        ("gemma3", "gptq", r"(_proj|fc\d).weight"),
    ],
)
def test_a_quantised_checkpoint_with_its_tower_left_out_or_not(family, form, names, tmp_path):
    config, sizes = CONFIGS[family], {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    changes = {"vision_config": config["vision_config"] | sizes | {"out_hidden_size": 64}}
    if "text_config" in config:
        changes["text_config"] = config["text_config"] | sizes | {"head_dim": 16}
    else:
        changes |= {"hidden_size": 64, "intermediate_size": 96, "rope_scaling": SECTIONS}
    tiny_tower_model(family, tmp_path / "floats", **changes)
    packed, expanded = quantized(tmp_path / "floats", tmp_path, FORMATS[form], names)
    vision = load(packed).vision
    assert any(weight.encoding for weight in vision.decoder.weights)
    assert any(weight.encoding for weight in vision.tower.weights) == (form != "awq")
    assert_as_transformers(family, in_transformers(expanded), vision)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2_5_vl", {"rope_scaling": YARN | {"mrope_section": [3, 2, 1]}, "rope_theta": 30.0}),
        ("qwen2_5_vl", {"vision_config": {"fullatt_block_indexes": [0, 1, 2]}}),
        ("mistral3", {"vision_feature_layer": [-2], "projector_hidden_act": "relu"}),
    ],
)
def test_overrides_reach_the_tower_and_mrope(family, overrides, saved, tmp_path):
    save_as_published(saved(family).model, tmp_path)
    vision = load(tmp_path, hf_overrides=overrides).vision
    tower = CONFIGS[family]["vision_config"] | overrides.get("vision_config", {})
    config = CONFIGS[family] | overrides | {"model_type": family, "vision_config": tower}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_as_transformers(family, in_transformers(tmp_path), vision)


@pytest.mark.simulated
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_with_static_shapes(family, saved):
    """These have every op between them."""
    sizes = {"prefill_context": (64,), "decode_sequences": (2,), "decode_context": (64,)}

    def worker():
        banned = {"banned_ops": ["gather", "sort", "topk"], "banned_dtypes": [torch.float64]}
        buckets = Buckets(prefill_tokens=(64,), **sizes)
        return static_worker(default_parts(), SimulatedDevice(**banned), buckets)

    case = saved(family)
    found = logits_of(family, case.info.vision, worker)
    np.testing.assert_allclose(found, case.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_on_the_cpu_text_has_the_bits_of_the_text_graph(family, saved):
    info, found = saved(family).info, []
    for graph in info.graph, info.vision.decoder:
        with Harness(cpu_worker(), graph.output, context=CONTEXT, block_size=16) as harness:
            found.append(harness.values([Chunk(range(3, 40), BLOCKS)]))
    np.testing.assert_array_equal(*found)


def test_offsets_keep_their_value_in_bfloat16(saved):
    """Moving all positions alike changes no score. bfloat16 would make these offsets unequal."""
    decoder = saved("qwen2_5_vl").info.vision.decoder
    offsets = np.arange(20, dtype=np.float32)[:, None].repeat(3, 1) % 5
    with Harness(torch_worker(), decoder.output, block_size=16, dtype="bfloat16") as harness:
        plan = replace(harness.plan([Chunk(range(3, 23), BLOCKS)]), return_logits=True)
        near, far, plain = (
            harness.run(replace(plan, inputs={"rope_offsets": each})).logits
            for each in (offsets, offsets - 3001, 0 * offsets)
        )
    assert abs(far - near).mean() < abs(plain - near).mean() / 10


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "mistral3"])
def test_dummy_weights_give_finite_logits(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))
    vision = load(tmp_path, load_format="dummy").vision
    assert np.isfinite(logits_of(family, vision, torch_worker)).all()


@pytest.mark.parametrize(
    ("family", "dropped", "reason"),
    [
        ("gemma3", "vision_tower", "no weights for the vision tower"),
        ("qwen2_5_vl", "visual", "no weights for the vision tower"),
        ("mistral3", "multi_modal_projector", "no tensor multi_modal_projector.norm.weight"),
    ],
)
def test_without_its_tower_a_checkpoint_takes_text(family, dropped, reason, saved, tmp_path):
    model, tokens = saved(family).model, list(range(3, 30))
    save_as_published(model, tmp_path, lambda name: not name.startswith(dropped))
    info = load(tmp_path)
    assert info.vision is None
    assert reason in info.images_refusal
    with Harness(torch_worker(), info.graph.output, block_size=16) as harness:
        found = harness.values([Chunk(tokens, BLOCKS)])
    np.testing.assert_allclose(found, logits_with_images(model, tokens, []), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("idefics3", {"num_hidden_layers": 1}, "more of model.vision_model.encoder.layers"),
        ("idefics3", {"image_size": 20}, "5 patches a side cannot form groups of 2"),
        ("qwen3_vl", {"hidden_act": "tanh"}, "hidden_act"),
        ("qwen2_5_vl", {"window_size": 7}, "window_size"),
        ("mistral3", {"num_attention_heads": 3}, "3 unequal heads"),
    ],
)
def test_a_tower_that_cannot_run_is_named(family, change, reason, saved, edited):
    tower = CONFIGS[family]["vision_config"] | change
    info = load(edited(saved(family).folder, config={"vision_config": tower}))
    assert info.vision is None
    assert reason in info.images_refusal


@pytest.mark.parametrize(
    ("length", "kwargs", "tokens"),
    [
        (64, None, 64),
        (50_000, None, 16_384),
        (50_000, {"max_pixels": 64 * 100}, 4096),
        (50_000, {"max_pixels": 64 * 20_000}, 20_000),
        (50_000, {"size": {"shortest_edge": 64, "longest_edge": 64 * 5000}}, 5000),
    ],
)
def test_an_image_of_any_size_has_a_stated_limit(length, kwargs, tokens, saved):
    longer = {"max_model_len": length, "hf_overrides": {"max_position_embeddings": 1 << 16}}
    vision = load(saved("qwen2_vl").folder, mm_processor_kwargs=kwargs, **longer).vision

    def count(tokens):
        values = np.broadcast_to(np.float32(0), (4 * tokens, 96))
        grid = np.array([[1, 2, 2 * tokens]])
        return vision.count_tokens({"pixel_values": values, "image_grid_thw": grid})

    assert count(tokens) == tokens
    with pytest.raises(ValueError, match=f"beyond the limit of {tokens:,}"):
        count(tokens + 1)


@pytest.mark.parametrize(
    ("family", "shape"),
    [("gemma3", (1, 3, 32, 32)), ("idefics3", (1, 2, 1, 24, 24)), ("mistral3", (1, 3, 12, 16))],
)
def test_pixels_that_do_not_fit_the_tower_are_refused(family, shape, saved):
    with pytest.raises(ValueError, match="correct mm_processor_kwargs"):
        saved(family).info.vision.tiles({"pixel_values": np.zeros(shape, np.float32)})
