"""`LLM.update_weights`, `sleep` and `wake_up`."""

import gc
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from core import LLM, BackendError, SamplingParams
from core.config import NO_SPECULATION
from core.testing.models import randomise, tiny_model
from tests.models.oracle import assert_agrees, logprobs_of, random_prompts
from tests.weights.gguf_conversion import convert

OPTIONS = {"device": "cpu", "num_gpu_blocks_override": 32, "speculative_config": NO_SPECULATION}
PROMPTS = random_prompts(40)
PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def model(tmp_path):
    return tiny_model(
        "llama", tmp_path, tie_word_embeddings=True, hidden_size=96, intermediate_size=64
    )


@pytest.fixture
def llm(model, tmp_path):
    return LLM(tmp_path, **OPTIONS)


def reply(llm):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False)[0].outputs[0].logprobs


def trained(model, seed=1):
    randomise(model, seed)
    return model.named_parameters()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        {"quantization": "int4"},
        pytest.param({"tensor_parallel_size": 2, "quantization": "int8"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_bits_are_those_of_a_fresh_load_also_after_a_sleep(options, model, tmp_path):
    llm = LLM(tmp_path, **OPTIONS | options)
    before = reply(llm)
    cache = sorted(Path(os.environ["CORE_CACHE_DIR"]).rglob("*"))
    llm.update_weights(trained(model))
    (result,) = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert result.num_cached_tokens == 0
    llm.sleep()
    assert llm.wake_up()
    assert sorted(Path(os.environ["CORE_CACHE_DIR"]).rglob("*")) == cache
    model.save_pretrained(tmp_path / "new")
    expected = reply(LLM(tmp_path / "new", **OPTIONS | options))
    assert result.outputs[0].logprobs == reply(llm) == expected != before


@pytest.mark.parametrize(
    "form",
    [
        lambda t: t.t().contiguous().t(),
        lambda t: t.double(),
        lambda t: t.half(),
        lambda t: t.bfloat16(),
        lambda t: t.to(torch.float8_e5m2),
        lambda t: np.asfortranarray(t.detach().numpy(), ">f8"),
        lambda t: t.detach().numpy().astype("f2"),
    ],
)
def test_any_floats_in_any_layout(form, llm, model):
    for _, tensor in trained(model):
        tensor.data = tensor.data.to(torch.float8_e5m2).float()  # Exact in every form.
    llm.update_weights((name, form(tensor)) for name, tensor in model.named_parameters())
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


@pytest.mark.parametrize("method", ["update_weights", "stage_weights"])
def test_parts_accumulate_and_each_is_copied_at_once(method, llm, model):
    for name, tensor in trained(model):
        given = tensor.detach().clone()
        getattr(llm, method)([(name, given)])
        given.fill_(torch.nan)
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_a_generator_may_reuse_its_buffer(llm, model):
    def pairs(buffer):
        for name, tensor in trained(model):
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor.detach())

    llm.update_weights(pairs(torch.empty(1 << 16)))
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_what_is_staged_reaches_the_engine_once(llm, model, monkeypatch):
    calls, update = [], llm._engine.update_weights
    monkeypatch.setattr(llm._engine, "update_weights", lambda c: calls.append(update(c)))
    for pair in trained(model):
        llm.stage_weights([pair])
    reply(llm), reply(llm)
    assert len(calls) == 1


def test_bad_input_changes_nothing_and_costs_no_open_request(llm, model):
    before, ones = reply(llm), torch.ones(96)
    stream = llm.stream(PROMPTS, PARAMS)
    pieces = [next(stream)]
    good = [(name, tensor) for name, tensor in trained(model) if name != NORM]
    for message, bad in [
        ("'model.nrom.weight' .did you mean 'model.norm", ("model.nrom.weight", ones)),
        ("no tensor named", ("model.layers.9.input_layernorm.weight", ones)),
        ("no tensor named", ("model.visual.norm.weight", ones)),
        ("merge a PEFT model", (QUERY.replace("weight", "lora_A.default.weight"), ones)),
        (r"shape \[1, 96\], but the model's is \[96\]", (NORM, ones[None])),
        ("dtype torch.int64", (NORM, ones.long())),
        ("dtype torch.complex64", (NORM, ones.cfloat())),
        ("dtype int8", (NORM, np.ones(96, "i1"))),
        ("is a list", (NORM, ones.tolist())),
        ("meta device", (NORM, ones.to("meta"))),
        ("sparse", (NORM, ones.to_sparse())),
        ("NaN or infinity", (NORM, torch.cat([-ones[1:], torch.tensor([torch.nan])]))),
        ("NaN or infinity", (NORM, torch.cat([ones[1:], torch.tensor([-torch.inf])]).bfloat16())),
        ("NaN or infinity", (NORM, np.full(96, 1e300))),
        ("given twice", good[1]),
        ("name the same weights", (good[1][0].removeprefix("model."), good[1][1])),
        ("this model ties them", ("lm_head.weight", good[0][1] + 1)),
        ("one entry is a Tensor", ones),
    ]:  # fmt: skip
        for call in llm.update_weights, llm.stage_weights:
            with pytest.raises(ValueError, match=message):
                call([*good, bad])
    with pytest.raises(ValueError, match=r"named_parameters\(\), not a LlamaForCausalLM"):
        llm.update_weights(model)
    assert [row for each in [*pieces, *stream] for row in each.outputs[0].logprobs] == before
    assert reply(llm) == before


def test_a_tensor_of_megabytes_is_copied_and_checked_to_its_end(tmp_path):
    model = tiny_model("llama", tmp_path, hidden_size=96, vocab_size=5000)
    llm, table = LLM(tmp_path, **OPTIONS), dict(trained(model))["model.embed_tokens.weight"]
    llm.update_weights(model.named_parameters())
    spoilt = table.detach().numpy().copy()
    spoilt[-1, -1] = np.inf
    with pytest.raises(ValueError, match="NaN or infinity"):
        llm.update_weights({"model.embed_tokens.weight": spoilt})
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_a_value_that_float16_cannot_hold_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="70000, which overflows float16"):
        LLM(tmp_path, dtype="float16", **OPTIONS).update_weights({NORM: np.full(96, -7e4)})


