"""Whose code runs a config, and the message when nobody's can."""

import json
import sys

import pytest
import transformers

from core import LLM, BackendError
from core.loader.hf_config import QUANTISATION_FILES
from tests.models.oracle import assert_agrees, random_prompts
from tests.support import write_plugin

PLUGIN = """
    from core.models.llama import Llama
    from core.plugin import hookimpl

    class Own(Llama):
        attention_bias: bool = False
        mlp_bias: bool = False

    @hookimpl
    def core_model():
        return Own
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    modules = []

    def install(model_type, source, distribution):
        modules.append(write_plugin(tmp_path, model_type, source, distribution))
        points = tmp_path / f"{modules[-1]}-1.0.dist-info/entry_points.txt"
        points.write_text(points.read_text().replace("core.backends", "core.models"))
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def as_type(folder, model_type):
    return LLM(folder, device="cpu", hf_overrides={"model_type": model_type})


def test_a_plugin_s_model_runs_and_a_broken_plugin_harms_only_its_own(install, tiny_folder, caplog):
    install("own", PLUGIN, "sound-model")
    install("other", "import missing_library", "broken-model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    assert_agrees(as_type(tiny_folder, "own"), model, random_prompts(9), new_tokens=2)
    as_type(tiny_folder, "llama")
    assert "broken" not in caplog.text and "slower" not in caplog.text
    with pytest.raises(BackendError, match=r"broken-model 1.0\) failed.*missing_library"):
        as_type(tiny_folder, "other")


def test_plugins_that_give_no_model_or_claim_one_type(install, tiny_folder):
    install("own", "", "first-model")
    with pytest.raises(BackendError, match=r"first-model 1.0\) must have a core_model hook"):
        as_type(tiny_folder, "own")
    install("own", PLUGIN, "second-model")
    with pytest.raises(BackendError, match=r"claimed by both \w+-model 1.0 and \w+-model"):
        as_type(tiny_folder, "own")


IS_OLD = transformers.__version__.startswith("4.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "lama"}, r"'lama' \(did you mean 'llama'\?\).*upgrade transformers"),
        ({"model_type": None}, "names no model_type"),
        ({"model_type": "t5"}, "needs transformers 5 or later" if IS_OLD else "encoder-decoder"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Own"}}, "trust_remote_code=True"),
        ({"partial_rotary_factor": 0.5}, 'try model_impl="transformers"'),
        ({"quantization_config": {"quant_method": "hqq"}}, r"quantised checkpoint \(hqq\)"),
        ({"text_config": {"quantization_config": {"quant_method": "eetq"}}}, r"\(eetq\)"),
        ({"quantization": {"bits": 4}}, r"quantised checkpoint \(MLX\)"),
    ],
    ids=str,
)
def test_a_config_that_nobody_can_run(change, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, device="cpu", hf_overrides=change)


def test_remote_code_that_transformers_has_adopted_is_not_needed(tiny_folder, caplog):
    own = {"auto_map": {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}}
    LLM(tiny_folder, device="cpu", hf_overrides=own)
    assert "slower" not in caplog.text


@pytest.mark.parametrize("name", QUANTISATION_FILES)
def test_quantisation_described_beside_the_config(name, tiny_folder, edited):
    folder = edited(tiny_folder)
    (folder / name).write_text(json.dumps({"bits": 4}))
    message = f"quantised checkpoint .see its {name}"
    if name == "quantize_config.json":  # Only GPTQ writes that one.
        message = "is quantised .gptq., but none of its tensors"
    with pytest.raises(ValueError, match=message):
        LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [("adapter_config.json", "no adapter_model"), ("notes.txt", "no config.json")],
)
def test_a_folder_of_something_else(name, message, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, device="cpu")


def test_safetensors_are_read_when_both_formats_are_there(tiny_folder, edited):
    folder = edited(tiny_folder)
    (folder / "pytorch_model.bin").write_text("not read")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    assert_agrees(LLM(folder, device="cpu"), model, random_prompts(9), new_tokens=2)
