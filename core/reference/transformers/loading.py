"""Loads a model with transformers, and rejects any weight that it would initialise at random."""

from __future__ import annotations

import json
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from core.graph.ops import Transformers
from core.models.transformers_config import make_config
from core.reference.transformers import hooks
from core.weights.checkpoint import check_unused, misshapen_tensor, missing_tensor


def load(op: Transformers, dtype: torch.dtype) -> Any:
    """Load on the host, where a tensor that is already in `dtype` stays memory-mapped."""
    hooks.register()
    config = make_config(op.folder, json.loads(op.config), op.remote_code)
    options = {
        "dtype": dtype,
        "attn_implementation": hooks.IMPLEMENTATION,
        "trust_remote_code": op.remote_code,
    }
    try:
        if op.dummy:
            config.name_or_path = op.folder
            return AutoModelForCausalLM.from_config(config, **options).eval()
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            op.folder,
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
    check_unused(sorted(report["unexpected_keys"]), used=() if drafts else model.state_dict())
    return model.eval()
