"""A start from the cache gives what transformers gives, without importing it."""

import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from core import LLM, SamplingParams
from core.loader import chat_template
from core.loader.tokenizer_backend import dump_backend, load_backend
from core.loader.tokenizer_cache import CachedTokenizer, open_tokenizer
from tests.support import run_python

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}"
    "{{ raise_exception('No tools') }}{% endif %}\n<{{ m.role }}>{{ m.content | tojson }}"
    "{{ m.name }}{{ eos_token }}{% endfor %}{{ tools }}{% if add_generation_prompt %}>{% endif %}"
)
TEXTS = ["", " a  b", "ab</s>ba <s>", "é🍕\n", "ab " * 40]
CHAT = [{"role": "system", "content": "é <b> & 'c'"}, {"role": "user", "content": "ab"}]
CHANGED = "changed{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CORE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def folder(tmp_path):
    """A tokenizer that adds a BOS, and whose file asks for truncation and padding."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "<s>", "</s>"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, [("a", "b")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 257)]
    )
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(tmp_path)
    return tmp_path


def opened(folder):
    return open_tokenizer(folder, slow=False, trust_remote_code=False)


def opened_again(folder):
    assert not isinstance(opened(folder), CachedTokenizer)
    return opened(folder)


def render(tokenizer, messages=CHAT, **options):
    return chat_template.render(tokenizer, messages, None, chat_template.ChatOptions(**options))


def test_plain_text_and_chat_need_no_transformers(folder):
    theirs, ours = AutoTokenizer.from_pretrained(folder), opened_again(folder)
    for text in TEXTS:
        for special in False, True:
            tokens = ours.encode(text, add_special_tokens=special)
            assert tokens == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(tokens) == "<s>" * special + text
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert render(ours) == expected
    assert ours.eos_token == 258 and {257, 258} <= ours.special_ids
    assert ours.added_tokens[257] == "<s>"
    assert b"".join(map(ours.token_bytes, theirs.encode("🍕")[1:])) == "🍕".encode()
    assert isinstance(ours, CachedTokenizer) and ours._hf_tokenizer is None


def test_anything_richer_goes_to_transformers_though_the_folder_is_gone(folder):
    theirs, ours = AutoTokenizer.from_pretrained(folder), opened_again(folder)
    shutil.rmtree(folder)
    options = {"tools": [{"name": "f"}], "add_generation_prompt": True}
    assert render(ours, **options) == theirs.apply_chat_template(CHAT, tokenize=False, **options)


def test_a_template_s_own_error_is_reported(folder):
    with pytest.raises(Exception, match="No tools"):
        opened_again(folder).apply_template([{"role": "tool", "content": "a"}])


def test_changes_to_the_tokenizer_of_transformers_take_effect(folder):
    ours = opened_again(folder)
    ours.hf_tokenizer.chat_template = CHANGED
    ours.hf_tokenizer.add_tokens(["<new>"])
    (token,) = ours.encode("<new>", add_special_tokens=False)
    assert (render(ours)[:7], ours.decode([token])) == ("changed", "<new>")


def test_a_changed_file_is_noticed(folder):
    opened_again(folder)
    (folder / "chat_template.jinja").write_text(CHANGED)
    assert render(opened(folder))[:7] == render(opened(folder))[:7] == "changed"


def test_a_tokenizer_that_does_more_than_its_backend_is_not_kept(folder):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"split_special_tokens": True}))
    assert not isinstance(opened_again(folder), CachedTokenizer)


@pytest.mark.parametrize("options", [{}, {"unk_token": "?", "fuse_unk": True, "dropout": 0.5}])
def test_a_bpe_model_is_stored_apart_and_comes_back_the_same(options):
    vocab = {"?": 0, "a": 1, "b": 2, "ab": 3, "<s>": 4, "aba": 5, "\0": 6}
    merges = [("a", "b"), ("ab", "a")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, **options))
    backend.add_special_tokens(["<new>", "<s>", "<newer>"])
    entry = json.loads(json.dumps(dump_backend(backend)))
    assert "bpe" in entry and load_backend(entry).to_str() == backend.to_str()
    assert load_backend(entry).encode("<newer><s>").ids == [8, 4]


def test_another_kind_of_model_is_stored_whole():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    assert load_backend(dump_backend(backend)).to_str() == backend.to_str()


@pytest.mark.parametrize("damage", ["", '{"backend": "{"}', '{"answer": 5}', "[]"])
def test_a_damaged_cache_costs_only_time(damage, folder, tiny_folder, cache):
    expected = LLM(tiny_folder, folder, device="cpu").chat(CHAT)[0].outputs
    entries = list(cache.glob("tokenizers/*")), list(cache.glob("configs/*"))
    assert all(entries)
    for path in [*entries[0], *entries[1]]:
        path.write_text(damage)
    assert LLM(tiny_folder, folder, device="cpu").chat(CHAT)[0].outputs == expected


SCRIPT = """
import sys
from core import LLM, SamplingParams

llm = LLM(sys.argv[1], sys.argv[2], device="cpu")
print(llm.chat([{"role": "user", "content": "ab"}], SamplingParams(seed=0, logprobs=1))[0].outputs)
print(sorted({"torch", "transformers", "psutil"} & set(sys.modules)))
"""


def test_a_second_start_imports_neither_torch_nor_transformers(folder, tiny_folder):
    llm = LLM(tiny_folder, folder, device="cpu")
    first = llm.chat([{"role": "user", "content": "ab"}], SamplingParams(seed=0, logprobs=1))
    run = run_python("-c", SCRIPT, tiny_folder, folder)
    assert run.stdout == f"{first[0].outputs}\n[]\n", run.stderr
