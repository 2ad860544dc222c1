"""A graph for each op of a decoder, at any size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from core.graph import functions as f
from core.graph import ops
from core.graph.ops.lora import ADAPTER
from core.plugin import Node, Weight
from core.testing.conformance.graphs import TOKENS, Graphs, representable, rotary
from core.testing.conformance.maths import Array
from core.testing.harness import table

EMBEDDINGS = ("embed", "partial_embed", "embed_by_position")
ELEMENTWISE = (
    "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "scale", "soft_cap", "scale_columns",
    "multiply", "replace_rows", "concat",
)  # fmt: skip
NORMS = ("rms_norm", "offset_rms_norm", "layer_norm")
PRODUCTS = ("projection", "gated_mlp", "lora")
MIXTURES = ("top_experts", "routed_experts", "route")
BY_HEAD = (
    "rope",
    "partial_rope",
    "scaled_rope",
    "axial_rope",
    "scale_by_position",
    "head_rms_norm",
)
PAGED = (
    "full_attention", "window_attention", "capped_attention", "sink_attention",
    "chunked_attention", "lookahead_attention", "latent_attention",
)  # fmt: skip
RECURRENT = ("causal_conv", "gated_delta", "ssm_scan")
UNCACHED = EMBEDDINGS + ELEMENTWISE + NORMS + PRODUCTS + MIXTURES + BY_HEAD


@dataclass(frozen=True)
class Sizes:
    """The defaults are tiny, so that a check pays only for the one that it raises."""

    vocabulary: int = TOKENS
    context: int = 32
    width: int | None = None
    """Of the output, where it is not made of heads. By default it is as wide as the heads are."""
    inputs: int = 24
    """Of a matrix."""
    inner: int = 16
    """Of an MLP or an expert."""
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 16
    state_size: int = 8
    latent_size: int = 24
    rope_size: int = 8
    """Of the key that the heads of latent attention share."""
    window: int = 5
    experts: int = 4
    chosen: int = 2
    groups: int = 2
    adapters: int = 2
    rank: int = 4
    loud_scores: bool = False
    """Whether attention's scores are huge. Any two then either tie or are far apart."""


