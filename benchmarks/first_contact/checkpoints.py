"""Each case's checkpoint with random weights, and the model that transformers makes of it."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from benchmarks import gguf_shapes, random_gguf, random_quantized
from benchmarks.first_contact.cases import Case
from benchmarks.first_contact.session import Session
from benchmarks.floors import graph_of
from core.models import ENCODERS
from core.testing.models import tiny_config

FOLDER = "model"
TINY_QUANTIZED = {
    "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2,
    "num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 256,
}  # fmt: skip
"""The least that holds whole groups and blocks, in the order of `gguf_shapes.qwen3`."""


def sizes_of(case: Case, tiny: bool) -> dict[str, Any]:
    if not tiny:
        return copy.deepcopy(dict(case.config))
    if case.format:
        return {**case.config, **TINY_QUANTIZED}
    fewer = {"num_hidden_layers": 1} if case.family in ("llama", *ENCODERS) else {}
    sizes = copy.deepcopy(tiny_config(case.family)) | fewer
    sizes.pop("swiglu_limit", None)  # Transformers 5.17 ignores it.
    return sizes


def config_of(case: Case, tiny: bool) -> Any:
    """The weights' spread is such that attention and routing depend on their inputs."""
    sizes = sizes_of(case, tiny)
    spread = 1.2 * sizes["hidden_size"] ** -0.5
    return transformers.AutoConfig.for_model(case.family, **sizes, initializer_range=spread)


def model_class(case: Case) -> Any:
    return transformers.AutoModel if case.family in ENCODERS else transformers.AutoModelForCausalLM


def write(session: Session, case: Case) -> Path:
    folder, sizes = session.folder / FOLDER, sizes_of(case, session.setup.tiny)
    if case.format in random_quantized.CONFIGS:
        return random_quantized.write(case.format, folder, **sizes)
    if case.format:
        folder.mkdir()
        path = folder / "model.gguf"
        random_gguf.write(
            path, gguf_shapes.qwen3(*(sizes[key] for key in TINY_QUANTIZED)), case.format
        )
        return path
    with torch.device("meta"):
        model = model_class(case).from_config(
            config_of(case, session.setup.tiny), dtype=session.dtype
        )
    with session.scope():  # The host would take far longer to draw them.
        model.to_empty(device="cpu").to(session.device).initialize_weights()
        for vector in (each for each in model.parameters() if each.dim() == 1):
            vector.add_(0.1 * torch.randn_like(vector))  # Or gains are all 1, and biases 0.
        model.to("cpu").tie_weights()
    model.save_pretrained(folder)
    return folder


def load(session: Session, case: Case, path: Path) -> Any:
    """On the host, in floats of 16 bits."""
    # Only eager attention honours every option, and only eager experts accept every width.
    given: dict[str, Any] = {"dtype": session.dtype, "attn_implementation": "eager"}
    given |= {"experts_implementation": "eager"}
    if path.is_file():
        return model_class(case).from_pretrained(path.parent, gguf_file=path.name, **given)
    if case.format == "mxfp4":
        given["quantization_config"] = Mxfp4Config(dequantize=True)
    if case.format in (None, "mxfp4"):
        return model_class(case).from_pretrained(path, **given)
    # For these transformers needs other libraries. Core's host decodes them, as no kernel does.
    config = transformers.AutoConfig.from_pretrained(path)
    del config.quantization_config
    weights = graph_of(path).weights
    values = {
        each.name: torch.from_numpy(each.read_float32()).to(session.dtype) for each in weights
    }
    return transformers.LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=values, **given
    )
