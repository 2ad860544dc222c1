"""An estimate of the memory that a torch worker's largest step needs beside weights and caches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from core.plugin import (
    Attention,
    AttentionBackend,
    Buckets,
    EncoderAttention,
    Experts,
    Graph,
    Node,
    Paged,
    RangeAttention,
    RoutedExperts,
    Settings,
    State,
)
from core.reference.attention import TorchAttention
from core.reference.device_weights import Held
from core.reference.encoder import encoder_working_bytes
from core.reference.moe import experts_working_bytes
from core.reference.paged import pages_working_bytes
from core.reference.recurrent import states_working_bytes
from core.reference.slabs import slab_bytes
from core.weights.dtypes import itemsize


def working_bytes(
    graph: Graph,
    settings: Settings,
    buckets: Buckets | None,
    attention: AttentionBackend[Any],
    expanding: Iterable[tuple[Any, list[Held | None]]],
) -> int:
    """A few activations, the ops' scratch, and the logits.

    `expanding` has each op whose kernel cannot read packed weights, with its weights.
    """
    tokens = settings.max_num_batched_tokens
    rows = min(tokens, settings.max_num_seqs + settings.max_scored_rows)
    if shapes := settings.shapes:  # A bucket may exceed the limits, and is computed in full.
        padded = max(s.tokens for s in shapes), max(s.rows for s in shapes)
        if buckets and buckets.decode_only:
            padded = max(padded[0], tokens), max(padded[1], rows)
        tokens, rows = padded
    scratch = 0
    if isinstance(attention, TorchAttention):
        ops = graph.attentions.values()
        scratch = max((attention.working_bytes(op, settings) for op in ops), default=0)
    for node in graph.nodes:
        scratch = max(scratch, _reference_scratch(node, tokens, settings))
    scratch += max((slab_bytes(op, weights, tokens) for op, weights in expanding), default=0)
    widths = 6 * max(node.width for node in graph.body) + sum(graph.inputs.values())
    logits = 2 * rows * graph.output.width if graph.head else 0
    return scratch + 4 * (tokens * widths + logits)


def _reference_scratch(node: Node, tokens: int, settings: Settings) -> int:
    op, cache = node.op, node.op.cache
    if isinstance(op, Experts | RoutedExperts):
        return experts_working_bytes(op, tokens, itemsize(settings.dtype))
    if isinstance(op, EncoderAttention | RangeAttention):
        return encoder_working_bytes(op, tokens, settings)
    if isinstance(cache, State):
        return states_working_bytes(cache, sum(x.width for x in node.inputs), settings)
    if isinstance(cache, Paged) and not isinstance(op, Attention):
        return pages_working_bytes(getattr(op, "heads", 1), cache, settings)
    return 0
