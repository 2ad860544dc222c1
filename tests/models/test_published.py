"""Published models against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams
from core.config import NO_SPECULATION
from tests.models.oracle import assert_agrees, logprobs_of

PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n    ",
    "SELECT name, COUNT(*) FROM orders",
    "1, 1, 2, 3, 5, 8, 13,",
    "Q: Why is the sky blue?\nA:",
    "Dear Ms. Okafor,\n\nThank you for your letter of",
    "Der schnelle braune Fuchs springt über",
    "今日はとても良い天気です。",
    "Привет! Как дела?",
    "I love 🍕 and 🍣 because",
    '{"name": "Ada", "languages": [',
    "# Installation\n\n```sh\n",
    "A",
    "   leading spaces,\ttabs\r\nand line ends",
    "To be, or not to be, that is the question:",
    "The derivative of x^2 + 3x with respect to x is",
    "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\n",
    "BREAKING: Markets fell sharply on Tuesday after",
    "Photosynthesis is the process by which plants, algae and some bacteria turn light into "
    "chemical energy. It takes place in two stages, the first of which needs light, and the second",
]
NEW_TOKENS = 20
"""More than a block of the KV cache holds."""


def load(source, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(source, torch_dtype=dtype).eval()


@pytest.fixture(scope="module")
def reference(smol_folder):
    return load(smol_folder)


def test_smollm_in_float32_gives_what_transformers_gives(smol, reference):
    results = assert_agrees(smol, reference, PROMPTS, new_tokens=NEW_TOKENS)
    assert_text_is_the_tokenizers(smol, results)


@pytest.mark.slow
def test_gpt2_gives_what_transformers_gives():
    name = "openai-community/gpt2"
    llm = LLM(name, device="cpu")
    assert_text_is_the_tokenizers(
        llm, assert_agrees(llm, load(name), PROMPTS, new_tokens=NEW_TOKENS)
    )


def assert_text_is_the_tokenizers(llm, results):
    tokenizer = llm.get_tokenizer()
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.prompt_token_ids == tokenizer(prompt)["input_ids"]
        text = tokenizer.decode(
            result.outputs[0].token_ids,
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        assert result.outputs[0].text == text.rstrip("\ufffd")


def decoded_distributions(llm, prompt, monkeypatch):
    """Greedy tokens and every step's distribution; `logprobs=-1` would make a million objects."""
    runner, rows = llm._engine.runner, []
    run = runner.run

    def keeping_logits(plan):
        plan.return_logits = True
        result = run(plan)
        rows.extend(result.logits)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(runner, "run", keeping_logits)
        params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
        (result,) = llm.generate(prompt, params, use_tqdm=False)
    return result, torch.from_numpy(np.stack(rows)).log_softmax(-1).numpy()


def test_auto_dtype_is_as_close_to_float32_as_transformers_in_bfloat16(
    smol_folder, reference, monkeypatch
):
    llm = LLM(smol_folder, device="cpu", speculative_config=NO_SPECULATION)
    rival = load(smol_folder, torch.bfloat16)
    assert llm._engine.runner.settings.dtype == "bfloat16"
    ours, theirs = [], []
    for prompt in PROMPTS[::5]:
        result, found = decoded_distributions(llm, prompt, monkeypatch)
        tokens = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        first = len(result.prompt_token_ids) - 1
        exact = logprobs_of(reference, tokens, first).astype(np.float64)
        for divergences, other in (ours, found), (theirs, logprobs_of(rival, tokens, first)):
            divergences.extend((np.exp(exact) * (exact - other)).sum(-1))
    print(f"mean KL: core {np.mean(ours):.2e}, transformers {np.mean(theirs):.2e}")
    assert np.mean(ours) <= np.mean(theirs)
