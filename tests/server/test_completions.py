"""/v1/completions, through the official client where it can ask. Numbers are transformers'."""

import openai
import pytest

from tests.api.cases import ABC, ABC_TEXT, FRANCE, FRANCE_IDS, FRANCE_LOGPROBS, PIZZA
from tests.support import SMOLLM

LISTS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def create(server, prompt, **fields):
    fields = {"temperature": 0, "max_tokens": 10} | fields
    return server.client.completions.create(model=SMOLLM, prompt=prompt, **fields)


def test_a_completion_has_openais_form(server):
    answer = create(server, ABC, n=None, stop=None, extra_body={"unheard_of": 1})
    (choice,) = answer.choices
    assert (choice.index, choice.text, choice.finish_reason) == (0, ABC_TEXT, "length")
    assert (answer.object, answer.model, answer.id[:5]) == ("text_completion", SMOLLM, "cmpl-")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 10, 18)
    assert create(server, ABC, max_tokens=None).usage.completion_tokens == 16


@pytest.mark.parametrize("prompts", [[ABC, FRANCE], [PIZZA * 2, FRANCE_IDS]])
def test_choice_i_of_prompt_p_is_at_p_times_n_plus_i_with_seed_plus_i(server, prompts):
    answer = create(server, prompts, n=2, seed=7, temperature=1, max_tokens=4)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    alone = [
        create(server, p, seed=s, temperature=1, max_tokens=4) for p in prompts for s in (7, 8)
    ]
    assert [choice.text for choice in answer.choices] == [each.choices[0].text for each in alone]
    assert answer.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone[::2])


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (ABC, {"stop": ["K L M"], "logprobs": 0}),
        (PIZZA * 4, {"max_tokens": 7, "logprobs": 2, "echo": True}),
        ([FRANCE, "🍕 é"], {"n": 3, "seed": 1, "temperature": 1.5, "logprobs": 3, "echo": True}),
        (list(range(100, 500)), {"n": 2, "seed": 1, "temperature": 1, "logprobs": 9, "echo": True}),
        (FRANCE, {"max_tokens": 0, "logprobs": 1, "echo": True}),
    ],
)
def test_streamed_pieces_join_to_exactly_the_whole(server, prompt, fields):
    whole = create(server, prompt, **fields)
    options = {"include_usage": True}
    *chunks, last = create(server, prompt, **fields, stream=True, stream_options=options)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        reasons = [piece.finish_reason for piece in pieces]
        assert reasons == [None] * (len(pieces) - 1) + [choice.finish_reason]
        for name in LISTS:
            joined = [item for piece in pieces for item in getattr(piece.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_stream_never_splits_a_character_or_shows_the_start_of_a_stop(server):
    chunks = server.complete(PIZZA * 4, max_tokens=6, stream=True)
    texts = [chunk["choices"][0]["text"] for chunk in chunks]
    assert "".join(texts) == "🍕🍕"
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.complete(ABC, stop=["K L M"], stream=True, stream_options=options)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " I J "
    end = chunks[-1]["choices"][0]
    assert (end["finish_reason"], end["stop_reason"]) == ("stop", "K L M")
    counts = [chunk["usage"]["completion_tokens"] for chunk in [*chunks, last]]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-1] == 5


@pytest.mark.parametrize("prompt", [FRANCE, FRANCE_IDS])
def test_a_prompt_can_be_scored_without_generating(server, prompt):
    answer = create(server, prompt, echo=True, logprobs=1, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == (
        FRANCE,
        "length",
        0,
    )
    assert choice.logprobs.tokens == ["The", " capital", " of", " France", " is"]
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(FRANCE_LOGPROBS, abs=1e-3)


def test_logprobs_are_unfiltered_and_strict_json(server):
    fields = {"echo": True, "logprobs": 5, "temperature": 1, "top_k": 1, "max_tokens": 1}
    logprobs = server.complete(FRANCE, **fields)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"][1:5] == pytest.approx(FRANCE_LOGPROBS, abs=1e-3)
    top = logprobs["top_logprobs"][5]
    assert (top[" Paris"], top[" the"]) == pytest.approx((-0.7565, -1.3252), abs=1e-3)
    assert [len(each) for each in logprobs["top_logprobs"][1:]] == [6, 5, 5, 5, 5]


def test_an_eos_token_keeps_its_entry_and_parts_of_a_character_share_an_offset(server):
    fields = {"echo": True, "logprobs": 20, "logit_bias": {"2": 1e9}, "max_tokens": 1}
    (choice,) = server.complete([*PIZZA, *PIZZA, 504], **fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("🍕🍕The", "stop")
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 1, 1, 2, 5]
    named = server.complete(PIZZA * 2, **fields, return_tokens_as_token_ids=True)["choices"][0]
    assert named["logprobs"]["tokens"][:3] == [f"token_id:{token}" for token in PIZZA]
    best = max(named["logprobs"]["top_logprobs"][5].values())
    assert choice["logprobs"]["top_logprobs"][5]["🍕"] == best
    assert choice["logprobs"]["tokens"][:7] == ["", "", "🍕", "", "", "🍕", "The"]


def test_vllms_extras(server):
    extras = {"prompt_logprobs": 0, "return_token_ids": True, "request_id": "mine", "priority": 0}
    answer = server.complete("x " + FRANCE, truncate_prompt_tokens=4, max_tokens=2, **extras)
    (choice,) = answer["choices"]
    assert (answer["id"], choice["prompt_token_ids"]) == ("cmpl-mine", FRANCE_IDS[1:])
    assert len(choice["token_ids"]) == 2 and choice["prompt_logprobs"][0] is None
    assert choice["prompt_logprobs"][1]["282"]["decoded_token"] == " of"
    choice = server.complete(ABC, stop=["J", "N"], min_tokens=4)["choices"][0]
    assert (choice["text"], choice["stop_reason"]) == (" I J K L M ", "N")
    answer = server.complete("cat cat cat cat", max_tokens=6, repetition_penalty=1.5)
    assert answer["choices"][0]["text"] == " dog\nThe sentence is a"


def test_a_prefix_is_shared_only_under_the_same_salt(server):
    def cached(**salt):
        answer = server.complete(list(range(700, 770)), max_tokens=1, **salt)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 64, 0, 64]


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.BadRequestError, match="temperature") as caught:
        create(server, ABC, temperature=3)
    assert (caught.value.param, caught.value.body["code"]) == ("temperature", 400)
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        server.client.completions.create(model="nobody", prompt=ABC)
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
