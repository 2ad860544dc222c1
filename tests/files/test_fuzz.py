"""Whatever is done to a file, its parser gives a result or a clear error, under a memory cap."""

import io
import json
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import save

from core.cli.config_file import words_from
from core.config import EngineConfig
from core.loader import hf_config
from core.loader.hub import ModelSource
from core.loader.model_info import load_model_info
from core.models import FAMILIES
from core.models.multimodal import WRAPPERS
from core.testing.models import tiny_config
from core.weights import gguf
from core.weights.checkpoint import Checkpoint
from tests.files.fuzzing import ODD_BYTES, ODD_VALUES, altered, fuzz, spliced
from tests.weights.gguf_files import smallest_llama

STATE = {"a.weight": torch.ones(3, 4), "b.weight": torch.ones(5, dtype=torch.bfloat16)}


def reader_of(path):
    def read(data):
        path.write_bytes(data)
        for stored in Checkpoint.open([path]).tensors.values():
            if stored.dtype in ("float32", "bfloat16") and stored.span:
                size = 4 if stored.dtype == "float32" else 2
                assert stored.offset + stored.span * size <= len(data)

    return read


def test_safetensors(tmp_path):
    data = save(STATE, {"format": "pt"})
    end = 8 + int.from_bytes(data[:8], "little")

    def make(rng):
        if rng.random() < 0.5:
            return spliced(rng, data)
        header = json.dumps(altered(rng, json.loads(data[8:end]))).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]

    fuzz(200, make, reader_of(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles(zipped, protocol, tmp_path):
    file = io.BytesIO()
    torch.save(STATE, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    data = file.getvalue()
    if not zipped:  # Its storages are named by their addresses, which differ from run to run.
        for number, name in enumerate(dict.fromkeys(re.findall(rb"\d{6,}", data))):
            data = data.replace(name, b"%0*d" % (len(name), number))
    opcodes = [bytes([code]) for code in b"r\x85\x8e\x96(Rbtuh0Q"]
    read = reader_of(tmp_path / "pytorch_model.bin")
    fuzz(200, lambda rng: spliced(rng, data, ODD_BYTES + opcodes), read)


def test_a_gguf_header(tmp_path):
    path = smallest_llama(tmp_path / "m.gguf", {"numbers": [1, 2], "words": ["a", "b"]})
    data = path.read_bytes()
    end = data.index(b"blk.0.ffn_norm") + 48

    def read(header):
        path.write_bytes(header + data[end:])
        gguf.read_contents([path])

    fuzz(200, lambda rng: spliced(rng, data[:end]), read)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_gguf_metadata_and_vocabulary(model, tmp_path):
    words = {
        "model": model, "pre": "gpt-2", "tokens": ["<unk>", "<s>", "a", "b", "ab", "▁"],
        "token_type": [2, 3, 1, 1, 1, 1], "scores": [0.0] * 6, "merges": ["a b"],
        "bos_token_id": 1, "eos_token_id": 1, "unknown_token_id": 0, "add_bos_token": True,
    }  # fmt: skip
    keys = {f"tokenizer.ggml.{name}": value for name, value in words.items()} | {
        "tokenizer.chat_template": "{{ bos_token }}", "general.sampling.temp": 0.5,
        "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0,
        "llama.rope.dimension_count": 16, "llama.attention.key_length": 16,
    }  # fmt: skip
    path = smallest_llama(tmp_path / "m.gguf", keys)
    file = gguf.read_contents([path])
    odd = [0, 1, -1, 5, 2**31, 2**63, 0.5, 1e300, float("nan"), True, "", "a", "a a", " ", [], [1]]

    def read(metadata):
        with mock.patch("core.loader.gguf.model.read_contents") as contents:
            contents.return_value = replace(file, metadata=metadata)
            opened = load_model_info(EngineConfig(model=path))
        if opened.tokenizer:
            opened.tokenizer.decode(opened.tokenizer.encode("ab é", add_special_tokens=True))

    read(file.metadata)
    fuzz(40, lambda rng: altered(rng, file.metadata, odd), read)


ROPE = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "beta_fast": 8}
WRAPPED = {"gemma3": "gemma3_text", "mistral3": "ministral3"}
"""Two stand for all, which are unwrapped by the same code."""


@pytest.mark.parametrize("family", [*sorted(FAMILIES.keys() - WRAPPERS), *WRAPPED])
def test_a_config(family, tmp_path):
    decoder = WRAPPED.get(family, family)
    config = {"model_type": decoder} | tiny_config(decoder)
    if decoder not in ("gpt2", "opt", "phi3", "gemma4_text"):
        config |= {"rope_theta": 1e4, "rope_scaling": ROPE, "rms_norm_eps": 1e-5, "head_dim": 16}
    if family in WRAPPED:
        config = {"model_type": family, "text_config": config}
    options = EngineConfig(model=tmp_path, load_format="dummy", model_impl="vllm")

    def read(given):
        (tmp_path / "config.json").write_text(json.dumps(given))
        load_model_info(options)

    if not hf_config.is_known(family):  # As the newer ones are to the oldest transformers.
        with pytest.raises(ValueError, match="upgrade transformers"):
            read(config)
        return
    read(config)
    fuzz(15, lambda rng: altered(rng, config), read)


def test_a_generation_config(tmp_path):
    given = dict.fromkeys(hf_config.SAMPLING_DEFAULTS, 1) | {"eos_token_id": [1, 2]}

    def make(rng):
        data = json.dumps(altered(rng, given)).encode()
        return spliced(rng, data) if rng.random() < 0.3 else data

    def read(data):
        (tmp_path / "generation_config.json").write_bytes(data)
        generation = hf_config.read_generation_config(tmp_path)
        hf_config.eos_token_ids(generation), hf_config.default_sampling(generation)

    fuzz(200, make, read)


def test_an_index_of_shards(tmp_path):
    given = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}, "metadata": {}}
    for name in given["weight_map"].values():
        (tmp_path / name).touch()

    def read(index):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        ModelSource(str(tmp_path)).weight_files(tmp_path)

    fuzz(100, lambda rng: altered(rng, given, [*ODD_VALUES, "x" * 300, ".."]), read)


def test_a_file_of_flags(tmp_path):
    data = b"port: 1\napi-key: [a, 012]\nhf-overrides: {x: [1], y: z}\nenforce-eager: true\nseed:\n"
    fragments = b"""!!int !!bool !!timestamp !!set !!binary !!float ! << = ? - : , [ ] { } " &a *a
        2020-13-45 2020-01-01 1:2 0x_ ~ | --- \\ \xff \0 %YAML""".split()
    fragments += [b"\n", *(b" %s " % each for each in fragments)]

    def read(data):
        (tmp_path / "c.yaml").write_bytes(data)
        known = "--port --api-key --hf-overrides --enforce-eager --no-enforce-eager --seed"
        words_from(tmp_path / "c.yaml", known.split())

    fuzz(250, lambda rng: spliced(rng, data, fragments), read)
