import functools

import pytest
from tokenizers import AddedToken

from core.loader.tokenizer import Tokenizer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]


@pytest.fixture(scope="session")
def tokenizers(smol_folder):
    """SmolLM2's tokenizer, with the markers as "text", or as "added" or "special" tokens.

    "inline" is "special" with the tokens of Mistral's later models.
    """

    @functools.cache
    def load(kind):
        hf_tokenizer = Tokenizer.load(smol_folder).hf_tokenizer
        markers = {"text": [], "inline": [*MARKERS, "[ARGS]", "[CALL_ID]"]}.get(kind, MARKERS)
        hf_tokenizer.add_tokens(
            [AddedToken(text, special=kind != "added", normalized=False) for text in markers],
            special_tokens=kind != "added",
        )
        if kind == "added":
            hf_tokenizer.add_tokens([AddedToken("<box>", special=False, normalized=False)])
        return Tokenizer(hf_tokenizer)

    return load
