"""A model that transformers runs has the plugin's attention, and so its quantised cache."""

import pytest

from core import LLM
from tests.executor.test_fp8_cache import check_against_transformers


def test_it_holds_fp8_where_the_plugin_declares_it(tiny_folder, tmp_path, monkeypatch):
    check_against_transformers(tiny_folder, tmp_path, monkeypatch, model_impl="transformers")


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_plain_torch_in_place_of_a_native_worker_refuses(name, tiny_folder):
    with pytest.raises(ValueError, match=r"plain torch.*leave out kv_cache_dtype"):
        LLM(tiny_folder, device="cpu", model_impl="transformers", kv_cache_dtype=name)
