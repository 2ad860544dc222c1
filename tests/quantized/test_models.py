"""A quantised checkpoint gives the log-probabilities of its weights expanded in transformers."""

import functools
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from core import LLM
from core.testing import tiny_model
from tests.models.variants import is_known
from tests.quantized.checkpoints import (
    PROJECTIONS,
    SIZES,
    assert_runs_as_expanded,
    graph_of,
    in_core,
    in_transformers,
    quantized,
    save,
)
from tests.quantized.formats import FORMATS, MXFP4, fp8_blocks

pytestmark = pytest.mark.usefixtures("one_torch_thread")
EXPERTS = {"moe_intermediate_size": 64, "head_dim": 16}
LLAMA4 = {"intermediate_size": 64, "intermediate_size_mlp": 64, "head_dim": 16}
CONFIGS = {
    "llama": SIZES | {"tie_word_embeddings": False},
    "phi3": SIZES,
    "gpt2": {"n_inner": 160},
    "mixtral": {"intermediate_size": 64, "num_local_experts": 3},
    "qwen3_moe": EXPERTS,
    "gpt_oss": {"intermediate_size": 64, "head_dim": 16},
    "llama4_text": LLAMA4,
}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """`original(family)` is a folder of floats, and its log-probabilities."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        if not is_known(family, folder):
            return None
        tiny_model(family, folder, **CONFIGS[family])
        return folder, in_transformers(folder)

    return make


def check(case, target, form, **options):
    folder, expanded = quantized(case[0], target, form, **options)
    assert_runs_as_expanded(folder, in_transformers(expanded), case[1])
    return folder


@pytest.mark.parametrize("name", ["gptq-zeros-short-group", "gptq-8-by-row", "fp8-tensor", "nvfp4"])
def test_each_format_with_a_quantised_head_and_a_layer_left_alone(name, original, tmp_path):
    names = rf"^(?!.*\.1\.self_attn\.k_proj).*({PROJECTIONS}|lm_head)"
    folder = check(original("llama"), tmp_path, FORMATS[name], names=names)
    floats = {w.name for w in graph_of(folder).weights if len(w.shape) == 2 and not w.encoding}
    assert {name for name in floats if name.startswith(("model.", "lm_head"))} == {
        "model.embed_tokens.weight",
        "model.layers.1.self_attn.k_proj.weight",
    }


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("phi3", "fp8-block", {}),  # Its blocks lie across the edges of Q, K and V.
        ("mixtral", "awq", {}),
        ("gpt2", "gptq", {"names": r"\.c_\w+\.weight", "transposed": True}),
        slow("phi3", "gptq-v2", {}),
        slow("qwen3_moe", "gptq", {}),
        slow("llama4_text", "fp8-tensor", {"transposed": True}),
        slow("llama4_text", "nvfp4", {"transposed": True}),
    ],
)
def test_fused_projections_experts_and_other_layouts(family, name, options, original, tmp_path):
    check(original(family), tmp_path, FORMATS[name], **options)


def test_gpt_oss_as_transformers_decodes_it(original, tmp_path):
    if not (case := original("gpt_oss")):
        return
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = check(case, tmp_path, MXFP4, names=r"experts\.\w+_proj$", transposed=True)
    packed, floats = (load_file(f / "model.safetensors") for f in (folder, tmp_path / "expanded"))
    for name in floats.keys() - packed.keys():
        parts = packed[f"{name}_blocks"], packed[f"{name}_scales"]
        assert torch.equal(convert_moe_packed_tensors(*parts).float(), floats[name])


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_in_fp8_blocks(transposed, tmp_path):
    """transformers holds them so, and Qwen3-VL's files have them transposed."""
    plain = tmp_path / "plain"
    stacks = tiny_model("qwen3_moe", plain, **EXPERTS).state_dict()
    unquantized = in_transformers(plain)
    turn = (lambda each: each.mT if each.ndim == 3 else each) if transposed else torch.clone
    save({name: turn(each) for name, each in stacks.items()}, plain)
    folder, expanded = quantized(plain, tmp_path, fp8_blocks(48, 32), transposed=transposed)
    save(
        {name: turn(each) for name, each in load_file(expanded / "model.safetensors").items()},
        expanded,
    )
    assert all(w.encoding for w in graph_of(folder).weights if "experts" in w.name)
    assert_runs_as_expanded(folder, in_transformers(expanded), unquantized)


@pytest.mark.slow
def test_on_ranks_in_processes_of_their_own(original, tmp_path):
    folder, _ = quantized(original("mixtral")[0], tmp_path, FORMATS["awq"])
    options = {"device": "cpu", "dtype": "float32", "max_logprobs": -1, "dequantize": True}
    found = in_core(LLM(folder, tensor_parallel_size=2, **options))
    np.testing.assert_allclose(found, in_transformers(tmp_path / "expanded")[:-1], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("mixtral", "gptq", {}),
        ("gpt2", "awq", {"names": r"\.c_\w+\.weight", "transposed": True}),
    ],
)
def test_through_transformers_it_is_expanded(family, name, options, original, tmp_path, caplog):
    folder, expanded = quantized(original(family)[0], tmp_path, FORMATS[name], **options)
    with caplog.at_level(logging.WARNING):
        llm = LLM(folder, device="cpu", model_impl="transformers", max_logprobs=-1)
    np.testing.assert_allclose(in_core(llm), in_transformers(expanded)[:-1], atol=1e-3)
    assert "matrices quantised" in caplog.text
