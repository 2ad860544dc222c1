"""Loads a model with transformers, and rejects any weight that it would initialise at random."""

from __future__ import annotations

import json
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from core.graph.ops import Transformers
from core.models.transformers_config import make_config
from core.reference.device_weights import joined
from core.reference.transformers import hooks
from core.weights.checkpoint import check_unused, misshapen_tensor, missing_tensor
from core.weights.merged import is_merged
from core.weights.origins import files_of
from core.weights.weight import Weight, quantized_bytes, unstack


def load(op: Transformers, dtype: torch.dtype) -> Any:
    """Load on the host, where a tensor that is already in `dtype` stays memory-mapped."""
    hooks.register()
    config = make_config(op.folder, json.loads(op.config), op.remote_code)
    options = {
        "dtype": dtype,
        "attn_implementation": hooks.IMPLEMENTATION,
        "trust_remote_code": op.remote_code,
    }
    reads_folder = op.dummy or all(map(_is_as_saved, op.weights))
    floats = None if reads_folder else {w.name: _expanded(w, dtype) for w in op.weights}
    try:
        maker: Any = AutoModelForCausalLM
        if op.dummy or floats:
            config.name_or_path = op.folder
        if op.dummy:
            return maker.from_config(config, **options).eval()
        if floats:  # Only a model's own class takes tensors in place of a folder.
            with torch.device("meta"):
                empty = maker.from_config(config, **options)
            maker, config = type(empty), empty.config
        loaded = maker.from_pretrained(
            None if floats else op.folder,
            state_dict=floats,
            config=config,
            generation_config=GenerationConfig(),  # Core has already read the model's own.
            use_kernels=False,  # Those kernels are code from the Hub.
            ignore_mismatched_sizes=True,  # So that the report names them.
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # A model's code can raise anything.
        raise ValueError(
            f"transformers cannot load {op.folder} ({type(error).__name__}: {error}); "
            "check that the config and the weights belong together"
        ) from error
    model, report = loaded
    if report["mismatched_keys"]:
        raise misshapen_tensor(*min(report["mismatched_keys"]))
    if report["missing_keys"]:
        raise missing_tensor(min(report["missing_keys"]))
    # Multi-token prediction (MTP) layers are stored after the others, and named like them.
    drafts = getattr(config, "num_nextn_predict_layers", None)
    unused = sorted(report["unexpected_keys"])
    if floats:  # AutoGPTQ has saved a bias of zeros for each layer that has none.
        unused = [name for name in unused if name not in floats or floats[name].any()]
    check_unused(unused, used=() if drafts else model.state_dict())
    return model.eval()


def _is_as_saved(weight: Weight) -> bool:
    """Whether transformers would read these values from the folder."""
    return bool(files_of(weight)) and not (quantized_bytes(weight) or is_merged(weight))


def _expanded(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    if not quantized_bytes(weight):
        tensor = torch.empty(weight.shape, dtype=getattr(torch, weight.dtype))
        return tensor.copy_(torch.from_numpy(weight.read_float32()).view(weight.shape))
    stack = len(weight.shape) == 3
    return joined(unstack(weight) if stack else [weight], dtype, "cpu", stack)
