"""What cannot be computed exactly is refused: by its config if that shows it, or else at load."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from core.loader.quantization.methods import read_quantization
from tests.quantized.checkpoints import describe, graph_of, lone_module, opened, quantized, save
from tests.quantized.formats import F8, FORMATS, FP8, gptq_config, modelopt_config

MATRIX = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
AWQ = FORMATS["awq"].config


def compressed(form="pack-quantized", weights=None, **keys):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | (weights or {})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups} | keys


def transformed(location):
    scheme = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return compressed(transform_config={"config_groups": {"u": scheme}})


REFUSED = {
    "act-order": gptq_config(desc_act=True),
    "desc_act=true": gptq_config(dynamic={"+:.*": {"desc_act": True}}),
    "bits=3": gptq_config(bits=3),
    "bits=2": gptq_config(dynamic={".*down_proj": {"bits": 2}}),
    "'marlin'": gptq_config(checkpoint_format="marlin"),
    "is_marlin_format": gptq_config(is_marlin_format=True),
    "pack_dtype='int16'": gptq_config(pack_dtype="int16"),
    "rotation": gptq_config(rotation="hadamard"),
    "adapter": gptq_config(adapter={"name": "lora"}),
    "group_size=0": gptq_config(group_size=0),
    "write 'Desc_Act' as": gptq_config(Desc_Act=True),
    "version='GEMV'": AWQ | {"version": "GEMV"},
    "version='marlin'": AWQ | {"quant_method": "awq_marlin", "version": "marlin"},
    "llm-awq": AWQ | {"backend": "llm-awq"},
    "bits=8": AWQ | {"bits": 8},
    "packing_format='mlx'": {"quant_method": "auto-round", "packing_format": "mlx"},
    "e5m2": FP8 | {"fmt": "e5m2"},
    "weight_scale_semantics": FP8 | {"weight_scale_semantics": "inverse"},
    "weight_block_size": FP8 | {"weight_block_size": [128]},
    "bitsandbytes": {"load_in_4bit": True},
    r"\(hqq\)": {"quant_method": "hqq"},
    "marlin-24": compressed("marlin-24"),
    "format='dense'": compressed("dense"),
    "actorder='group'": compressed(weights={"actorder": "group"}),
    "num_bits=3": compressed(weights={"num_bits": 3}),
    "codebook": compressed(weights={"type": "codebook"}),
    "weights that have offset": compressed(weights={"offset": 1}),
    "fp4 in blocks of 1 x 64": compressed(weights={"type": "float", "group_size": 64}),
    "sparse-24-bitmask": compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "online transform": transformed("input"),
    "W4A16_AWQ": modelopt_config("W4A16_AWQ"),
    "pre_quant_scale": modelopt_config("NVFP4", pre_quant_scale=True),
    "NVFP4_SVD": modelopt_config(
        "MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4_SVD"}}
    ),
}


@pytest.fixture
def no_weights(tiny_folder, tmp_path):
    shutil.copy(tiny_folder / "config.json", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def gptq_folder(tiny_folder, tmp_path_factory):
    return quantized(tiny_folder, tmp_path_factory.mktemp("gptq"), FORMATS["gptq"])[0]


@pytest.mark.parametrize("message", REFUSED)
def test_a_variant_is_named_before_the_weights_are_looked_for(message, no_weights):
    describe(no_weights, REFUSED[message])
    with pytest.raises(ValueError, match=message) as error:
        graph_of(no_weights)
    assert error.match(r"quantised checkpoint \(|is unusable")


@pytest.mark.parametrize(
    "config",
    [
        gptq_config(desc_act=True, static_groups=True, damp_percent=0.1, adapter=None),
        compressed(weights={"actorder": "weight"}, sparsity_config={"format": "dense"}),
        transformed("weight_input"),
    ],
)
def test_settings_that_leave_the_maths_alone(config, no_weights):
    describe(no_weights, config)
    assert [each.block for each in read_quantization(no_weights, {}).schemes] == [(1, 32)]


@pytest.mark.parametrize(
    ("name", "leaf", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "scatters its groups"),
        ("gptq", "qzeros", lambda t: t - 0x11111111, "zeros are all 7"),
        ("gptq", "qzeros", lambda t: t[:, :6], r"qzeros of the shape \[2, 6\]"),
        ("gptq", "qweight", lambda t: t.float(), "qweight in float32"),
        ("gptq", "qweight", lambda t: t[0], r"qweight of the shape \[64\]"),
        ("gptq", "weight", lambda _: MATRIX, "holds both"),
        ("awq", "scales", lambda t: t[:1], "fits none of the config's schemes"),
        ("awq", "qzeros", None, "no tensor m.qzeros"),
        ("fp8-row", "weight_scale", torch.t, "fits none"),
        ("fp8-block", "weight_scale_inv", lambda t: t[:1], "fits none"),
        ("fp8-tensor", "weight", lambda t: t.float().to(torch.float8_e5m2), "F8_E5M2"),
        ("fp8-tensor", "weight", lambda t: t.float(), "has scales, but is stored as float32"),
        ("fp8-tensor", "weight_zero_point", lambda _: torch.ones(()).to(F8), "zero point"),
        ("nvfp4", "weight_scale_2", None, "no tensor m.weight_scale_2"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "weight_scale in uint8"),
    ],
)
def test_tensors_that_disagree_with_the_config(name, leaf, change, message, tmp_path):
    form = FORMATS[name]
    tensors = form.quantize(MATRIX)[1]
    old = tensors.pop(leaf, None)
    lone_module(tmp_path, tensors | ({leaf: change(old)} if change else {}), form.config, form.file)
    with pytest.raises(ValueError, match=message):
        (opened(tmp_path) / "m").weight(*MATRIX.shape)


def test_the_config_and_the_tensors_must_both_be_quantised(gptq_folder, tiny_folder):
    for folder, config, message in [
        (gptq_folder, None, "is quantised.*no quantization_config"),
        (gptq_folder, FP8, "has a qweight"),
        (gptq_folder, AWQ, "In this awq checkpoint"),
        (tiny_folder, AWQ, "none of its tensors is"),
    ]:
        with pytest.raises(ValueError, match=message):
            graph_of(folder, hf_overrides={"quantization_config": config})


@pytest.mark.parametrize(
    ("leaf", "value", "is_spare"),
    [("bias", 0, True), ("bias", 1, False), ("k_scale", 1, True), ("pre_quant_scale", 1, False)],
)
def test_only_what_changes_nothing_may_go_unused(leaf, value, is_spare, gptq_folder, edited):
    folder, name = edited(gptq_folder), f"model.layers.0.self_attn.o_proj.{leaf}"
    save(load_file(gptq_folder / "model.safetensors") | {name: torch.ones(96) * value}, folder)
    if is_spare:
        assert name not in {weight.name for weight in graph_of(folder).weights}
    else:
        with pytest.raises(ValueError, match=leaf):
            graph_of(folder)


def test_the_option_may_only_agree(gptq_folder, tiny_folder):
    for name in "gptq", "gptq_marlin", "moe_wna16":
        assert graph_of(gptq_folder, quantization=name).weights == graph_of(gptq_folder).weights
    with pytest.raises(ValueError, match=r"'awq_marlin'.*is quantised with gptq"):
        graph_of(gptq_folder, quantization="awq_marlin")
    with pytest.raises(ValueError, match=r"'fp8' is for a checkpoint that is stored so.*int8"):
        graph_of(tiny_folder, quantization="fp8")


def test_the_log_says_what_is_not_as_the_config_has_it(tiny_folder, tmp_path, caplog):
    folder, _ = quantized(tiny_folder, tmp_path, FORMATS["fp8-tensor"])
    with caplog.at_level(logging.INFO, "core"):
        graph_of(folder)
        assert caplog.text.count("activations and the KV cache are not used") == 1
        graph_of(folder, load_format="dummy")
        assert "makes floats, not fp8 weights" in caplog.text
