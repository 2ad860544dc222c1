"""A prompt has one BOS token, truncated or not, and a long one is not tokenised in vain."""

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from core import LLM, SamplingParams
from core.engine import prompt_encoder
from core.testing import tiny_model

TEXT = "One two three four five six"


@pytest.fixture(scope="module", params=["<|im_start|> $A", "<|im_start|> $A <|im_end|>"])
def llm(request, smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    tiny_model("llama", folder, vocab_size=49152, hidden_size=12)
    for path in smol_folder.glob("*token*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    marks = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    tokenizer.post_processor = TemplateProcessing(request.param, special_tokens=marks)
    tokenizer.save(str(folder / "tokenizer.json"))
    return LLM(folder, device="cpu")


def ids(llm, prompt, **settings):
    return llm.generate(prompt, SamplingParams(max_tokens=1, **settings))[0].prompt_token_ids


def test_a_text_that_has_the_bos_token_gets_no_other(llm):
    assert ids(llm, f"<|im_start|>{TEXT}") == ids(llm, TEXT) == llm.get_tokenizer().encode(TEXT)
    assert ids(llm, [1, 1, 5]) == [1, 1, 5]


@pytest.mark.parametrize("start", ["", "<|im_start|>", "\n<|im_start|>"])
def test_a_chat_has_one_bos_token_whatever_its_template_prints(llm, start):
    messages, template = [{"role": "user", "content": TEXT}], start + "{{ messages[0].content }}"
    [result] = llm.chat(messages, SamplingParams(max_tokens=1), chat_template=template)
    assert result.prompt_token_ids.count(1) == 1 and 2 not in result.prompt_token_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("keep", [2, 3, 7, 50])
def test_truncation_is_that_of_transformers(llm, side, keep, monkeypatch):
    tokenizer, long = llm.get_tokenizer(), " ".join(map(str, range(3000)))
    tokenizer.truncation_side = side
    monkeypatch.setattr(prompt_encoder, "SLICE", 256)
    for text in TEXT, long:
        expected = tokenizer.encode(text, truncation=True, max_length=keep)
        for prompt in text, f"<|im_start|>{text}":
            assert ids(llm, prompt, truncate_prompt_tokens=keep, truncation_side=side) == expected
    kept = ids(llm, list(range(3, 60)), truncate_prompt_tokens=keep, truncation_side=side)
    assert kept == list(range(60 - keep, 60) if side == "left" else range(3, 3 + keep))


@pytest.mark.parametrize("keep", [10, -1, 10**9, None])
def test_only_a_slice_of_a_huge_text_is_tokenised(llm, keep, monkeypatch):
    lengths, encode = [], llm._model.tokenizer.encode
    monkeypatch.setattr(
        llm._model.tokenizer, "encode", lambda t, **o: lengths.append(len(t)) or encode(t, **o)
    )
    if keep in (10, -1):
        assert len(ids(llm, "ab " * 10**6, truncate_prompt_tokens=keep)) == max(keep, keep % 256)
    else:
        with pytest.raises(ValueError, match=r"^This model's maximum context length is 256 tokens"):
            ids(llm, "ab " * 10**6, truncate_prompt_tokens=keep)
    assert sum(lengths) < 3 * prompt_encoder.SLICE
