"""Finding GGUF files, their tokenizers, and all that is refused."""

import json
import struct

import gguf
import numpy as np
import pytest
import tokenizers

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader.gguf.architectures import ARCHITECTURES
from core.loader.model_info import load_model_info
from core.loader.tokenizer_cache import CachedTokenizer
from core.weights.gguf import read_contents
from tests.weights.gguf_files import random_blocks, smallest_llama

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
TEXTS = ["Hello,  wörld 12345!\n\n\t🍕 你好", "  it's   3.14 ", "<|im_start|>user\n1<|im_end|>", ""]


def opened(model, **options):
    return load_model_info(EngineConfig(model=model, **options))


def weights_of(model, **options):
    return [weight.read_float32().tolist() for weight in opened(model, **options).graph.weights]


def under_tokenizer(**keys):
    return {f"tokenizer.ggml.{name}": value for name, value in keys.items()}


def test_every_way_to_name_a_local_file(tmp_path):
    path = smallest_llama(tmp_path / "tiny-Q4_K_M.gguf")
    expected = weights_of(path)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"unwanted")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "blob").write_bytes(path.read_bytes())
    for name in tmp_path, tmp_path / "blob", f"{tmp_path}:q4_k_m":
        assert weights_of(name) == expected

    (tmp_path / "tiny-BF16.gguf").write_bytes(b"unwanted")
    for name, message in [
        (tmp_path, "several GGUF models .tiny-BF16.gguf, tiny-Q4_K_M.gguf.; name one"),
        (f"{tmp_path}:F16", "no GGUF file for 'F16', only tiny-BF16.gguf"),
        (f"{tmp_path}:Q4_K", "no GGUF file for 'Q4_K'"),
        (tmp_path / "absent.gguf", "absent.gguf does not exist"),
        ("absent.gguf", "absent.gguf does not exist"),
    ]:
        with pytest.raises(ValueError, match=message):
            opened(name)


def test_split_files(tmp_path):
    (folder := tmp_path / "parts").mkdir()
    smallest_llama(folder / "m.gguf", split_max_tensors=4)
    first, second, third = sorted(folder.iterdir())
    expected = weights_of(smallest_llama(tmp_path / "whole.gguf"))
    assert weights_of(first) == weights_of(third) == weights_of(folder) == expected
    with pytest.raises(ValueError, match="not named as the part"):
        opened(second.rename(tmp_path / "alone.gguf"))
    with pytest.raises(ValueError, match=r"00002-of-00003.gguf is missing"):
        opened(first)


