"""The hybrid, MoE and latent families, from their published configs, through the whole engine."""

import copy
import functools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.graph.ops import weights_of
from core.loader.model_info import load_model_info
from core.testing.models import randomise
from tests.graph.ranks import logits_of
from tests.models.oracle import TOLERANCE, assert_agrees, logprobs_of
from tests.models.recent_configs import RECENT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_torch_thread")]

DECODED = 40
TOKENS = np.random.default_rng(0).integers(3, 333, 64).tolist()
PROMPTS = [TOKENS[:37], TOKENS[:35] + TOKENS[50:55], TOKENS[40:59], TOKENS[63:]]
"""The first two share two blocks."""
OPTIONS = {"device": "cpu", "dtype": "float32", "max_logprobs": -1, "block_size": 16}

every_model = pytest.mark.parametrize("name", RECENT)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(name)` is a folder with the published config, and the model, towers and all."""

    @functools.cache
    def save(name):
        config, folder = RECENT[name], tmp_path_factory.mktemp("recent")
        keys = {key: copy.deepcopy(config[key]) for key in config if key != "auto_map"}
        has_towers = "text_config" in config
        kind = "AutoModelForImageTextToText" if has_towers else "AutoModelForCausalLM"
        model = getattr(transformers, kind).from_config(
            transformers.AutoConfig.for_model(**keys),
            attn_implementation="eager",
            experts_implementation="eager",
            dtype=torch.float32,
        )
        randomise(model)
        model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return folder, model.eval()

    return save


def generate(llm, prompts):
    params = SamplingParams(temperature=0, max_tokens=DECODED + 1, ignore_eos=True, logprobs=5)
    return llm.generate(prompts, params, use_tqdm=False)


def record_steps(llm, monkeypatch):
    """For each step, each sequence's (new tokens, tokens that it has left)."""
    scheduler, steps = llm._engine.scheduler, []
    schedule = scheduler.schedule

    def recorded(*arguments, **options):
        chunks = schedule(*arguments, **options)
        steps.append([(count, sequence.uncomputed) for sequence, count in chunks])
        return chunks

    monkeypatch.setattr(scheduler, "schedule", recorded)
    return steps


@every_model
def test_a_crowded_cpu_gives_the_bits_of_a_request_alone(name, saved, monkeypatch, caplog):
    monkeypatch.setenv("CORE_CPU_THREADS", "1")
    folder, model = saved(name)
    llm = LLM(folder, enable_prefix_caching=False, max_num_seqs=1, **OPTIONS)
    alone = assert_agrees(llm, model, PROMPTS, new_tokens=DECODED + 1)

    llm = LLM(folder, num_gpu_blocks_override=9, max_num_batched_tokens=21, **OPTIONS)
    steps = record_steps(llm, monkeypatch)
    crowded = generate(llm, PROMPTS[:1]) + generate(llm, PROMPTS[1:])
    assert any(1 < count < left for step in steps for count, left in step), "No chunks"
    assert any({left > 1 for _, left in step} == {True, False} for step in steps), "None mixed"
    assert llm._engine.scheduler.preemptions
    assert crowded[1].num_cached_tokens
    for one, other in zip(crowded, alone, strict=True):
        assert one.outputs[0].logprobs == other.outputs[0].logprobs
    ours = " ".join(each.getMessage() for each in caplog.records if each.name.startswith("core"))
    for complaint in "slow path", "slower", "Ignoring":
        assert complaint not in ours


@every_model
def test_on_two_ranks_in_two_stages(name, saved):
    folder, model = saved(name)
    graph = load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True)).graph
    logits = torch.from_numpy(logits_of(graph, 2, 2, TOKENS[:55], decoded=DECODED))
    expected = logprobs_of(model, TOKENS[:55], first=2)
    np.testing.assert_allclose(logits.log_softmax(-1), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(
    ("name", "split"),
    [("Qwen3.5-35B-A3B", "tensor"), ("DeepSeek-V3", "tensor"), ("Nemotron-H", "pipeline")],
)
def test_in_two_processes(name, split, saved):
    folder, model = saved(name)
    llm = LLM(folder, max_num_batched_tokens=21, **{f"{split}_parallel_size": 2}, **OPTIONS)
    try:
        assert_agrees(llm, model, PROMPTS[:3], new_tokens=DECODED + 1)
    finally:
        llm.close()


@every_model
def test_bfloat16_is_as_close_as_that_of_transformers(name, saved):
    folder, model = saved(name)
    exact = logprobs_of(model, TOKENS)[:-1]
    llm = LLM(folder, **OPTIONS | {"dtype": "bfloat16"})
    (result,) = llm.generate([TOKENS], SamplingParams(max_tokens=1, prompt_logprobs=-1))
    ours = [[row[token].logprob for token in sorted(row)] for row in result.prompt_logprobs[1:]]
    theirs = logprobs_of(copy.deepcopy(model).bfloat16(), TOKENS)[:-1]
    # Medians, since rounding may send a token to another expert.
    assert np.median(abs(ours - exact)) <= 1.5 * np.median(abs(theirs - exact))


def described(folder):
    """A graph's ops and the values of its weights, however the checkpoint names them."""
    nodes = load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True)).graph.nodes
    return [(node.op.name, [w.read().tobytes() for w in weights_of(node.op)]) for node in nodes]


@every_model
def test_as_transformers_holds_it_today(name, saved, tmp_path, caplog):
    """Its config has today's spelling, and its tensors the names and layouts of its modules."""
    folder, model = saved(name)
    model.config.save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert described(tmp_path) == described(folder)
    assert "Ignoring" not in caplog.text


def spare_layer(tensors):
    last = {key: tensor for key, tensor in tensors.items() if ".layers.1." in key}
    spare = {key.replace(".1.", ".2.", 1): tensor.clone() for key, tensor in last.items()}
    return tensors | spare | {"model.layers.2.eh_proj.weight": torch.zeros(60, 120)}


def mtp_head(tensors):
    return tensors | {"mtp.layers.0.norm.weight": torch.zeros(60), "mtp.fc.weight": torch.zeros(1)}


def unshared_keys(tensors):
    prefix = "model.language_model.layers.4.self_attn"
    return tensors | {
        f"{prefix}.{n}.weight": torch.zeros(1) for n in ("k_proj", "v_proj", "k_norm")
    }


def transposed_experts(tensors):
    stacks = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj")}
    assert stacks
    inputs_first = {"gate_up_proj": (11, 60, 26), "down_proj": (11, 13, 60)}
    return tensors | {
        key: tensor.mT.contiguous()
        for key, tensor in stacks.items()
        if tensor.shape != inputs_first[key.rpartition(".")[2]]
    }


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("DeepSeek-V3", spare_layer, "model.layers.1.mlp.experts.11.up_proj.weight"),
        ("GLM-4.7", spare_layer, "model.layers.1.mlp.gate.e_score_correction_bias"),
        ("Qwen3.5-27B", mtp_head, "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("Qwen3-Next", mtp_head, "model.layers.0.mlp.experts.10.gate_proj.weight"),
        ("Nemotron-3-Super", mtp_head, "backbone.layers.1.mixer.experts.11.up_proj.weight"),
        ("gemma-4-E2B", unshared_keys, "model.embed_audio.embedding_projection.weight"),
        ("Qwen3-VL-30B-A3B", transposed_experts, "model.language_model.norm.weight"),
        ("granite-4.0-h-tiny", dict, "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("Llama-4-Scout", dict, "language_model.lm_head.weight"),
        ("Mistral-Small-3.1", dict, "language_model.model.norm.weight"),
    ],
    ids=lambda value: value if value in RECENT else "",
)
def test_what_else_the_published_checkpoint_holds(name, change, expected, saved, edited, caplog):
    folder = edited(saved(name)[0])
    tensors = change(load_file(folder / "model.safetensors"))
    assert expected in tensors
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert described(folder) == described(saved(name)[0])
    assert "Ignoring" not in caplog.text


def test_a_layer_too_many_is_not_taken_for_an_mtp_head(saved, edited):
    with pytest.raises(ValueError, match=r"no place for, such as model\.layers\.1\."):
        described(edited(saved("DeepSeek-V3")[0], config={"num_hidden_layers": 1}))
