"""Flags made from the fields of the options that they set, so the two cannot drift apart."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import types
import typing
from collections.abc import Iterable
from typing import Any

from pydantic.fields import FieldInfo

from core.utils.arg_parser import size
from core.utils.json_files import parse_object

ALIASES = {
    "api_server_count": "-asc", "attention_config": "-ac", "compilation_config": "-cc",
    "data_parallel_address": "-dpa", "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe", "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm", "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp", "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl", "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp", "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep", "gpu_memory_utilization": "--device-memory-utilization",
    "nnodes": "-n", "node_rank": "-r", "optimization_level": "-O", "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp", "quantization": "-q", "speculative_config": "-sc",
    "tensor_parallel_size": "-tp",
}  # fmt: skip
SIZES = {"max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"}


class Gather(argparse.Action):
    """Collects a list from several values, a repeated flag, or (as in vLLM) one JSON list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        if len(values) == 1 and values[0].startswith("["):
            with contextlib.suppress(ValueError, RecursionError):  # Then it is one value.
                values = json.loads(values[0])
        earlier = getattr(namespace, self.dest)
        earlier = [] if earlier is self.default else earlier
        setattr(namespace, self.dest, [*(earlier or ()), *values])


def _json(text: str) -> dict[str, Any] | None:
    try:
        return None if text == "null" else parse_object(os.fsencode(text), "the value")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).partition("; fix")[0]) from None


def add_flag(group: Any, name: str, help: str | None, **kind: Any) -> argparse.Action:
    alias = [ALIASES[name]] if name in ALIASES else []
    action: argparse.Action = group.add_argument(
        f"--{name.replace('_', '-')}", *alias, help=help, **kind
    )
    return action


def add_field(
    group: Any, name: str, field: FieldInfo, help: str = "", choices: Iterable[str] = ()
) -> argparse.Action:
    """Values stay text for pydantic to check, and a flag that is left out is None."""
    annotation, default, help = field.annotation, field.default, help or field.description or ""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is typing.Literal:
        choices = choices or typing.get_args(annotation)
    metavar = "{" + ",".join(choices) + "}" if choices else name.rpartition("_")[2].upper()
    if not field.is_required() and default not in (None, "", [], {}) and "(default:" not in help:
        shown = ("on" if default else "off") if annotation is bool else default
        help += f" (default: {shown})"
    several = {"action": "append"} if name == "stop" else {"action": Gather, "nargs": "+"}
    kinds: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": size if name in SIZES else str, "metavar": "N"},
        float: {"metavar": "FLOAT"},
        list: {**several, "metavar": metavar},
        dict: {"type": _json, "metavar": "JSON"},
    }
    kind = kinds.get(typing.get_origin(annotation) or annotation, {"metavar": metavar})
    return add_flag(group, name, help, **kind)
