"""Text made a token at a time, against the tokenizer's own decoding of the whole."""

import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast

from core import SamplingParams
from core.engine.detokenizer import Detokenizer, OutputText
from core.engine.stop_strings import StopStrings
from core.loader.tokenizer import Tokenizer

PIECES = ["a", "b", " a", "ab", " ", "  ", "\n", ".", " .", "é", "日本", "🍕", "👩‍👩‍👧", "\ufffd"]


def byte_fallback():
    """As in Llama 2: a mark for spaces, one dropped at the start, and bytes for all the rest."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", ".", "▁a", "ab", "▁▁"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return Tokenizer(
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    )


@pytest.fixture(scope="module")
def byte_level(smol_folder):
    return Tokenizer.load(smol_folder)


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def tokenizer(request, byte_level):
    return byte_level if request.param == "byte-level" else byte_fallback()


def decode(tokenizer, tokens, skip=True):
    return tokenizer.hf_tokenizer.decode(
        tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False
    )


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pushed(tokenizer, prompt, output, skip=True):
    return list(map(Detokenizer(tokenizer, prompt, skip).push, output))


@pytest.mark.parametrize("skip", [True, False])
def test_any_text_after_any_prompt(tokenizer, skip):
    rng, pieces = random.Random(0), [*PIECES, tokenizer.hf_tokenizer.eos_token]
    for _ in range(400):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, most))) for most in (20, 40)]
        prompt, output = encode(tokenizer, texts[0]), encode(tokenizer, texts[1] + ".")
        if decode(tokenizer, output[:1]) == "":  # A lone mark would keep runs of bytes apart.
            del output[0]
        found = decode(tokenizer, prompt, skip) + "".join(pushed(tokenizer, prompt, output, skip))
        assert found == decode(tokenizer, prompt + output, skip)


def test_a_character_comes_whole_and_as_soon_as_it_is_whole(tokenizer):
    text = "a" + "🍕日é" * 30
    tokens = encode(tokenizer, text)
    chunks = pushed(tokenizer, tokens[:1], tokens[1:])
    assert "".join(chunks) == text[1:]
    for count in range(len(chunks)):
        so_far = decode(tokenizer, tokens[: count + 2])
        assert "\ufffd" in so_far or so_far == "a" + "".join(chunks[: count + 1])


@pytest.mark.parametrize("before", ["a", "a" + "🍕" * 30, "a" + "日é" * 30], ids=len)
@pytest.mark.parametrize("missing", [1, 2])
def test_a_character_begun_in_the_prompt(tokenizer, before, missing):
    tokens, rest = encode(tokenizer, before + "🍕"), encode(tokenizer, "🍕 a")
    found = "".join(pushed(tokenizer, tokens[:-missing], tokens[-missing:] + rest))
    assert found == decode(tokenizer, tokens + rest).removeprefix(before)


def test_random_tokens_with_stray_bytes(byte_level):
    rng = random.Random(0)
    partial = [token for token in range(20000) if "\ufffd" in byte_level.decode([token])]
    prompt = encode(byte_level, "a")
    for _ in range(300):
        share = rng.choice([0.3, 0.8, 1])
        output = [
            rng.choice(partial) if rng.random() < share else rng.randrange(49152)
            for _ in range(rng.randint(1, 200))
        ]
        found = "".join(pushed(byte_level, prompt, output + prompt))
        assert found == decode(byte_level, output + prompt)


def test_endless_stray_bytes_keep_the_window_short(tokenizer):
    detokenizer = Detokenizer(tokenizer, encode(tokenizer, "a"), True)
    stray = encode(tokenizer, "🍕")[-1]
    for _ in range(2000):
        detokenizer.push(stray)
        assert len(detokenizer._window) < 100


def test_an_id_beyond_the_tokenizer_has_no_text(tokenizer):
    tokens = encode(tokenizer, "a a a")
    assert "".join(pushed(tokenizer, tokens[:1], [tokens[1], *[60000] * 30, tokens[2]])) == " a a"


def test_a_token_keeps_its_leading_space(tokenizer):
    assert tokenizer.token_text(encode(tokenizer, "b a")[-1]) == " a"


@pytest.mark.parametrize("include", [True, False])
def test_stop_strings_against_a_plain_search(tokenizer, include):
    rng, prompt, stopped = random.Random(0), encode(tokenizer, "b"), 0
    for _ in range(400):
        output = encode(tokenizer, "".join(rng.choices("ab é", k=30)))
        whole = decode(tokenizer, prompt + output)[1:]
        stops = ["".join(rng.choices("ab é", k=rng.randint(2, 5))) for _ in range(3)]
        expected = next(
            (
                (stop, whole[: end if include else end - len(stop)])
                for end in range(len(whole) + 1)
                for stop in stops
                if whole[:end].endswith(stop)
            ),
            (None, whole),
        )
        params = SamplingParams(stop=stops, include_stop_str_in_output=include)
        text, sent = OutputText(tokenizer, prompt, params, StopStrings(stops, {})), ""
        for count in range(1, len(output) + 1):
            if match := text.catch_up(output, 0, count):
                break
            sent += text.take(last=False)
            assert any(stop.startswith(text.text[len(sent) :]) for stop in stops)
        assert (match, sent + text.take(last=True)) == expected
        stopped += match is not None
    assert 50 < stopped < 350


@pytest.mark.parametrize(
    ("stop", "text"), [("<|im_start|>", "one\n"), ("\n<|im_start|>us", "one"), ("er", "one\nus")]
)
def test_a_stop_string_may_name_a_special_token_that_the_text_leaves_out(byte_level, stop, text):
    output = encode(byte_level, "one\n<|im_start|>user")
    stops = StopStrings(["start", "|>u", "<|im_start|>!", stop], {1: "<|im_start|>"})
    found = OutputText(byte_level, output[:1], SamplingParams(stop=stop), stops)
    assert (found.catch_up(output, 0, len(output)), found.take(last=True)) == (stop, text)


def test_the_search_for_stop_strings_makes_a_state_for_each_character_at_most(monkeypatch):
    size, searches = 2000, []
    stops = StopStrings([("a" * (size // 2) + f"b{i}").ljust(size, "c") for i in range(100)], {})
    monkeypatch.setattr(
        stops, "_continued_by", lambda *a, f=stops._continued_by: searches.append(1) or f(*a)
    )
    state = stops.start
    for character in "a" * size + "b" + "a" * size:
        state = stops.step(state, character)
    assert state.length == size // 2 and len(searches) <= 2 * size


def test_pieces_join_to_the_text(tokenizer):
    text = "a💡 日本é\ufffd."
    tokens = encode(tokenizer, text)
    pieces = [tokenizer.piece(token, tokens[:at]) for at, token in enumerate(tokens)]
    assert "".join(pieces).removeprefix(" ") == text and "💡" in pieces
