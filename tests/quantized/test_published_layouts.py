"""What published checkpoints do that their format's description does not tell."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from core import LLM
from core.testing import tiny_model
from tests.models.variants import is_known
from tests.quantized.checkpoints import (
    describe,
    graph_of,
    in_core,
    in_transformers,
    lone_module,
    on_torch,
    opened,
    quantized,
    save,
)
from tests.quantized.formats import FORMATS, fp8_blocks, gptq, gptq_config, modelopt_config, words

pytestmark = pytest.mark.usefixtures("one_torch_thread")
MATRIX = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def assert_agrees(folder, expanded):
    expected = in_transformers(expanded)[2:]
    np.testing.assert_allclose(on_torch(graph_of(folder), 2), expected, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("form", "less"), [("gptq", 0), ("gptq_v2", 1)])
def test_symmetric_zeros_may_be_in_the_other_format(form, less, bits, tmp_path):
    """As in Qwen3.5's GPTQ checkpoints."""
    values, tensors = gptq(MATRIX, bits, symmetric=True, less=less)
    lone_module(tmp_path, tensors, gptq_config(bits=bits, sym=True, checkpoint_format=form))
    weight = (opened(tmp_path) / "m").weight(64, 64)
    assert np.array_equal(weight.read(), values)
    assert not weight.encoding.has_zeros


@pytest.mark.slow
def test_awq_may_divide_an_activation_by_scales(tmp_path):
    """AutoAWQ does so in an MLP that has no gate, and multiplies the next matrix's columns."""
    original = tmp_path / "original"
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tiny_model("starcoder2", original, vocab_size=333, **sizes, **heads)
    folder, expanded = quantized(original, tmp_path, FORMATS["awq"], r"(_proj|c_fc)\.weight")
    mlp, scales = "model.layers.0.mlp", torch.linspace(0.3, 3, 96).half()
    packed, floats = tensors_of(folder), tensors_of(expanded)
    floats[f"{mlp}.c_proj.weight"] /= scales
    save(floats, expanded)
    save(packed | {f"{mlp}.act.scales": scales}, folder)
    found = in_core(LLM(folder, device="cpu", dtype="float32", max_logprobs=-1, max_model_len=32))
    np.testing.assert_allclose(found, in_transformers(expanded)[:-1], atol=1e-3)

    save(packed | {f"{mlp}.act.scales": scales[:80]}, folder)
    with pytest.raises(ValueError, match=r"mlp\.act has scales"):
        graph_of(folder)


def test_a_part_that_is_not_read_may_have_any_format(tmp_path):
    """Quantisers leave a tower or an MTP layer as they found it, and out of their config."""
    original = tmp_path / "original"
    if not is_known("deepseek_v3", tmp_path):
        return
    layers = tiny_model("deepseek_v3", original).config.num_hidden_layers
    folder, expanded = quantized(original, tmp_path, FORMATS["nvfp4"], r"o_proj\.weight")
    packed, blocks = tensors_of(folder), fp8_blocks(32, 32).quantize(MATRIX)[1]
    for module in f"model.layers.{layers}.eh_proj", "model.visual.proj":
        packed |= {f"{module}.{leaf}": each for leaf, each in blocks.items()}
    save(packed, folder)
    assert_agrees(folder, expanded)


def test_modelopt_has_two_names_for_fp8_in_blocks(tmp_path):
    values, tensors = fp8_blocks(128, 128).quantize(MATRIX.repeat(3, 3))
    layers = {"m": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}
    config = modelopt_config("MIXED_PRECISION", quantized_layers=layers)
    lone_module(tmp_path, tensors, config, "hf_quant_config.json")
    assert np.array_equal((opened(tmp_path) / "m").weight(192, 192).read(), values)


def one_by_one(tensors, gate_up, down, experts):
    """Each expert's matrices apart, as quantisers have them."""
    apart = {}
    for name, each in tensors.items():
        if name.endswith(gate_up):
            parts = zip(("gate_proj", "up_proj"), each.chunk(2, 1), strict=True)
            stem = name.removesuffix(gate_up)
        elif name.endswith(down):
            parts, stem = [("down_proj", each)], name.removesuffix(down)
        else:
            apart[name] = each
            continue
        for leaf, stack in parts:
            apart |= {f"{stem}{experts}.{i}.{leaf}.weight": m for i, m in enumerate(stack)}
    return apart


def renamed_as_gated(tensors):
    names = {"1": "gate_proj", "3": "up_proj", "2": "down_proj"}
    return {re.sub(r"w([123])", lambda m: names[m[1]], n): each for n, each in tensors.items()}


GRANITE = "moe.input_linear.weight", "moe.output_linear.weight"
APART = {
    "gemma4_text": lambda t: one_by_one(
        t, "experts.gate_up_proj", "experts.down_proj", "moe.experts"
    ),
    "granitemoehybrid": lambda t: one_by_one(t, *GRANITE, "moe.experts"),
    "mixtral": renamed_as_gated,
}


@pytest.mark.parametrize("family", APART)
def test_experts_under_the_names_that_quantisers_give_them(family, tmp_path):
    if not is_known(family, tmp_path):
        return
    tiny_model(family, tmp_path)
    expected = in_transformers(tmp_path)[2:]
    save(apart := APART[family](tensors_of(tmp_path)), tmp_path)
    assert any(name.endswith("experts.0.gate_proj.weight") for name in apart)
    np.testing.assert_allclose(on_torch(graph_of(tmp_path), 1), expected, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_stacks_of_experts_have_no_shape(bits, tmp_path):
    original = tmp_path / "original"
    if not is_known("gemma4_text", tmp_path):
        return
    tiny_model("gemma4_text", original, moe_intermediate_size=64)
    folder, expanded = quantized(original, tmp_path, FORMATS["gptq"], names="^$")
    packed, floats, half = tensors_of(folder), tensors_of(expanded), 1 << bits - 1
    for name in [name for name in packed if name.endswith("_proj")]:
        groups = packed.pop(name).unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True) / (half - 1)
        codes = (groups / scales).round()
        floats[name] = (codes * scales).flatten(-2)
        packed[f"{name}_packed"] = words(codes.flatten(-2) + half, bits)
        packed[f"{name}_scale"] = scales[..., 0]
    save(packed, folder)
    save(floats, expanded)
    schemes = {str(n): {"weights": {"num_bits": n, "group_size": 32}} for n in (4, 8)}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    describe(folder, config | {"config_groups": schemes})
    assert_agrees(folder, expanded)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("awq", {"quant_method": "awq_marlin"}),
        ("gptq-v2", {"quant_method": "gptq_marlin"}),
        ("auto-round", {"packing_format": "auto_round:gptq"}),  # As transformers saves it.
        ("awq", {"quant_method": "auto-round", "packing_format": "auto_round:awq"}),
    ],
)
def test_other_spellings_of_a_method(name, keys, tmp_path):
    values, tensors = FORMATS[name].quantize(MATRIX)
    lone_module(tmp_path, tensors, FORMATS[name].config | keys)
    assert np.array_equal((opened(tmp_path) / "m").weight(64, 64).read(), values)
