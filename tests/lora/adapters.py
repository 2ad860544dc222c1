"""Adapters in peft's format, written without it, and the models that they stand for."""

import copy
import json
import math

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from core import LLM, LoRARequest, SamplingParams
from core.config import NO_SPECULATION
from tests.models.oracle import TOLERANCE, logprobs_of, random_prompts

PROMPTS = random_prompts(5, 37, 20, 9)
SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=3)
TENSORS = "adapter_model.safetensors"


def engine(folder, device="cpu", **options):
    usual = {"dtype": "float32", "speculative_config": NO_SPECULATION, "max_model_len": 64}
    return LLM(folder, device=device, **usual | options)


def request(folder, name="a"):
    return LoRARequest(name, 1, folder)


def write_adapter(model, folder, seed=0, only="", base=None, **settings):
    """Adapts the linear layers whose names hold `only`. Returns a copy of `model`, merged."""
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 6} | settings
    settings["base_model_name_or_path"] = base and str(base)
    rank, merged, tensors = settings["r"], copy.deepcopy(model), {}
    scale = settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    rng = torch.Generator().manual_seed(seed)
    for name, module in merged.named_modules():
        is_conv1d = type(module).__name__ == "Conv1D"
        if only in name and (is_conv1d or isinstance(module, torch.nn.Linear)):
            matrix = module.weight.data.T if is_conv1d else module.weight.data
            a = torch.randn(rank, matrix.shape[1], generator=rng) * 0.1
            b = torch.randn(matrix.shape[0], rank, generator=rng) * 0.1
            total = matrix + scale * b @ a
            module.weight = torch.nn.Parameter(total.T if is_conv1d else total)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / TENSORS)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / TENSORS).items()}
    change(tensors)
    save_file(tensors, folder / TENSORS)


def scored(llm, adapters=None, prompts=PROMPTS, params=SCORED):
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def bits(results):
    return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in results]


def assert_matches(results, models):
    """Each result has the log-probabilities of its model."""
    for result, model in zip(results, models, strict=True):
        output = result.outputs[0]
        expected = logprobs_of(model, result.prompt_token_ids + output.token_ids[:-1])
        positions = (result.prompt_logprobs or [None])[1:] + output.logprobs
        for entries, row in zip(positions, expected[-len(positions) :], strict=True):
            ours = [entry.logprob for entry in entries.values()]
            np.testing.assert_allclose(ours, row[list(entries)], atol=TOLERANCE, rtol=0)
