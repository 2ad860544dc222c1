"""The models, prompts and comparisons that the tests of both executors share."""

import pytest

from core import LLM, SamplingParams
from tests.parallel.plugins import TRIGGER

LLAMA = {"num_hidden_layers": 3, "num_key_value_heads": 2}
MODELS = {
    "opt": ("opt", {"num_hidden_layers": 3}),
    "llama-8-2": ("llama", {**LLAMA, "hidden_size": 128, "num_attention_heads": 8}),
    "llama-14-2": ("llama", {**LLAMA, "hidden_size": 112, "num_attention_heads": 14}),
}
SPLITS = [
    (model, tensor, stages)
    for model in MODELS
    for tensor, stages in [(2, 1), (4, 1), (1, 2), (2, 2)]
    if (model, tensor) != ("llama-14-2", 4)
]

# The long prompts are cut into micro-batches, and the last shares blocks with the one before it.
PROMPTS = [[5], [9, 8, 7], list(range(3, 90)), list(range(200, 270)), [*range(200, 266), 4]]
TEXTS = ["The capital of France is", "A B C D E F G H", "Once upon a time, " * 20]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SEEDED = SamplingParams(
    seed=5, top_p=0.9, repetition_penalty=1.2, max_tokens=8, ignore_eos=True, prompt_logprobs=1
)


def split(folder, tensor=2, stages=1, device="quick", **options):
    options |= {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    return LLM(folder, device=device, dtype="float32", **options)


def tokens(llm, prompts=PROMPTS, params=GREEDY):
    return [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)]


def answers(llm, prompts=PROMPTS):
    """Greedy tokens, seeded tokens, and the log-probabilities of the prompts."""
    seeded = llm.generate(prompts, SEEDED, use_tqdm=False)
    scores = [
        entry[token].logprob
        for each in seeded
        for token, entry in zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True)
    ]
    return tokens(llm, prompts), [each.outputs[0].token_ids for each in seeded], scores


def assert_same_answers(llm, alone, prompts=PROMPTS):
    try:
        *found, scores = answers(llm, prompts)
    finally:
        llm.close()
    *wanted, wanted_scores = answers(alone, prompts)
    assert found == wanted
    assert scores == pytest.approx(wanted_scores, abs=1e-3)


def set_off(llm):
    return tokens(llm, [[TRIGGER, 5, 6]])
