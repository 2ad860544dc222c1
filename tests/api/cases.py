"""Prompts, and what transformers gives for them with SmolLM2-135M-Instruct in float32."""

import pytest

from core import SamplingParams

ABC = "A B C D E F G H"
ABC_TEXT = " I J K L M N O P Q R"
L_TOKEN = 450

PIZZA = [10813, 231, 239]

FRANCE = "The capital of France is"
FRANCE_IDS = [504, 3575, 282, 4649, 314]
FRANCE_LOGPROBS = [-10.7231, -1.0515, -1.9759, -1.2674]
PARIS, THE = 7042, 260
FRANCE_NEXT = {PARIS: -0.7565, THE: -1.3252}

QUESTION = "What is the capital of France?"
CHAT = [{"role": "user", "content": QUESTION}]
CHAT_LENGTH = 37
ANSWER = "The capital of France is Paris."
EOS = 2


def greedy(**settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": 10} | settings)


def complete(llm, prompt, **settings):
    """The one greedy completion of one prompt."""
    (result,) = llm.generate(prompt, greedy(**settings), use_tqdm=False)
    return result.outputs[0]


def assert_france(llm, **settings):
    params = greedy(max_tokens=1, logprobs=5, prompt_logprobs=5, **settings)
    (result,) = llm.generate(FRANCE, params)
    assert result.prompt_token_ids == FRANCE_IDS and result.prompt_logprobs[0] is None
    scored = zip(FRANCE_IDS[1:], result.prompt_logprobs[1:], strict=True)
    found = [entries[token].logprob for token, entries in scored]
    assert found == pytest.approx(FRANCE_LOGPROBS, abs=1e-3)
    found = {token: result.outputs[0].logprobs[0][token].logprob for token in FRANCE_NEXT}
    assert found == pytest.approx(FRANCE_NEXT, abs=1e-3)
    return result


def assert_chat(llm, messages=CHAT):
    (result,) = llm.chat(messages, greedy())
    (output,) = result.outputs
    assert len(result.prompt_token_ids) == CHAT_LENGTH
    assert (output.text, len(output.token_ids), output.token_ids[-1]) == (ANSWER, 8, EOS)
    assert (output.finish_reason, output.stop_reason) == ("stop", None)
    return result


def assert_idle(llm):
    scheduler = llm._engine.scheduler
    assert not scheduler.running and not scheduler.waiting and not llm._engine.requests
    assert scheduler.cache.usage == 0
