"""Checkpoints that compressed-tensors wrote, against its own expansion of them."""

import copy
import shutil

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from core.testing import tiny_model
from tests.frozen.test_frozen import PLUGIN, installed  # noqa: F401
from tests.models.oracle import logprobs_of
from tests.quantized.checkpoints import SIZES, TOKENS, assert_runs_as_expanded, graph_of
from tests.quantized.library import compress
from tests.server.running import Server

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]


def group(target="Linear", **weights):
    return {"targets": [target], "weights": weights}


INT4 = {"num_bits": 4, "group_size": 32}
CASES = {
    "int4": {"g": group(**INT4)},
    "int4-zeros": {"g": group(**INT4, symmetric=False), "table": group("Embedding", **INT4)},
    "int8-zeros": {"g": group(strategy="channel", symmetric=False)},
    "int8-tensor-zeros": {"g": group(symmetric=False)},
    "naive-int4": {"g": group(**INT4, symmetric=False)},
    "fp8-block": {"g": group(type="float", strategy="block", block_structure=[32, 32])},
    "mixed": {"g": group("re:.*mlp.*proj", **INT4), "FP8_DYNAMIC": ["re:.*attn.*proj"]},
    **{name: {name: ["Linear"]} for name in ("W8A8", "FP8", "NVFP4", "MXFP4A16", "MXFP8A16")},
}
THROUGH_THE_ENGINE = "int4-zeros", "W8A8", "mixed", "NVFP4"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.mark.parametrize("name", CASES)
def test_each_scheme(name, model, tmp_path):
    ignore = ["lm_head", "re:.*1.self_attn.k_proj"]
    form = "naive-quantized" if name.startswith("naive") else None
    expanded = compress(model, tmp_path, CASES[name], ignore, form)
    weights = [weight for weight in graph_of(tmp_path).weights if weight.encoding]
    assert len(weights) == 13 + ("table" in CASES[name])
    for weight in weights:  # The library expands FP4 in bfloat16.
        tolerance = 2**-7 if weight.encoding.kind == "fp4" else 1e-6
        np.testing.assert_allclose(weight.read(), expanded[weight.name].float(), rtol=tolerance)
    if name in THROUGH_THE_ENGINE:
        reference = copy.deepcopy(model)
        reference.load_state_dict(expanded)
        expected, unquantized = (logprobs_of(each, TOKENS) for each in (reference, model))
        assert_runs_as_expanded(tmp_path, expected, unquantized, exact=name != "NVFP4")


@pytest.mark.parametrize(
    "groups",
    [{"g": group(num_bits=4, group_size=64, symmetric=False)}, {"FP8_DYNAMIC": ["Linear"]}],
    ids=["W4A16", "FP8"],
)
def test_smollm_is_served(groups, smol_folder, tmp_path, installed):  # noqa: F811
    folder = tmp_path / "model"
    shutil.copytree(smol_folder, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf"))
    compress(AutoModelForCausalLM.from_pretrained(smol_folder), folder, groups)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for device in "cpu", "frozen":
        flags = "--device", device, "--max-model-len", 128, "--max-num-seqs", 1
        with Server(folder, *flags, env={"PYTHONPATH": f"{PLUGIN / 'src'}:{tmp_path}"}) as server:
            reply = server.client.chat.completions.create(
                model=server.model, messages=question, temperature=0, max_tokens=8
            )
        assert reply.choices[0].message.content.startswith("The capital of France is Paris")
