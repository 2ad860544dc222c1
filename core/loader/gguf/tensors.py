"""A GGUF file's tensors, with the names and the layout that the model families expect."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator

from core.loader.gguf.architectures.base import Architecture, Tensor
from core.loader.gguf.rope import ROPE_FACTORS
from core.loader.gguf.views import blocks_of, entry, rows, simplest
from core.weights.checkpoint import Checkpoint
from core.weights.gguf import Contents, can_decode
from core.weights.gguf_blocks import FLOATS
from core.weights.gguf_formats import ENCODINGS
from core.weights.stored import Stored

log = logging.getLogger(__name__)

NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?((?:shortconv\.|nextn\.)?\w+)(?:\.(\d{1,9}))?(\.[a-z]+)?")
"""A layer, a role, an expert (in early files, which kept them apart) and a suffix."""


def read_checkpoint(model: Architecture) -> Checkpoint:
    _check_formats(model.file)
    return Checkpoint(model.completed(dict(_tensors(model))))


def _check_formats(file: Contents) -> None:
    kinds = {blocks_of(tensor).kind: name for name, tensor in file.tensors.items()}
    others = sorted(kinds.keys() - FLOATS.keys() - ENCODINGS.keys())
    if unreadable := [kind for kind in others if not can_decode(kind)]:
        raise ValueError(
            f"Tensor {kinds[unreadable[0]]} of {file.path} is stored as {unreadable[0]}, which "
            f"core cannot read; use a file in {', '.join([*FLOATS, *ENCODINGS])}"
        )
    if others:
        log.warning(
            "%s has tensors in %s, which are expanded to floats and so save no memory",
            *(file.path.name, ", ".join(others)),
        )


def _tensors(model: Architecture) -> Iterator[tuple[str, Stored]]:
    for name, stored in model.file.tensors.items():
        if name in ROPE_FACTORS:
            continue
        if not (match := NAME.fullmatch(name)):
            raise model.unexpected(name)
        layer, expert = (int(number) if number else None for number in match.group(1, 3))
        whole = Tensor(name, layer, match[2], expert, match[4] or "", stored)
        for part in _unfused(model, whole):
            if not model.skips(part):
                yield _original_name(model, part), simplest(model.restored(part))


def _unfused(model: Architecture, whole: Tensor) -> Iterator[Tensor]:
    """Split a fused QKV projection, or a stack of experts."""
    stored, count = whole.stored, model.keys.expert_count
    if whole.role == "attn_qkv" and whole.layer is not None and model.splits_qkv(whole.layer):
        q, kv = model.qkv_rows(whole.layer)
        if stored.shape[0] != q + 2 * kv:
            raise model.misshapen(whole)
        for role, start, size in ("attn_q", 0, q), ("attn_k", q, kv), ("attn_v", q + kv, kv):
            yield whole._replace(role=role, stored=rows(stored, start, size))
    elif whole.role.endswith("_exps") and model.experts and whole.suffix in (".weight", ".bias"):
        role, axes = whole.role.removesuffix("_exps"), 3 if whole.suffix == ".weight" else 2
        roles = ["ffn_gate", "ffn_up"] if role == "ffn_gate_up" else [role]
        if len(stored.shape) != axes or stored.shape[0] != count or stored.shape[1] % len(roles):
            raise model.misshapen(whole)
        size = stored.shape[1] // len(roles)
        for expert in range(count):
            for index, role in enumerate(roles):
                part = rows(entry(stored, expert), index * size, size)
                yield whole._replace(role=role, expert=expert, stored=part)
    else:
        yield whole


def _original_name(model: Architecture, tensor: Tensor) -> str:
    if tensor.layer is None:
        prefix, names = "", model.top_level if tensor.expert is None else {}
    else:
        prefix = f"{model.layer_prefix}.{tensor.layer}."
        names = model.layer if tensor.expert is None else model.experts
    if tensor.suffix in (".weight", ".bias") and tensor.role in names:
        return prefix + names[tensor.role].format(tensor.expert) + tensor.suffix
    if prefix and tensor.expert is None and tensor.role + tensor.suffix in model.parameters:
        return prefix + model.parameters[tensor.role + tensor.suffix]
    raise model.unexpected(tensor.name)
