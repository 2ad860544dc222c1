"""The arguments of `LLM`, and the files of a model."""

import huggingface_hub
import pytest
import torch

from core import LLM, SamplingParams
from tests.api.cases import CHAT, complete, greedy


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the Hub: serves the folders in `hub.repositories`, and notes each call."""

    def download(name, **options):
        download.calls.append((name, options))
        if name not in download.repositories:
            raise OSError("404: Repository Not Found")
        return str(download.repositories[name])

    download.calls, download.repositories = [], {}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return download


def test_what_wrappers_pass_is_accepted(tiny, tiny_folder, caplog):
    llm = LLM(
        model=str(tiny_folder), tokenizer=None, revision=None, tokenizer_revision=None,
        download_dir=None, trust_remote_code=False, device="cpu", dtype="auto", max_model_len=None,
        seed=1234, gpu_memory_utilization=0.9, max_num_seqs=None, max_num_batched_tokens=None,
        block_size=None, enable_prefix_caching=None, enable_chunked_prefill=False,
        tensor_parallel_size=1, enforce_eager=True, quantization=None, tokenizer_mode="auto",
        enable_lora=False, max_lora_rank=16, disable_log_stats=True, swap_space=4,
        disable_custom_all_reduce=True, config_format="auto", runner="generate",
    )  # fmt: skip
    assert complete(llm, [5, 6], logprobs=1) == complete(tiny, [5, 6], logprobs=1)
    assert "no effect" in caplog.text and "swap_space" in caplog.text
    assert "has no tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("given", "dtype"),
    [("auto", "float32"), ("half", "float16"), ("float", "float32"), (torch.bfloat16, "bfloat16")],
)
def test_dtype_spellings(given, dtype, tiny_folder):
    llm = LLM(tiny_folder, device=torch.device("cpu"), dtype=given)
    assert (llm.device, llm._engine.runner.settings.dtype) == ("cpu", dtype)


def test_hub_options_reach_the_hub(hub, tiny_folder, smol_folder, tmp_path):
    hub.repositories = {"some/model": tiny_folder, "some/tokenizer": smol_folder}
    llm = LLM(
        "some/model",
        "some/tokenizer",
        device="cpu",
        revision="v1",
        tokenizer_revision="v2",
        download_dir=tmp_path,
        hf_token="token",
        chat_template="{{ messages[0].content }}",
    )
    assert [(name, o["revision"], o["cache_dir"], o["token"]) for name, o in hub.calls] == [
        ("some/model", "v1", str(tmp_path), "token"),
        ("some/tokenizer", "v2", str(tmp_path), "token"),
    ]
    assert llm.chat([{"role": "user", "content": "1"}], greedy())[0].prompt == "1"


def test_an_unknown_hub_model(hub):
    with pytest.raises(ValueError, match=r"'no/such' is not a folder.*Check the name.*Not Found"):
        LLM("no/such", device="cpu")


def test_generation_config_applies_only_without_params(tiny, tiny_folder, edited):
    defaults = {"temperature": 0.5, "top_k": 1, "repetition_penalty": 1.2}
    folder = edited(
        tiny_folder, generation_config=defaults | {"max_new_tokens": 5, "do_sample": True}
    )
    llm = LLM(folder, device="cpu")
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=5, **defaults)
    assert llm.generate([5])[0].outputs[0] == complete(tiny, [5], max_tokens=5, **defaults)
    params = SamplingParams(seed=1)
    assert llm.generate([5], params)[0].outputs == tiny.generate([5], params)[0].outputs

    llm = LLM(folder, device="cpu", generation_config="vllm")
    assert llm.get_default_sampling_params() == SamplingParams()
    overrides = {"override_generation_config": {"top_k": 7}}
    llm = LLM(tiny_folder, device="cpu", generation_config=folder, **overrides)
    expected = SamplingParams(max_tokens=5, **defaults | {"top_k": 7})
    assert llm.get_default_sampling_params() == expected


def test_an_unusable_default_matters_only_when_it_is_used(tiny_folder, edited):
    llm = LLM(edited(tiny_folder, generation_config={"top_p": 5}), device="cpu")
    complete(llm, [5])
    with pytest.raises(ValueError, match=r"generation_config\.json.*top_p=5"):
        llm.generate([5])


def test_eos_tokens_come_from_config_json_only_without_a_generation_config(tiny_folder, edited):
    def ends(token):
        output = complete(LLM(folder, device="cpu"), [5], allowed_token_ids=[token])
        return output.finish_reason == "stop"

    folder = edited(tiny_folder, config={"eos_token_id": 8}, generation_config={"eos_token_id": 9})
    assert ends(9) and not ends(8)
    (folder / "generation_config.json").unlink()
    assert ends(8)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_generation_config_saved_on_windows(encoding, tiny_folder, edited):
    folder = edited(tiny_folder)
    (folder / "generation_config.json").write_bytes('{\r\n"top_k": 7}\r\n'.encode(encoding))
    assert LLM(folder, device="cpu").get_default_sampling_params().top_k == 7


def test_json_in_another_encoding_is_refused_with_the_remedy(tiny_folder, edited):
    folder = edited(tiny_folder)
    (folder / "config.json").write_bytes('{"author": "Zoé"}'.encode("latin-1"))
    with pytest.raises(ValueError, match=r"config\.json .*save it as UTF-8"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_broken_file_is_named(name, smol_folder, edited):
    folder = edited(smol_folder)
    (folder / name).write_text('{"a": 1,')
    with pytest.raises(ValueError, match=f"{name} is not valid JSON"):
        LLM(folder, device="cpu")


def test_a_model_without_a_chat_template(smol_folder, tiny_folder, edited):
    tokenizer = edited(smol_folder, tokenizer_config={"chat_template": None})
    with pytest.raises(ValueError, match="no chat template; pass chat_template"):
        LLM(tiny_folder, tokenizer, device="cpu").chat(CHAT)
