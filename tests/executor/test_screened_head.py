"""On the CPU, screening the head of a model in floats changes no token."""

import pytest

from core import LLM, SamplingParams


@pytest.mark.parametrize(("dtype", "is_screened"), [("bfloat16", True), ("float32", False)])
def test_only_where_compression_makes_room(smol_folder, dtype, is_screened):
    llm = LLM(smol_folder, device="cpu", dtype=dtype, max_model_len=64)
    names = llm._engine.runner.worker._names
    assert any(name.startswith("screened") for name in names) == is_screened

    def tokens(logprobs):  # Logprobs take the whole head.
        params = SamplingParams(temperature=0, max_tokens=12, logprobs=logprobs)
        return llm.generate("Once upon a time", params, use_tqdm=False)[0].outputs[0].token_ids

    assert tokens(None) == tokens(0)
