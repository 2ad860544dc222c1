"""Lowers a graph to a native program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from core.plugin import (
    Activation,
    Add,
    AllGather,
    AllReduce,
    Attention,
    AttentionBackend,
    AxialRope,
    CausalConv,
    Concat,
    Embed,
    Experts,
    GatedDelta,
    Input,
    LatentAttention,
    LayerNorm,
    Linear,
    Lora,
    Multiply,
    Node,
    Output,
    Pick,
    PickGroups,
    Receive,
    ReplaceRows,
    RmsNorm,
    Rope,
    Route,
    RoutedExperts,
    Scale,
    ScaleByPosition,
    ScaleColumns,
    Send,
    Sigmoid,
    SoftCap,
    SsmScan,
    Weight,
)
from core_plugin_cpu.attention import (
    GroupedQuery,
    HeadNorms,
    Layer,
    WholeText,
    emit_attention,
    encoder_fields,
)
from core_plugin_cpu.builder import Buffer, Builder, Value
from core_plugin_cpu.codings import is_screened, split_keys, split_values
from core_plugin_cpu.experts import emit_experts, emit_route
from core_plugin_cpu.formats import format_for, is_rounded
from core_plugin_cpu.fusion import (
    Convs,
    FusedAttention,
    Gated,
    Pointwise,
    Product,
    WithResidual,
    Work,
    fuse,
)
from core_plugin_cpu.instructions import CachePlace
from core_plugin_cpu.lora import Adapted, add_adapters
from core_plugin_cpu.named import NamedValues
from core_plugin_cpu.recurrent import emit_convs, emit_scan
from core_plugin_cpu.rotary import Rotation, emit_angles
from core_plugin_cpu.smoothing import smoothing_for


def _activation(op: Pointwise | Sigmoid | None) -> dict[str, Any]:
    amount = op.factor if isinstance(op, Scale) else op.cap if isinstance(op, SoftCap) else 0.0
    return {"activation": op and op.name, "amount": amount}


class Lowering:
    def __init__(
        self,
        adapted: Adapted,
        builder: Builder,
        attention: AttentionBackend[Any],
        places: Mapping[Node, CachePlace],
        named: NamedValues,
    ) -> None:
        self._graph, self._builder, self._named = adapted.graph, builder, named
        self._adapted = adapted
        self._attention, self._places = attention, places
        self._values: dict[Node, Value] = {}
        self._angles: dict[Rotation, Value] = {}

    def run(self) -> None:
        work = fuse(self._graph, self._builder.codings)
        readers = Counter(node for item in work for node in item.inputs)
        readers.update(self._adapted.slots.values())  # So they are never released.
        pending: Counter[Buffer] = Counter()  # Reads of each buffer that are still to come.
        for item in work:
            made = self._lower(item)
            self._values |= made
            for node, value in made.items():
                pending[value.buffer] += readers[node]
            for node in item.inputs:
                buffer = self._values[node].buffer
                pending[buffer] -= 1
                if not pending[buffer]:
                    self._builder.release(buffer)

    def _lower(self, item: Work) -> dict[Node, Value]:
        if isinstance(item, Product):
            return self._product(item)
        if isinstance(item, Convs):
            return self._convs(item)
        if isinstance(item, FusedAttention):
            return {item.node: self._attend(item)}
        if isinstance(item, WithResidual | Gated):
            out = self._output(item.output, computed_by=item.node)
            return {item.output: self._node(item.node, out, self._values[item.inputs[-1]])}
        if isinstance(item.op, Send | Output):  # They hand on their input as it lies.
            return {item: self._node(item, self._values[item.inputs[0]])}
        table = item.op.table if isinstance(item.op, Embed) else None
        return {item: self._node(item, self._output(item, table))}

    def _attend(self, item: FusedAttention) -> Value:
        node, norms = item.node, HeadNorms()
        q, k, v, *others = (self._values[source] for source in item.operands)
        seen = others[0] if others else None  # How far each row sees, if an input says so.
        angles = self._angles_of(item.rotation) if item.rotation != Rotation() else None
        if item.norms:
            q_norm, k_norm = item.norms
            norms = HeadNorms(self._gain(q_norm), self._gain(k_norm), q_norm.eps)
        if isinstance(node.op, WholeText):
            return self._builder.emit(
                "EncoderAttention",
                self._output(node),
                q=q,
                k=k,
                v=v,
                angles=angles,
                ranges=seen,
                only_picked=self._only_picked(node),
                may_round=is_rounded(self._builder, self._graph, node),
                **norms._asdict(),
                **encoder_fields(node.op, self._builder),
            )
        stores, place = self._graph.cache_owners[node] is node, self._places[node]
        layer = Layer(self._output(node), place, stores, angles, norms, self._only_picked(node))
        if isinstance(node.op, Attention):
            return cast(Value, self._attention.attend(node.op, q, k, v, (layer,), ()))
        return emit_attention(cast(GroupedQuery, node.op), q, k, v, layer, seen)

    def _attend_latents(
        self, node: Node, op: LatentAttention, out: Value, inputs: Sequence[Value]
    ) -> Value:
        """Both matrices are applied on the queries' side, so that all heads read the latents."""
        builder, (q, q_rope, latent, k_rope) = self._builder, inputs
        keys, values = (
            builder.parts(builder.updates.split(whole, partial(split, op.heads)))
            for whole, split in ((op.key_up, split_keys), (op.value_up, split_values))
        )
        absorbed, mixed = (builder.value(op.heads * op.latent_size, False) for _ in range(2))
        builder.emit("HeadLinear", absorbed, x=q, matrix=keys, heads=op.heads)
        builder.emit(
            "LatentAttention",
            mixed,
            q=absorbed,
            q_rope=q_rope,
            latent=latent,
            k_rope=k_rope,
            heads=op.heads,
            only_picked=self._only_picked(node),
            scale=op.scale,
            cache=self._places[node],
        )
        builder.emit("HeadLinear", out, x=mixed, matrix=values, heads=op.heads)
        builder.release(absorbed.buffer)
        builder.release(mixed.buffer)
        return out

    def _only_picked(self, node: Node) -> bool:
        return all(isinstance(user.op, Pick) for user in self._graph.users[node])

    def _output(
        self, node: Node, writer: Weight | None = None, computed_by: Node | None = None
    ) -> Value:
        """Allocate `node`'s output.

        `writer` is the weight of the matmul that produces the value, if a matmul does, and
        `computed_by` the node into whose instruction `node` is fused.
        """
        op = (node if computed_by is None else computed_by).op
        format = format_for(self._builder, self._graph, node, op, writer)
        return self._builder.value(node.width, node.picked, format)

    def _product(self, product: Product) -> dict[Node, Value]:
        builder, first = self._builder, product.linears[0]
        layers = [cast(Linear, node.op) for node in product.linears]
        single, weight, smoothing = len(product.outputs) == 1, layers[0].weight, None
        if self._graph.is_encoder and builder.codings[weight].rotated:
            smoothing = smoothing_for(first.inputs[0], [op.weight for op in layers])
        stack = builder.stack([(op.weight, op.bias) for op in layers], product.gated, smoothing)
        out = (
            self._output(product.outputs[0], weight)
            if single
            else builder.value(stack.width, first.picked)
        )
        fields: dict[str, Any] = {"matrix": stack.matrix, "bias": stack.bias}
        if any(adapters := [self._adapted.ops.get(node) for node in product.linears]):
            widths = [node.width for node in product.linears]
            fields["adapters"] = add_adapters(builder, adapters, widths, product.gated)
            fields["slots"] = self._values[self._adapted.slots[first.picked]]
        with builder.operand(self._values[first.inputs[0]], weight) as x:
            if self._screens(product, weight):
                bounds = builder.bounds(weight)
                return {first: builder.emit("ScreenedLinear", out, x=x, bounds=bounds, **fields)}
            builder.emit(
                "Linear",
                out,
                label="gated_linear" if product.gated else None,
                x=x,
                residual=None if product.residual is None else self._values[product.residual],
                factors=stack.factors,
                gated=product.gated,
                **fields,
                **_activation(product.activation),
            )
        return {
            node: replace(out, first=column, width=node.width)
            for node, column in zip(product.outputs, stack.firsts, strict=False)
        }

    def _screens(self, product: Product, weight: Weight) -> bool:
        """Only if the product's sums are the logits, and nothing but the draws reads them."""
        logits, builder = self._graph.output, self._builder
        is_plain = [*product.linears] == [*product.outputs] == [logits]
        is_head = is_plain and logits.picked and not self._graph.users[logits]
        is_drawn = is_head and not self._graph.is_encoder
        return is_drawn and is_screened(weight, builder.codings, builder.engine.dtype)

    def _convs(self, convs: Convs) -> dict[Node, Value]:
        inputs = [self._values[source] for source in convs.inputs]
        start, stop = inputs[0].first, inputs[-1].first + inputs[-1].width
        single = len(inputs) == 1
        out = self._output(convs.nodes[0]) if single else self._builder.value(stop - start, False)
        emit_convs([cast(CausalConv, node.op) for node in convs.nodes], out, inputs)
        return {
            node: replace(out, first=x.first - start, width=x.width)
            for node, x in zip(convs.nodes, inputs, strict=True)
        }

    def _node(self, node: Node, out: Value, fused: Value | None = None) -> Value:
        """`fused` is the residual of a `WithResidual`, or the other factor of a `Gated`."""
        builder, op = self._builder, node.op
        inputs = [self._values[source] for source in node.inputs]
        x = inputs[0] if inputs else None

        def emit(name: str, **fields: Any) -> Value:
            return builder.emit(name, out, label=op.name, **fields)

        match op:
            case Embed():
                matrix, placed = builder.stack([(op.table, None)]).matrix, op.by == "position"
                return emit(
                    "Embed", matrix=matrix, by_position=placed, offset=op.offset, partial=op.partial
                )
            case Input():
                return emit("Input", index=self._named.indices[op.label])
            case Output():
                columns = self._named.outputs[node.picked].columns
                if self._graph.outputs[op.label] is not node:
                    raise ValueError(f"Two outputs are named {op.label!r}; rename one")
                return emit("Output", column=columns[op.label].start)
            case Route():
                return emit_route(op, out, inputs[0])
            case Experts() | RoutedExperts():
                return emit_experts(op, out, inputs[0], inputs[1], fused)
            case GatedDelta() | SsmScan():
                return emit_scan(op, out, inputs)
            case LatentAttention():
                return self._attend_latents(node, op, out, inputs)
            case RmsNorm(per_head=True):
                fields = {"weight": self._gain(op), "head_size": op.weight.size}
                return emit("HeadNorm", x=x, gate=fused, epsilon=op.eps, **fields)
            case RmsNorm():
                return emit("Norm", x=x, residual=fused, weight=self._gain(op), epsilon=op.eps)
            case LayerNorm():
                fields = {"weight": builder.vector(op.weight), "bias": builder.vector(op.bias)}
                return emit("Norm", x=x, residual=fused, epsilon=op.eps, **fields)
            case Rope():
                angles = self._angles_of(Rotation(op))
                return emit("Rope", x=x, angles=angles, head_size=op.head_size)
            case AxialRope():
                angles = self._angles_of(Rotation(None, op, node.inputs[1]))
                return emit("Rope", x=x, angles=angles, head_size=op.head_size)
            case Lora():
                adapters = add_adapters(builder, [op], [node.width])
                return emit("Lora", y=x, x=inputs[1], slots=inputs[2], adapters=adapters)
            case ReplaceRows():
                return emit("ReplaceRows", x=x, replacement=inputs[1], flags=inputs[2])
            case Concat():
                return emit("Concat", a=x, b=inputs[1])
            case PickGroups():
                return emit("PickGroups", x=x, count=op.count, mean=op.mean)
            case Activation() | Scale() | SoftCap() | Sigmoid():
                return emit("Elementwise", a=x, b=fused, multiply=True, **_activation(op))
            case Add() | Multiply():
                return emit("Elementwise", a=x, b=inputs[1], multiply=isinstance(op, Multiply))
            case ScaleColumns():
                return emit("ScaleColumns", x=x, weight=builder.vector(op.weight))
            case ScaleByPosition():
                return emit(
                    "ScaleByPosition", x=x, period=op.period, offset=op.offset, strength=op.strength
                )
            case Pick():
                return emit("Pick", x=x)
            case AllReduce() | AllGather() | Receive() | Send():
                return emit("Exchange", x=x, kind=op.name)
        raise AssertionError(f"{op.name} is not among the ops that this plugin declares")

    def _gain(self, op: RmsNorm) -> int:
        return self._builder.derived(lambda read: read(op.weight) + op.offset)

    def _angles_of(self, rotation: Rotation) -> Value:
        if rotation not in self._angles:  # The layers share them.
            self._angles[rotation] = emit_angles(rotation, self._builder, self._values)
        return self._angles[rotation]
