"""Published configs, made tiny, through `LLM` in each precision."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from tests.graph.ranks import logits_of
from tests.models.oracle import logprobs_of
from tests.models.published_configs import PUBLISHED
from tests.models.variants import MODERN, is_known

TOKENS = np.random.default_rng(0).integers(3, 333, 43).tolist()
NEED_5 = {"Mistral-v0.1", "Qwen2.5", "Phi-3-mini-4k", "Phi-4-mini"}
"""transformers 4.44 cannot judge their windows and ropes."""


def random_model(config):
    """Its weights are the same numbers in bfloat16."""
    keys = {key: copy.deepcopy(config[key]) for key in config if key != "auto_map"}
    settings = AutoConfig.for_model(**keys)
    settings._experts_implementation = "eager"
    model = AutoModelForCausalLM.from_config(
        settings, attn_implementation="eager", torch_dtype=torch.float32
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.float().requires_grad_(False).named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        mean = float(is_gain and "gemma" not in config["model_type"])
        spread = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        parameter.copy_(parameter.normal_(mean, spread, generator=generator).bfloat16())
    return model.eval()


def scored_by_core(folder, dtype):
    limits = {"max_model_len": 64, "max_num_batched_tokens": 13, "max_logprobs": -1}
    llm = LLM(folder, device="cpu", dtype=dtype, **limits)
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1)
    (result,) = llm.generate([TOKENS], params, use_tqdm=False)
    return np.array([[row[t].logprob for t in sorted(row)] for row in result.prompt_logprobs[1:]])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if MODERN or name not in NEED_5])
def test_in_each_precision_and_on_three_ranks_in_two_stages(name, tmp_path):
    config = PUBLISHED[name]
    if not is_known(config["model_type"], tmp_path):
        return
    model = random_model(config)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))

    graph = load_model_info(EngineConfig(model=tmp_path, max_model_len=64)).graph
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0, 2:]
    np.testing.assert_allclose(logits_of(graph, 3, 2, TOKENS), logits, atol=1e-4, rtol=0)

    exact = logprobs_of(model, TOKENS)[:-1]
    np.testing.assert_allclose(scored_by_core(tmp_path, "float32"), exact, atol=1e-4, rtol=0)
    # Medians, since rounding may send a token to another expert.
    theirs = np.median(abs(logprobs_of(model.bfloat16(), TOKENS)[:-1] - exact))
    for dtype in "bfloat16", "float16":
        assert np.median(abs(scored_by_core(tmp_path, dtype) - exact)) <= theirs
