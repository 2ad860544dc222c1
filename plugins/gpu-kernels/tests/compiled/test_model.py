"""A whole model on the simulated device, with graphs, Hopper's tiles and compiled kernels."""

import contextlib

import pytest
import torch

from core import LLM, SamplingParams
from core.testing import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.compiled]

PROMPTS = [[5, 6, 7], list(range(10, 50)), [9]]
LIMITS = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32}


def test_a_llama_in_bfloat16_scores_as_transformers_does(gpu, installed, tmp_path):
    from gpu_stand_ins.runtime import Graph

    model = tiny_model("llama", tmp_path, num_hidden_layers=2)
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=4, ignore_eos=True, logprobs=3)
    options = {"device": "cuda", "dtype": "bfloat16", "skip_tokenizer_init": True} | LIMITS
    gpu.errors.clear()
    with installed("cuda"), contextlib.closing(LLM(tmp_path, **options)) as llm:
        loaded, replays = gpu.launches.copy(), Graph.replays
        results = llm.generate(PROMPTS, params, use_tqdm=False)
    assert gpu.errors == []
    assert Graph.replays > replays
    assert (gpu.launches - loaded)["_attend"] >= 2 * params.max_tokens

    for prompt, result in zip(PROMPTS, results, strict=True):
        [output] = result.outputs
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0]
        rows = logits[len(prompt) - 1 :].log_softmax(1)
        for expected, found in zip(rows, output.logprobs, strict=True):
            scores = torch.tensor([each.logprob for each in found.values()])
            torch.testing.assert_close(scores, expected[list(found)], rtol=0, atol=0.1)
