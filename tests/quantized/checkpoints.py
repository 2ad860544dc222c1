"""Quantised checkpoints, each beside its weights expanded to floats for transformers to run."""

import json
import re
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.loader.quantization.methods import read_quantization
from core.weights.checkpoint import Checkpoint
from tests.graph.ranks import logits_of
from tests.models.oracle import logprobs_of

TOKENS = np.random.default_rng(0).integers(3, 333, 14).tolist()
SIZES = {"intermediate_size": 160}
PROJECTIONS = r"(_proj|\.w[123])(\.weight)?$"


def save(tensors, folder):
    copies = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def describe(folder, config, file="config.json"):
    path = folder / file
    if file == "config.json":
        config = json.loads(path.read_text()) | {"quantization_config": config}
    path.write_text(json.dumps(config))


def lone_module(folder, tensors, config, file="config.json"):
    """A checkpoint that has only these tensors, of a module called "m"."""
    (folder / "config.json").write_text("{}")
    describe(folder, config, file)
    save({f"m.{leaf}": each for leaf, each in tensors.items()}, folder)
    return folder


def opened(folder):
    return Checkpoint.open([folder / "model.safetensors"], read_quantization(folder, {}))


def _stack(name, stack, quantize, transposed):
    """The tensors of a stack's matrices are stacked too, under names without "weight"."""
    results = [quantize(matrix.T if transposed else matrix) for matrix in stack]
    values = torch.stack([each.T if transposed else each for each, _ in results])
    tensors = {}
    for leaf in results[0][1]:
        parts = torch.stack([each[leaf] for _, each in results])
        if transposed and parts.ndim == 3 and "blocks" not in results[0][1]:
            parts = parts.transpose(1, 2)
        suffix = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(leaf, f"_{leaf}")
        tensors[name + suffix] = parts
    return values, tensors


def quantized(original, target, form, names=PROJECTIONS, transposed=False):
    """The folders of the checkpoint and of its floats.

    `transposed` is whether the stacks, or else the matrices, are [inputs, outputs].
    """
    folders = target / "quantized", target / "expanded"
    packed, expanded = {}, {}
    tensors = load_file(original / "model.safetensors")
    has_stacks = any(each.ndim == 3 and name.endswith("_proj") for name, each in tensors.items())
    for name, tensor in tensors.items():
        if not re.search(names, name) or tensor.ndim < 2:
            values, parts = tensor, {name: tensor}
        elif tensor.ndim == 3:
            values, parts = _stack(name, tensor.float(), form.quantize, transposed)
        else:
            turn = torch.t if transposed and not has_stacks else torch.clone
            values, leaves = form.quantize(turn(tensor.float()))
            values = turn(values)
            parts = {name.removesuffix("weight") + leaf: each for leaf, each in leaves.items()}
        expanded[name] = values
        packed |= parts
    for folder, contents in zip(folders, (packed, expanded), strict=True):
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save(contents, folder)
    describe(folders[0], form.config, form.file)
    return folders


def graph_of(folder, **options):
    return load_model_info(EngineConfig(model=folder, skip_tokenizer_init=True, **options)).graph


def in_transformers(folder):
    options = {"attn_implementation": "eager"}
    if "expert" in (folder / "config.json").read_text() and hasattr(torch, "_grouped_mm"):
        options["experts_implementation"] = "eager"
    return logprobs_of(AutoModelForCausalLM.from_pretrained(folder, **options).float(), TOKENS)


def in_core(llm):
    """[position, vocabulary], like `in_transformers` without its last position."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=-1)
    (result,) = llm.generate([TOKENS], params, use_tqdm=False)
    return np.array([[row[t].logprob for t in range(333)] for row in result.prompt_logprobs[1:]])


def on_torch(graph, ranks):
    """Without the first two positions."""
    logits = torch.as_tensor(np.asarray(logits_of(graph, ranks, 1, TOKENS)))
    return logits.log_softmax(-1).numpy()


def distance(found, expected):
    return float(np.sqrt(np.mean(np.square(found - expected))))


def assert_runs_as_expanded(folder, expected, unquantized, exact=True):
    """On two torch ranks, and on the CPU, where 16 bits err, but far less than the format does."""
    graph = graph_of(folder)
    assert any(weight.encoding for weight in graph.weights)
    bound = 1e-4 if exact else distance(unquantized, expected) / 20
    assert distance(on_torch(graph, 2), expected[2:]) < bound
    found = in_core(LLM(folder, device="cpu", dtype="float32", max_logprobs=-1))
    assert distance(found, expected[:-1]) < max(bound, distance(unquantized, expected) / 100)
    # By the median position, since any rounding may change a token's experts at a near tie.
    found = in_core(LLM(folder, device="cpu", dtype="float16", max_logprobs=-1))
    assert np.median(list(map(distance, found, expected))) < distance(unquantized, expected) / 5