class Catalogue(Graphs):
    """Each graph is a method. A `twin` has the same shapes, but other weights and constants.

    There is one token beyond the vocabulary, `filler`, to whose key every query gives no weight.
    """

    def __init__(self, sizes: Sizes, twin: bool = False) -> None:
        super().__init__(seed=twin)
        self.sizes, self._twin, self.filler = sizes, twin, sizes.vocabulary
        self._by_head = sizes.heads * sizes.head_size
        self._width = sizes.width or self._by_head
        self.named: dict[str, Array] = {}
        """The named inputs of the graphs so far, with a row for each token id."""

    def graph(self, name: str) -> Node:
        match name:
            case "silu" | "gelu" | "gelu_tanh" | "relu":
                return f.activate(self.input(self._width), name)
        graph: Node = getattr(self, f"_{name}")()
        return graph

    def input(self, width: int) -> Node:
        return table(self._rows(width))

    def _rows(self, width: int, mean: float = 0, spread: float = 1) -> Array:
        return self.values(self.filler + 1, width, mean=mean, spread=spread)

    def _named(self, label: str, values: Array, exact: bool = False) -> Node:
        label += "'" * (self._twin and label != ADAPTER)
        self.named[label] = values
        return f.named_input(label, values.shape[1], exact=exact)

    def _either(self, own: float, twins: float) -> float:
        return twins if self._twin else own

    def _matrix(self, rows: int, columns: int) -> Weight:
        return self.weight(rows, columns, spread=columns**-0.5)

    def _embed(self) -> Node:
        return self.input(self._width)

    def _partial_embed(self) -> Node:
        first = self.filler // (3 + self._twin)
        op = ops.Embed(self.weight(self.filler - first, self._width), offset=-first, partial=True)
        return Node(op, (), self._width, picked=False)

    def _embed_by_position(self) -> Node:
        return f.embed_positions(self.weight(self.sizes.context + 2, self._width), 2 - self._twin)

    def _sigmoid(self) -> Node:
        return f.sigmoid(self.input(self._width))

    def _scale(self) -> Node:
        return f.scale(self.input(self._width), self._either(1.3, -0.7))

    def _soft_cap(self) -> Node:
        return f.soft_cap(self.input(self._width), self._either(1.5, 0.75))

    def _scale_columns(self) -> Node:
        return f.scale_columns(self.input(self._width), self.weight(self._width))

    def _multiply(self) -> Node:
        return self.input(self._width) * self.input(self._width)

    def _replace_rows(self) -> Node:
        flags = np.arange(self.filler + 1)[:, None] % 2
        new = self._named("new", self._rows(self._width))
        return f.replace_rows(self.input(self._width), new, self._named("flag", flags))

    def _concat(self) -> Node:
        left = self._width // 3
        return f.concat(self.input(left), self.input(self._width - left))

    def _rms_norm(self) -> Node:
        return self.rms_norm(self._loud(self._width), self._either(1e-5, 9))

    def _offset_rms_norm(self) -> Node:
        gain = self.weight(self._width, spread=0.3)
        return f.rms_norm(self._loud(self._width), gain, 1e-6, offset=self._either(1, 0.5))

    def _layer_norm(self) -> Node:
        return self.layer_norm(self._loud(self._width), self._either(1e-5, 9))

    def _head_rms_norm(self) -> Node:
        gain = self.weight(self.sizes.head_size, mean=1, spread=0.3)
        return f.rms_norm(self._loud(self._by_head), gain, self._either(1e-6, 9), per_head=True)

    def _loud(self, width: int) -> Node:
        """Each square fits float16, but neither their sum over a wide row nor the values' does."""
        return table(self._rows(width, mean=4, spread=4))

    def _projection(self) -> Node:
        return self.linear(self.input(self.sizes.inputs), self._width, bias=True)

    def _long_sum(self) -> Node:
        """The terms are alike, so that a sum in 16 bits soon stops growing."""
        x = table(self._rows(self.sizes.inputs, mean=1, spread=0.25))
        return f.linear(x, self.weight(self._width, x.width, mean=2**-9, spread=2**-11))

    def _logits(self) -> Node:
        return self.linear(f.pick(self.input(self.sizes.inputs)), self._width)

    def _capped_logits(self) -> Node:
        return f.soft_cap(f.scale(self._logits(), 1.3), 2)

    def _gated_mlp(self) -> Node:
        x, inner = self.input(self.sizes.inputs), self.sizes.inner
        hidden = f.activate(self.linear(x, inner), "silu") * self.linear(x, inner)
        return self.linear(hidden, self._width)

    def _lora(self) -> Node:
        x, count, rank = self.input(self.sizes.inputs), self.sizes.adapters, self.sizes.rank
        down, up = (
            tuple(self._matrix(*shape) for _ in range(count))
            for shape in ((rank, x.width), (self._width, rank))
        )
        slots = (count - 5 * np.arange(self.filler + 1)[:, None]) % (count + 1)
        inputs = self.linear(x, self._width), x, self._named(ADAPTER, slots, exact=True)
        return Node(ops.Lora(down, up), inputs, self._width, picked=False)

    def _scores(self) -> Array:
        """Every token chooses the last expert, which no limit on an expert's rows may drop."""
        scores = self._rows(self.sizes.experts, spread=0.5)
        scores[:, -1] = 2.5
        return scores

    def _top_experts(self) -> Node:
        sizes = self.sizes
        return self.experts(
            self.input(self._width), self._scores(), sizes.chosen - self._twin, sizes.inner
        )

    def _routed_experts(self) -> Node:
        sizes, width, scores = self.sizes, self._width, self._scores()
        ranks = np.argsort(np.argsort(-scores))
        routing = np.where(ranks < sizes.chosen, self._rows(sizes.experts, 0.75, 0.125), 0)
        gate, up, down = (
            tuple(self._matrix(*shape) for _ in range(sizes.experts))
            for shape in ((sizes.inner, width), (sizes.inner, width), (width, sizes.inner))
        )
        biases = tuple(self.weight(width, spread=0.3) for _ in down)
        clamped = ops.ClampedSwiGlu(1.702, self._either(2, 0.5))
        op = ops.RoutedExperts(gate, up, down, sizes.chosen, clamped, down_bias=biases)
        return f.experts(self.input(width), table(routing * sizes.chosen**-0.5), op)

    def _route(self) -> Node:
        sizes = self.sizes
        bias, scale = self.weight(sizes.experts, spread=0.05), self._either(2.5, 1.5)
        groups = sizes.groups, sizes.groups // 2, 2
        op = ops.Route("sigmoid", sizes.chosen, True, scale, bias, *groups)
        routing = f.route(table(self._scores()), op)
        return f.linear(routing, self.weight(self._width, sizes.experts))

    def _rotary(self, share: int, scale: float = 1) -> ops.Rope:
        size = self.sizes.head_size
        return rotary(size, max(size // share, 1), scale, self._either(1e4, 30))

    def _rope(self) -> Node:
        return f.rope(self.input(self._by_head), self._rotary(2))

    def _partial_rope(self) -> Node:
        return f.rope(self.input(self._by_head), self._rotary(4))

    def _scaled_rope(self) -> Node:
        return f.rope(self.input(self._by_head), self._rotary(2, self._either(1.3, 0.6)))

    def _axial_rope(self) -> Node:
        """Its coordinates reach as far as the context does. Every angle is exact in float32."""
        size, reach = self.sizes.head_size, self.sizes.context
        frequencies = Weight.from_array("weight", self._rng.integers(0, 16, 3 * (size // 2)) / 256)
        coordinates = self._rng.integers(-reach, reach, (self.filler + 1, 3))
        turned = self._named("coordinates", coordinates, exact=True)
        return f.axial_rope(self.input(self._by_head), turned, ops.AxialRope(size, 3, frequencies))

    def _scale_by_position(self) -> Node:
        period = self.sizes.context // 16 + 1 + self._twin
        return f.scale_by_position(self.input(self._by_head), period, self._either(0.5, -0.2), 1)

    def _queries(self, heads: int, size: int) -> Node:
        """The last column of each head meets only the filler's key."""
        values = self._rows(heads * size)
        values[:, size - 1 :: size] = 4
        if self.sizes.loud_scores:
            values = np.tile(
                np.kron(np.resize([32, -32], heads), np.eye(size)[-1]), (len(values), 1)
            )
        return table(values)

    def _keys(self, heads: int, size: int) -> Node:
        values = self._rows(heads * size)
        values[:, size - 1 :: size] = 0
        if self.sizes.loud_scores:
            values[:, size - 1 :: size] = self._rng.choice([1024, 1280, 1536], (len(values), 1))
        values[self.filler] = np.tile(-256 * np.eye(size)[-1], heads)
        return table(values)

    def _attending(
        self, kind: type[ops.GroupedQuery], *fields: object, turned: bool = True
    ) -> Node:
        """As in a model, rope comes first, since backends fuse the two. Its last pair is still.

        The others turn slowly, so that the error allowed in an angle hides no missing key.
        """
        heads, kv_heads, size = self.sizes.heads, self.sizes.kv_heads, self.sizes.head_size
        q, k = self._queries(heads, size), self._keys(kv_heads, size)
        if turned:
            slow = (each / 16 for each in self._rotary(2).frequencies[:-1])
            rope = ops.Rope(size, (*slow, 0.0))
            q, k = f.rope(q, rope), f.rope(k, rope)
        inputs = [q, k, self.input(kv_heads * size)]
        if kind is ops.LookaheadAttention:
            inputs.append(f.named_input("ahead", 1, exact=True))
        op = kind(heads, kv_heads, size, self._either(1.25, 0.75) * size**-0.5, *fields)
        return f.apply(op, *inputs)

    @property
    def _window(self) -> int:
        return self.sizes.window + 3 * self._twin

    def _full_attention(self) -> Node:
        return self._attending(ops.Attention)

    def _window_attention(self) -> Node:
        return self._attending(ops.Attention, self._window)

    def _capped_attention(self) -> Node:
        return self._attending(ops.Attention, None, self._either(50, 1.5), turned=False)

    def _sink_attention(self) -> Node:
        return self._attending(ops.SinkAttention, self.weight(self.sizes.heads))

    def _chunked_attention(self) -> Node:
        return self._attending(ops.ChunkedAttention, 2 * self._window)

    def _lookahead_attention(self) -> Node:
        return self._attending(ops.LookaheadAttention)

    def _latent_attention(self) -> Node:
        sizes, width = self.sizes, self._by_head
        ups = (self._matrix(width, sizes.latent_size) for _ in "kv")
        scale = self._either(1, 0.5) * (sizes.head_size + sizes.rope_size) ** -0.5
        op = ops.LatentAttention(sizes.heads, sizes.rope_size, scale, *ups)
        q_rope, k_rope = self._queries(sizes.heads, sizes.rope_size), self._keys(1, sizes.rope_size)
        latent = self.input(sizes.latent_size)
        q = table(self._rows(width) * (not sizes.loud_scores))
        return f.latent_attention(q, q_rope, latent, k_rope, op)

    def _causal_conv(self) -> Node:
        width = self._by_head
        taps = self.weight(width, 4, spread=0.5)
        return f.causal_conv(self.input(width), taps, self.weight(width), silu=not self._twin)

    def _log_rates(self) -> Weight:
        """The first head remembers for thousands of tokens, and the last for about one."""
        return Weight.from_array("weight", representable(np.linspace(-8, 0, self.sizes.heads)))

    def _gated_delta(self) -> Node:
        sizes = self.sizes
        heads, keys = sizes.heads, sizes.kv_heads * sizes.state_size
        shape = heads, sizes.kv_heads, sizes.state_size, sizes.head_size
        op = ops.GatedDelta(*shape, self._log_rates(), self.weight(heads))
        v = table(self._rows(self._by_head, spread=sizes.state_size**0.5))
        q, k, a, b = map(self.input, (keys, keys, heads, heads))
        return f.gated_delta(q, k, v, a, b, op)

    def _ssm_scan(self) -> Node:
        """Its steps are small, or the slowest head's state would drown all else."""
        sizes = self.sizes
        heads, states = sizes.heads, sizes.kv_heads * sizes.state_size
        shape = heads, sizes.kv_heads, sizes.state_size, sizes.head_size
        vectors = self._log_rates(), self.weight(heads, spread=0.5), self.weight(heads, spread=0.5)
        op = ops.SsmScan(*shape, *vectors, (0, self._either(1, 0.5)))
        spread = (sizes.state_size * sizes.context / 8) ** -0.25
        b, c = (table(self._rows(states, spread=spread)) for _ in "bc")
        return f.ssm_scan(self.input(self._by_head), self.input(heads), b, c, op)
