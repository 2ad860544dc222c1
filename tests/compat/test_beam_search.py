"""`LLM.beam_search`, against transformers' own and against a search of every sequence."""

import itertools

import pytest
import torch
import transformers

from core import LLM, BeamSearchParams, LoRARequest
from tests.lora.adapters import write_adapter

PROMPTS = [[5, 9, 77, 5], list(range(30, 70))]


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).eval()


def logprob(model, prompt, output):
    logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].detach()
    return logits.log_softmax(-1)[range(len(output)), output].sum().item()


@pytest.mark.parametrize(("width", "limit"), [(1, None), (4, None), (12, 1)])
def test_the_beams_are_those_of_transformers(width, limit, tiny_folder, oracle, one_torch_thread):
    """The two agree where no beam ends. Twelve beams need more logprobs than a request may have."""
    llm = LLM(tiny_folder, device="cpu", logprobs_mode="raw_logits")
    params = BeamSearchParams(width, 6, ignore_eos=True)
    results = llm.beam_search(PROMPTS, params, concurrency_limit=limit)
    options = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 6}
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = oracle.generate(torch.tensor([prompt]), eos_token_id=None, **options)
        assert [beam.tokens for beam in result.sequences] == expected.tolist()
        for beam in result.sequences:
            output = beam.tokens[len(prompt) :]
            assert beam.cum_logprob == pytest.approx(logprob(oracle, prompt, output), abs=2e-3)
            assert (len(beam.logprobs), beam.finish_reason) == (6, "length")


def test_each_prompt_is_searched_with_its_adapter(tiny_folder, oracle, tmp_path, one_torch_thread):
    models = write_adapter(oracle, tmp_path), oracle
    llm, prompt = LLM(tiny_folder, device="cpu", enable_lora=True), PROMPTS[1]
    params, adapters = (
        BeamSearchParams(3, 4, ignore_eos=True),
        [LoRARequest("a", 1, tmp_path), None],
    )
    results = llm.beam_search([prompt] * 2, params, adapters)
    found = [[beam.tokens for beam in result.sequences] for result in results]
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 4, "eos_token_id": None}
    assert found == [model.generate(torch.tensor([prompt]), **options).tolist() for model in models]
    assert found[0] != found[1]


@pytest.mark.parametrize("penalty", [-1, 0, 1, 2])
def test_wide_beams_rank_every_sequence_of_allowed_tokens(penalty, tiny_folder, oracle, edited):
    prompt, eos = PROMPTS[0], 7
    llm = LLM(edited(tiny_folder, generation_config={"eos_token_id": eos}), device="cpu")
    every = [[*start, eos] for n in range(3) for start in itertools.product([8, 9], repeat=n)]
    every += map(list, itertools.product([8, 9], repeat=3))
    every.sort(key=lambda output: -logprob(oracle, prompt, output) / len(output) ** penalty)
    params = BeamSearchParams(8, 3, length_penalty=penalty, allowed_token_ids=[eos, 8, 9])
    beams = llm.beam_search([prompt], params)[0].sequences
    assert [beam.tokens[len(prompt) :] for beam in beams] == every[:8]
    assert [beam.finish_reason == "stop" for beam in beams] == [o[-1] == eos for o in every[:8]]
    assert beams[0].cum_logprob == pytest.approx(logprob(oracle, prompt, every[0]), abs=2e-3)


def test_a_search_ends_with_the_context(tiny):
    (result,) = tiny.beam_search([[3] * 1021], BeamSearchParams(2, 50, ignore_eos=True))
    assert [len(beam.tokens) for beam in result.sequences] == [1024, 1024]


def test_a_search_stops_once_no_beam_can_win_and_its_text_has_the_prompt(smol):
    prompt = "<|im_start|>user\nWhat is 2+2?<|im_end|>\n<|im_start|>assistant\n2 + 2 = 4"
    (result,) = smol.beam_search(prompt, BeamSearchParams(1, 4000, length_penalty=0))
    (beam,) = result.sequences
    assert beam.finish_reason == "stop" and beam.tokens[-1] == smol.get_tokenizer().eos_token_id
    assert beam.text.startswith("user\nWhat is 2+2?\nassistant\n2 + 2 = 4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: BeamSearchParams(0, 1), "beam_width=0"),
        (lambda llm: BeamSearchParams(beam_width=2), "max_tokens is missing"),
        (lambda llm: BeamSearchParams(2, 2, structured_outputs={}), "not supported"),
        (lambda llm: llm.beam_search([[1]], None), "must be core.BeamSearchParams"),
        (lambda llm: llm.beam_search([[1], [333]], BeamSearchParams(2, 2)), "Prompt 1: Token id"),
        (lambda llm: llm.beam_search([[1]], BeamSearchParams(2, 2), None, False, 0), "at least 1"),
        (lambda llm: llm.beam_search([[1]], BeamSearchParams(2, 2), None, False, 1.5), "integer"),
    ],
)
def test_bad_input(call, message, tiny):
    with pytest.raises(ValueError, match=message):
        call(tiny)
