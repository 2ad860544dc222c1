"""The memory that a step takes beside weights and caches."""

from __future__ import annotations

import math

from core.graph.ops import GroupedQuery
from core.numpy_reference.attention import QUERY_TILE, TILE_VALUES
from core.numpy_reference.recurrent import SCAN_CHUNK
from core.plugin import (
    Add,
    Embed,
    Experts,
    GatedDelta,
    Graph,
    LatentAttention,
    Linear,
    Multiply,
    Node,
    Output,
    Pick,
    RoutedExperts,
    Scale,
    Settings,
    SoftCap,
    SsmScan,
)

NO_TEMPORARIES = Add, Embed, Linear, Multiply, Output, Pick, Scale, SoftCap
TEMPORARIES = 4
"""How many arrays as wide as its inputs or its output any other definition makes at once."""
ROUTING_TEMPORARIES = 8
SAMPLER_ROWS = 16
"""The sampler's temporaries, in rows of logits. It takes a draw at a time."""
INDEX_VALUES = 32
"""What the indices of one token's position and slot take, as a count of float32 values."""
SMALL_OBJECTS = 1 << 20


def working_bytes(graph: Graph, settings: Settings) -> int:
    """The most bytes that the largest step takes in float32, for `Footprint.fixed`.

    It counts the values that are alive together if each is dropped after its last use, the
    temporaries of the numpy definitions, and those of `core.plugin.sample`.
    """
    tokens = max([settings.max_num_batched_tokens, *(shape.tokens for shape in settings.shapes)])
    picked = min(settings.max_num_seqs + settings.max_scored_rows, tokens)
    rows = {False: tokens, True: max([picked, *(shape.rows for shape in settings.shapes)])}
    alive = peak = 0
    for node in graph.nodes:
        alive += rows[node.picked] * node.width
        peak = max(peak, alive + _temporaries(node, rows[node.picked], settings.max_model_len))
        for source in set(node.inputs):
            if graph.users[source][-1] is node and not isinstance(source.op, Output):
                alive -= rows[source.picked] * source.width
    sampling = (rows[True] + SAMPLER_ROWS) * graph.output.width  # A plan may ask for a copy.
    return 4 * (max(peak, alive + sampling) + INDEX_VALUES * tokens) + SMALL_OBJECTS


def _temporaries(node: Node, rows: int, context: int) -> int:
    """In float32 values."""
    op, widest = node.op, max(each.width for each in (node, *node.inputs))
    if isinstance(op, NO_TEMPORARIES):
        return 0
    if isinstance(op, GroupedQuery | LatentAttention):
        is_latent = isinstance(op, LatentAttention)
        size = op.latent_size + op.rope_size if isinstance(op, LatentAttention) else op.head_size
        queries = min(rows, QUERY_TILE) * op.heads
        per_key = max(queries, size if is_latent else node.inputs[1].width)
        tile = min(max(TILE_VALUES, per_key), per_key * max(context, rows))
        return 8 * tile + 6 * queries * size + 2 * min(rows, QUERY_TILE) * widest
    if isinstance(op, Experts | RoutedExperts):
        routing = ROUTING_TEMPORARIES * len(op.up)
        return rows * ((TEMPORARIES + 2) * op.up[0].shape[0] + TEMPORARIES * node.width + routing)
    if isinstance(op, GatedDelta | SsmScan):
        (state,) = op.cache.shapes
        chunk = 8 * op.heads * SCAN_CHUNK * (SCAN_CHUNK + sum(state[1:]))
        return TEMPORARIES * rows * widest + 2 * math.prod(state) + chunk
    return (ROUTING_TEMPORARIES if op.name == "route" else TEMPORARIES) * rows * widest