def test_a_quantised_tensor_is_refused_by_name_and_a_float_one_beside_it_is_not(model, tmp_path):
    llm = LLM(convert(model, tmp_path / "m.gguf", "llama", {}, ["Q8_0"]), **OPTIONS)
    before = reply(llm)
    with pytest.raises(ValueError, match=f"{QUERY} is quantised"):
        llm.update_weights({QUERY: model.get_parameter(QUERY)})
    llm.update_weights({NORM: torch.ones(96)})
    assert reply(llm) != before


def test_an_open_request_goes_on_as_if_the_new_weights_had_read_all_of_it(llm, model):
    stream = llm.stream(PROMPTS, PARAMS)
    first = next(stream).outputs[0].token_ids
    llm.update_weights(trained(model))
    rest = [each.outputs[0] for each in stream]
    tokens = [token for each in rest for token in each.token_ids]
    found = [row[t].logprob for each in rest for t, row in zip(each.token_ids, each.logprobs)]  # noqa: B905
    expected = logprobs_of(model, PROMPTS[0]["prompt_token_ids"] + first + tokens[:-1])
    np.testing.assert_allclose(found, expected[-len(tokens) :].max(-1), atol=1e-4)
    assert len(first + tokens) == 6


def test_earlier_values_are_let_go(llm, model):
    def held():
        return [weakref.ref(each.source.held) for each in llm._shared._version.tensors.values()]

    llm.update_weights(trained(model))
    first = held()
    llm.update_weights(trained(model, 2))
    second = held()
    gc.collect()
    assert not any(each() is not None for each in first)
    llm.sleep(level=2)
    gc.collect()
    assert second and not any(each() is not None for each in second)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_what_sleep_does_with_open_requests(mode, llm):
    expected, stream = reply(llm), llm.stream(PROMPTS, PARAMS)
    pieces = [next(stream)]
    llm.sleep(mode=mode)
    with pytest.raises(BackendError, match=r"asleep; call wake_up\(\)"):
        reply(llm)
    if mode == "keep":
        llm.wake_up()
    pieces += stream
    rows = [row for each in pieces for row in each.outputs[0].logprobs]
    reason = pieces[-1].outputs[0].finish_reason
    assert (reason, rows) == (("abort", expected[:1]) if mode == "abort" else ("length", expected))


def test_the_calls_of_trl(llm, model):
    for seed in 1, 2:
        llm.sleep(level=2)
        assert not llm.wake_up(tags=["weights"]) and llm.is_sleeping()
        for pair in trained(model, seed):
            llm.stage_weights([pair])
        llm.reset_prefix_cache()
        with pytest.raises(BackendError, match=r"wake_up\(tags=\['kv_cache'\]\)"):
            reply(llm)
        assert llm.wake_up(tags=["kv_cache"]) and not llm.is_sleeping()
        assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_level_2_never_serves_the_weights_from_before_an_update(llm, model):
    before = reply(llm)
    llm.sleep(level=2), llm.sleep(), llm.wake_up(), llm.wake_up()
    assert reply(llm) == before
    llm.update_weights(trained(model))
    llm.sleep(level=2), llm.wake_up()
    llm.update_weights(pair for pair in model.named_parameters() if pair[0] != NORM)
    with pytest.raises(BackendError, match=f"discarded .* {NORM}"):
        reply(llm)
    llm.stage_weights({NORM: model.get_parameter(NORM)})
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_a_checkpoint_that_is_saved_over_is_never_read_again(llm, model, tmp_path):
    llm.sleep()
    trained(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="changed"):
        llm.wake_up()
    assert llm.is_sleeping()
    llm.update_weights(trained(model, 2))
    llm.wake_up()
    assert_agrees(llm, model, PROMPTS, new_tokens=2)
    llm.sleep(level=2), llm.wake_up()
    with pytest.raises(BackendError, match="discarded"):
        reply(llm)
    for pair in trained(model, 3):
        llm.update_weights([pair])
    assert_agrees(llm, model, PROMPTS, new_tokens=2)


def test_an_interrupted_update_or_sleep_leaves_the_engine_as_it_was(llm, model, monkeypatch):
    before, runner = reply(llm), llm._engine.runner

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "replace_weights", interrupt)
        patch.setattr(runner, "sleep", interrupt)
        for call in llm.sleep, lambda: llm.update_weights(trained(model)):
            with pytest.raises(KeyboardInterrupt):
                call()
    assert not llm.is_sleeping() and reply(llm) == before


def test_bad_arguments_and_a_closed_engine(llm):
    for call, message in [
        (lambda: llm.sleep(level=0), "no level 0"),
        (lambda: llm.sleep(mode="drop"), "mode='drop'"),
        (lambda: llm.wake_up(["cache"]), "a list of some of"),
        (lambda: llm.wake_up("weights"), "a list of some of"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not llm.is_sleeping()
    llm.close()
    for call in llm.sleep, lambda: llm.update_weights({NORM: np.ones(96)}):
        with pytest.raises(RuntimeError, match="closed"):
            call()