ONES = np.ones((32, 32), "f4")
INVALID_FILES = {
    "architecture 'mamba'": {"architecture": "mamba"},
    "of type 'adapter'": {"metadata": {"general.type": "adapter"}},
    "block_count": {"metadata": {"llama.block_count": None}},
    "claims 1,000,000,000 layers": {"metadata": {"llama.block_count": 10**9}},
    "attention.head_count": {"metadata": {"llama.attention.head_count": [2, 2]}},
    "attention.causal": {"metadata": {"llama.attention.causal": False}},
    "rope.scaling.type": {"metadata": {"llama.rope.scaling.type": "other"}},
    "partial_rotary_factor": {"metadata": {"llama.rope.dimension_count": 8}},
    "does not fit the file's counts": {"metadata": {"llama.attention.key_length": 10**4}},
    "head_dim .* beyond the limit": {"metadata": {"llama.attention.key_length": 10**9}},
    r"m\.gguf.*no tensor layers.0.mlp.up_proj": {"tensors": {"blk.0.ffn_up.weight": None}},
    "no matrix token_embd": {"tensors": {"token_embd.weight": None}},
    "attn_q_norm.weight, for which": {"tensors": {"blk.0.attn_q_norm.weight": ONES[0]}},
    "ffn_up.scale, for which": {"tensors": {"blk.0.ffn_up.scale": ONES[0]}},
    "no place for": {"tensors": {"blk.1.ffn_up.weight": ONES}},
    "ffn_up.weight .* stored as I8": {"tensors": {"blk.0.ffn_up.weight": ONES.astype("i1")}},
    "kind 't5'.*tokenizer=": {"metadata": under_tokenizer(model="t5", tokens=["a"])},
    "pre-tokenizer 'new'.*tokenizer=": {
        "metadata": under_tokenizer(model="gpt2", pre="new", tokens=["a"])
    },
    "makes no tokenizer": {
        "metadata": under_tokenizer(model="gpt2", pre="gpt-2", tokens=["a"], merges=["b c"])
    },
    "does not say how its tokenizer splits": {
        "metadata": under_tokenizer(model="gpt2", tokens=["a"])
    },
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_an_invalid_file_is_refused_with_the_cause(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        opened(smallest_llama(tmp_path / "m.gguf", **INVALID_FILES[message]))


def test_experts_stored_apart_as_in_early_files(tmp_path):
    keys = {"llama.expert_count": 2, "llama.expert_used_count": 1}
    stacks = np.random.default_rng(0).standard_normal((3, 2, 32, 32), np.float32)
    roles = dict(zip(["blk.0.ffn_gate", "blk.0.ffn_up", "blk.0.ffn_down"], stacks, strict=True))
    shared = {f"{role}.weight": None for role in roles} | {"blk.0.ffn_gate_inp.weight": ONES[:2]}
    stacked = {f"{role}_exps.weight": stack for role, stack in roles.items()}
    apart = {f"{role}.{n}.weight": stack[n] for role, stack in roles.items() for n in (0, 1)}
    assert weights_of(smallest_llama(tmp_path / "a.gguf", keys, shared | stacked)) == weights_of(
        smallest_llama(tmp_path / "b.gguf", keys, shared | apart)
    )


@pytest.mark.parametrize(
    ("architecture", "layers", "width", "heads", "head_size", "scalar"),
    [
        ("gemma2", 42, 3584, 16, 256, 256),
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma3", 62, 5376, 32, 128, 168),
    ],
)
def test_published_gemmas_get_their_scale(
    architecture, layers, width, heads, head_size, scalar, tmp_path
):
    sizes = {"block_count": layers, "embedding_length": width, "context_length": 8192}
    sizes |= {"attention.head_count": heads, "attention.key_length": head_size}
    keys = {f"{architecture}.{name}": size for name, size in sizes.items()}
    file = read_contents([smallest_llama(tmp_path / "m.gguf", keys, architecture=architecture)])
    assert ARCHITECTURES[architecture](file).config()["query_pre_attn_scalar"] == scalar


def test_transformers_cannot_be_asked_to_run_one(tmp_path):
    with pytest.raises(ValueError, match="only core's own families"):
        opened(smallest_llama(tmp_path / "m.gguf"), model_impl="transformers")


def test_an_unsupported_quantisation_is_dequantised_with_a_warning(tmp_path, caplog):
    tensors = {"blk.0.ffn_down.weight": (random_blocks("TQ2_0", (32, 256)), "TQ2_0")}
    tensors |= {f"blk.0.ffn_{name}.weight": ONES.repeat(8, 0) for name in ("gate", "up")}
    opened(smallest_llama(tmp_path / "m.gguf", {"llama.feed_forward_length": 256}, tensors))
    assert "TQ2_0, which are expanded to floats" in caplog.text


def test_the_header_reads_as_in_the_library(tmp_path):
    keys = {"a": [1.5, 2.0], "b": ["é", ""], "c": True, "d": -3}
    path = smallest_llama(tmp_path / "m.gguf", keys)
    ours, theirs = read_contents([path]), gguf.GGUFReader(path)
    fields = {name: f.contents() for name, f in theirs.fields.items() if "GGUF." not in name}
    assert ours.metadata == fields
    assert {name: t.source.offset for name, t in ours.tensors.items()} == {
        t.name: t.data_offset for t in theirs.tensors
    }


def test_damage(tmp_path):
    path = smallest_llama(tmp_path / "m.gguf", {"list": [1, 2]})
    data = path.read_bytes()
    count = data.index(b"list") + 12

    def edited(at, new):
        return data[:at] + new + data[at + len(new) :]

    huge = struct.pack("<Q", 1 << 62)
    cases = [(data[:n], "download it again") for n in (0, 3, 6, 20, 300, 900, len(data) - 1)]
    cases += [(edited(at, huge), "truncated or damaged") for at in (8, 16, 24, count)]
    cases += [(edited(4, b"\1"), "version 1"), (edited(4, b"\0\0\0\3"), "big-endian")]
    for damaged, message in cases:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            opened(path)

    generator, refused = np.random.default_rng(0), 0
    for at in generator.integers(8, data.index(b"blk.0.ffn_norm") + 40, 150):
        path.write_bytes(edited(at, generator.bytes(1)))
        try:
            weights_of(path)
        except ValueError:
            refused += 1
    assert refused > 100


def test_a_byte_level_vocabulary(smol_folder, tmp_path):
    original = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    size, special = original.get_vocab_size(), original.get_added_tokens_decoder()
    merges = json.loads(original.to_str())["model"]["merges"]
    template = json.loads((smol_folder / "tokenizer_config.json").read_bytes())["chat_template"]
    keys = under_tokenizer(
        model="gpt2",
        pre="smollm",
        tokens=[*map(original.id_to_token, range(size)), f"[PAD{size}]"],
        token_type=[*(CONTROL if n in special else NORMAL for n in range(size)), UNUSED],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        bos_token_id=1,
        eos_token_id=2,
    )
    keys |= {"tokenizer.chat_template": template, "general.sampling.temp": 0.6}
    path = smallest_llama(tmp_path / "m.gguf", keys, vocabulary=size + 1)
    first, second = opened(path), opened(path)
    assert isinstance(second.tokenizer, CachedTokenizer)
    for model in first, second:
        for text in TEXTS:
            assert (
                model.tokenizer.encode(text, add_special_tokens=True) == original.encode(text).ids
            )
            assert model.tokenizer.decode([*original.encode(text).ids, size]) == text
        assert model.tokenizer.chat_template == template
        assert (model.eos_token, model.eos_token_ids) == (
            2,
            {0, 2, original.token_to_id("<reponame>")},
        )
        assert model.generation_defaults["temperature"] == 0.6


def sentencepiece(path, **keys):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "▁a": -3, "ab": -2, "bc": -1, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", "<end_of_turn>", "  ", "<0xC3>", "<0xA9>", *pieces]
    kinds = [UNKNOWN, CONTROL, CONTROL, USER_DEFINED, USER_DEFINED, BYTE, BYTE, *[NORMAL] * 8]
    scores = [0.0] * 7 + [*map(float, pieces.values())]
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    metadata = under_tokenizer(
        model="llama", tokens=tokens, token_type=kinds, scores=scores, **ids, **keys
    )
    return smallest_llama(
        path, metadata | {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    )


def test_sentencepiece_joins_the_best_pair_first(tmp_path):
    def pieces(path, text):
        tokenizer = opened(path).tokenizer
        tokens = tokenizer.encode(text, add_special_tokens=True)
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
        return tokenizer.hf_tokenizer.convert_ids_to_tokens(tokens)

    path = sentencepiece(tmp_path / "llama.gguf")
    assert pieces(path, "abc abé") == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    path = sentencepiece(tmp_path / "gemma.gguf", add_space_prefix=False, add_bos_token=False)
    assert pieces(path, "ab   a<end_of_turn>") == ["ab", "  ", "▁a", "<end_of_turn>"]
    assert opened(path).eos_token_ids == {2, 3}


def test_a_chat_has_one_bos_token_and_another_tokenizer_can_be_named(tmp_path):
    own = sentencepiece(tmp_path / "own.gguf")
    bare = smallest_llama(tmp_path / "bare.gguf", under_tokenizer(model="t5", tokens=["a"]))
    for llm in LLM(own, device="cpu"), LLM(bare, tokenizer=own, device="cpu"):
        (result,) = llm.chat([{"role": "user", "content": "ab"}], SamplingParams(max_tokens=2))
        assert result.prompt_token_ids == [1, 14]


def test_a_file_without_a_vocabulary_has_no_end_token(tmp_path):
    model = opened(smallest_llama(tmp_path / "m.gguf"))
    assert (model.tokenizer, model.eos_token_ids) == (None, set())


def test_gemma_4_follows_its_merges_and_always_starts_with_bos(tmp_path):
    controls, pieces = ["<bos>", "<eos>", "<turn|>"], ["▁", "a", "b", "▁a", "ab", "\n", "\n\n"]
    keys = under_tokenizer(
        model="gemma4",
        tokens=[*controls, "<|tool_response>", "<0xC3>", "<0xA9>", "</s>", *pieces],
        token_type=[*[CONTROL] * 3, USER_DEFINED, BYTE, BYTE, *[NORMAL] * 8],
        merges=["▁ a", "a b", "\n \n"],
        scores=[-1000.0] * 11 + [0.0] * 3,  # By these, "ab" would merge first.
        bos_token_id=0,
        add_bos_token=False,
        suppress_tokens=[5],
    )
    model, text = opened(smallest_llama(tmp_path / "m.gguf", keys)), "ab abé\n\n"
    tokens = model.tokenizer.encode(text, add_special_tokens=True)
    assert tokens == [0, 11, 10, 9, 4, 5, 13]
    assert model.tokenizer.decode(tokens[1:]) == text
    assert model.eos_token_ids == {1, 2, 3}
    assert model.generation_defaults["suppress_tokens"] == [5]


def byte_level(path, pre, added=(), merges=()):
    tokens = [*added, *(merge.replace(" ", "") for merge in merges), "a", "b", "ab", "à", "¤", "¾"]
    keys = under_tokenizer(model="gpt2", pre=pre, tokens=tokens, merges=["a b", *merges])
    return opened(smallest_llama(path, keys))


def test_qwen35_keeps_a_mark_with_its_letter(tmp_path):
    """The bytes of the vowel sign U+093E print as à¤¾. A merge cannot cross a split."""
    for pre, count in ("qwen35", 3), ("qwen2", 4):
        tokenizer = byte_level(tmp_path / f"{pre}.gguf", pre, merges=["a à"]).tokenizer
        assert len(tokenizer.encode("a\u093e", add_special_tokens=False)) == count


def test_harmony_ends_at_a_reply_or_a_call_but_not_after_a_message(tmp_path):
    harmony = byte_level(tmp_path / "a.gguf", "gpt-4o", ["<|end|>", "<|return|>", "<|call|>"])
    assert harmony.eos_token_ids == {1, 2}
    assert byte_level(tmp_path / "b.gguf", "gpt-4o", ["<|end|>"]).eos_token_ids == {0}
