"""After an update under transformers' names, every family and format follows transformers."""

import contextlib
import copy
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from core import LLM, SamplingParams
from core.models import TOWERS
from core.testing.models import randomise, tiny_model
from tests.lora.adapters import write_adapter
from tests.models.oracle import assert_agrees, random_prompts
from tests.models.recent_configs import RECENT
from tests.models.variants import FAMILIES, RECENT_FAMILIES, is_known
from tests.pooling.cases import ENCODERS, save_bytes, save_model, save_word_pieces, token_lists
from tests.weights.gguf_conversion import convert
from tests.weights.test_gguf_families import CASES

OPTIONS = {"dtype": "float32", "max_model_len": 24, "num_gpu_blocks_override": 16}
WITH_TOWERS = [name for name, config in RECENT.items() if "text_config" in config]


def opened(path, **options):
    return contextlib.closing(LLM(path, device="cpu", **OPTIONS | options))


def train(model):
    """Every tensor changes, but for Gemma 4's scalars, which no optimiser sees."""
    scalars = {n: each.clone() for n, each in model.named_buffers() if n.endswith("layer_scalar")}
    randomise(model, seed=1)
    model.load_state_dict(scalars, strict=False)


def check(path, model, tensors=lambda model: model.state_dict(), **options):
    with opened(path, **options) as llm:
        train(model)
        llm.update_weights(tensors(model))
        assert_agrees(llm, model, random_prompts(20), new_tokens=2)


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.clone().contiguous() for name, each in change(load_file(path)).items()}
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(f, marks=pytest.mark.slow) for f in RECENT_FAMILIES)]
)
def test_from_a_checkpoint_and_from_dummy_weights(family, tmp_path):
    if not is_known(family, tmp_path):
        return
    model = tiny_model(family, tmp_path, **FAMILIES.get(family, {}))
    check(tmp_path, model)
    if family != "gemma4_text":  # Its scalars are fixed at load.
        check(tmp_path, model, load_format="dummy")


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TOWERS)
def test_with_towers_under_the_names_of_modules_and_of_files(name, tmp_path):
    from transformers.core_model_loading import revert_weight_conversion

    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(RECENT[name])),
        attn_implementation="eager",
        experts_implementation="eager",
        dtype=torch.float32,
    ).eval()
    randomise(model)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(RECENT[name]))
    check(tmp_path, model)
    check(tmp_path, model, lambda model: revert_weight_conversion(model, model.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_from_a_gguf_file_of_floats(case, tmp_path):
    family, config, architecture, keys, options = CASES[case]
    model = tiny_model(family, tmp_path, **config)
    options = options | {"kinds": ["F32"]}
    check(convert(model, tmp_path / "model.gguf", architecture, keys, **options), model)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neox", "olmoe", "gemma"])
def test_through_transformers(family, tmp_path):
    check(tmp_path, tiny_model(family, tmp_path), lambda model: model.named_parameters())


@pytest.mark.slow
@pytest.mark.parametrize("inner", [13, 30, 60])
def test_stacks_that_are_stored_transposed_even_if_square(inner, tmp_path):
    sizes = {"hidden_size": 60, "moe_intermediate_size": inner}
    model = tiny_model("qwen3_moe", tmp_path, **sizes)
    turned = {n: t.mT if t.ndim == 3 else t for n, t in model.state_dict().items()}
    rewrite(tmp_path, lambda _: turned)
    check(tmp_path, model)


@pytest.mark.parametrize("stored_as", [["wte"], ["lm_head"], ["wte", "lm_head"]])
def test_a_tied_matrix_changes_however_it_is_stored(stored_as, tmp_path):
    """As GPT-2 was published, with no prefix."""
    model = tiny_model("gpt2", tmp_path)
    bare = model.transformer.state_dict()
    table = bare.pop("wte.weight")
    rewrite(tmp_path, lambda _: bare | {f"{name}.weight": table for name in stored_as})
    check(tmp_path, model, lambda model: model.named_parameters())
    check(tmp_path, model)


@pytest.mark.parametrize(
    "family", ["bert", "llama", *(pytest.param(f, marks=pytest.mark.slow) for f in [*ENCODERS][1:])]
)
def test_a_classifier_with_its_head_and_the_weights_that_it_derives(family, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = save_model(family, tmp_path, kind, num_labels=3)
    (save_bytes if family == "modernbert" else save_word_pieces)(tmp_path)
    (tokens,) = token_lists(9)
    with opened(tmp_path, num_gpu_blocks_override=None) as llm:
        train(model)
        llm.update_weights(model.named_parameters())
        (result,) = llm.classify([{"prompt_token_ids": tokens}], use_tqdm=False)
    expected = model(torch.tensor([tokens])).logits[0].softmax(-1)
    np.testing.assert_allclose(result.outputs.probs, expected, atol=1e-4)


@pytest.mark.slow
def test_transformers_takes_no_updates_over_dummy_weights(tmp_path):
    model = tiny_model("gpt_neox", tmp_path)
    with opened(tmp_path, load_format="dummy") as llm, pytest.raises(ValueError, match="dummy"):
        llm.update_weights(model.state_dict())


@pytest.mark.slow
def test_a_value_that_is_part_of_the_graph_is_refused_by_name(tmp_path):
    tiny_model("gemma4_text", tmp_path)
    with opened(tmp_path) as llm:
        for call in llm.update_weights, llm.stage_weights:
            with pytest.raises(ValueError, match=r"layers\.0\.layer_scalar become part"):
                call({"model.layers.0.layer_scalar": torch.tensor([0.25])})


@pytest.mark.slow
@pytest.mark.parametrize("family", TOWERS)
def test_a_tower_changes_too_and_no_image_stays_cached(family, tmp_path):
    from tests.images.processors import PLACEHOLDERS, picture, save_processor
    from tests.images.towers import save_as_published, tiny_tower_model

    def reply(llm):
        prompt = {"prompt": PLACEHOLDERS[family], "multi_modal_data": {"image": picture(40, 30, 0)}}
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)
        return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].logprobs

    model = tiny_tower_model(family, tmp_path)
    save_processor(family, tmp_path)
    save_as_published(model, tmp_path)
    with opened(tmp_path, max_model_len=None) as llm:
        before = reply(llm)
        for tensor in model.parameters():
            tensor += tensor.flip(-1) / 4
        llm.update_weights(model.named_parameters())
        found = reply(llm)
    save_as_published(model, tmp_path)
    with opened(tmp_path, max_model_len=None) as llm:
        assert found == reply(llm) != before


def test_an_adapter_that_was_merged_at_load_stays_in_the_other_tensors(tmp_path):
    base = tiny_model("llama", tmp_path / "base")
    merged = write_adapter(base, tmp_path / "adapter", base=tmp_path / "base")
    name = "model.layers.0.self_attn.q_proj.weight"
    merged.get_parameter(name).data *= -1
    with opened(tmp_path / "adapter") as llm:
        llm.update_weights({name: merged.get_parameter(name)})
        assert_agrees(llm, merged, random_prompts(20), new_tokens=2)
