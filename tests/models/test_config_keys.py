"""A config key in the wrong letter case is refused, and not ignored in favour of a default."""

import json

import pytest

from core import LLM
from core.loader import hf_config


@pytest.mark.parametrize(
    ("file", "keys", "wrong"),
    [
        ("config", {"Rope_Theta": 5.0}, "Rope_Theta"),
        ("config", {"RMS_NORM_EPS": 0.5}, "RMS_NORM_EPS"),
        ("config", {"sliding_window ": 5}, "sliding_window "),
        ("config", {"Model_Type": "llama"}, "Model_Type"),
        ("config", {"text_config": {"Head_Dim": 8}}, "Head_Dim"),
        ("generation_config", {"Temperature": 0.25}, "Temperature"),
        ("generation_config", {"EOS_token_id": 7}, "EOS_token_id"),
    ],
)
def test_a_known_key_in_another_case_is_named(file, keys, wrong, tiny_folder, edited):
    message = rf"/{file}\.json has the key '{wrong}'.*write '{wrong.strip().lower()}'"
    with pytest.raises(ValueError, match=message):
        LLM(edited(tiny_folder, **{file: keys}), device="cpu")


def test_other_keys_and_label_maps_are_left_alone(tiny_folder, edited):
    keys = {"Trained_By": "Someone", "label2id": {"DTYPE": 0, "Dtype": 1}}
    folder = edited(tiny_folder, config=keys)
    assert hf_config.read_config(folder) == json.loads((folder / "config.json").read_bytes())
