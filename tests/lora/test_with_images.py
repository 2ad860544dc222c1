"""Adapters of models that take images, whose towers have no slots."""

import functools
from types import SimpleNamespace

import pytest

from tests.images.processors import hf_processor, save_processor
from tests.images.test_families import assert_agrees, prompts_of
from tests.images.towers import tiny_tower_model
from tests.lora.adapters import engine, request, write_adapter

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "qwen3_vl"])
def test_a_tower_is_merged_or_else_its_adapter_takes_only_text(family, tmp_path):
    model = tiny_tower_model(family, tmp_path)
    save_processor(family, tmp_path)
    processor, (_, text, pictured) = hf_processor(family, tmp_path), prompts_of(family)
    whole = write_adapter(model, tmp_path / "whole", base=tmp_path)
    assert_agrees(engine(tmp_path / "whole", max_model_len=256), whole, processor, [pictured])

    decoder = write_adapter(model, tmp_path / "decoder", only="_model.layers.")
    llm = engine(tmp_path, enable_lora=True, max_model_len=256)

    def using(name):
        adapter = request(tmp_path / name)
        return SimpleNamespace(generate=functools.partial(llm.generate, lora_request=adapter))

    assert_agrees(using("decoder"), decoder, processor, [pictured])
    assert_agrees(using("whole"), whole, processor, [text])
    with pytest.raises(ValueError, match="so it takes only text"):
        assert_agrees(using("whole"), whole, processor, [pictured])
