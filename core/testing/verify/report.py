"""The report of a verification, as plain data that is fit to attach to a bug."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from core.config import EngineConfig
from core.loader.model_info import ModelInfo
from core.plugin import Capabilities
from core.testing.conformance.results import environment
from core.testing.verify.privacy import PRIVATE_OPTIONS, Redactor, is_local
from core.testing.verify.verification import Verification

SHAPE_KEYS = (
    "num_hidden_layers", "n_layer", "hidden_size", "n_embd", "intermediate_size", "ffn_dim",
    "num_attention_heads", "n_head", "num_key_value_heads", "head_dim", "sliding_window",
    "num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "kv_lora_rank",
    "max_position_embeddings", "n_positions", "vocab_size",
)  # fmt: skip
OPTIONS = {
    "dtype", "quantization", "dequantize", "kv_cache_dtype", "load_format", "model_impl",
    "enable_prefix_caching", "enable_lora", "trust_remote_code", "tensor_parallel_size",
    "pipeline_parallel_size", "distributed_executor_backend", "gpu_memory_utilization",
    "kv_cache_memory_bytes", "num_gpu_blocks_override",
}  # fmt: skip
"""The options that are reported beside the `Settings`. None can hold a text of the user's."""


def report(done: Verification) -> dict[str, Any]:
    config, redact = done.config, Redactor(done.config)
    found = environment(config.device, _capabilities(done))
    own = set() if config.speculation else {"speculative_config"}
    given = sorted(name for name in PRIVATE_OPTIONS if name in config.model_fields_set - own)
    return {
        "passed": done.passed,
        **found | redact({key: found[key] for key in ("versions", "capabilities")}),
        "model": _model(done.model, config),
        "options": config.model_dump(include=OPTIONS) | {"also_given": given},
        "settings": done.settings and asdict(done.settings) | {"shapes": len(done.settings.shapes)},
        "judge": done.judge and {"name": done.judge.name, "reason": redact(done.judge.reason)},
        "cases": [_without_infinities(_redacted(asdict(each), redact)) for each in done.outcomes],
        "findings": [_redacted(asdict(each), redact) for each in done.findings],
        "notes": redact(done.notes),
    }


def _capabilities(done: Verification) -> Capabilities | None:
    if done.capabilities:  # Once loaded, they describe all ranks, and no rejected kernel.
        return done.capabilities
    try:
        return done.device.capabilities
    except Exception:  # No worker can be made, which is why the model did not load: a finding.
        return None


def _model(model: ModelInfo, config: EngineConfig) -> dict[str, Any]:
    settings, graph = model.tracing.settings if model.tracing else {}, model.graph
    local = is_local(config.model)
    return {
        "name": None if local else config.model,
        "commit": None if local else model.commits.get("revision"),
        "type": settings.get("model_type"),
        "shape": {key: settings[key] for key in SHAPE_KEYS if type(settings.get(key)) is int},
        "parameters": sum(weight.size for weight in graph.weights),
        "weights": Counter(w.encoding.name if w.encoding else w.dtype for w in graph.weights),
        "ops": Counter(node.op.name for node in graph.nodes),
    }


def _redacted(fields: dict[str, Any], redact: Redactor) -> dict[str, Any]:
    """Only these two fields can hold a text that is not core's own."""
    return fields | {name: redact(fields[name]) for name in ("message", "traceback")}


def _without_infinities(case: dict[str, Any]) -> dict[str, Any]:
    """JSON has none."""
    figures = case["figures"].items()
    return case | {"figures": {k: v if v is None or math.isfinite(v) else None for k, v in figures}}
