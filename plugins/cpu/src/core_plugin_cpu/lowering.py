"""Lowers a graph to a native program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from core.plugin import (
    Activation,
    Add,
    AllGather,
    AllReduce,
    Attention,
    AttentionBackend,
    Embed,
    Experts,
    Graph,
    LayerNorm,
    Linear,
    Multiply,
    Node,
    Pick,
    Receive,
    RmsNorm,
    Rope,
    Scale,
    Send,
    SoftCap,
    Weight,
)
from core_plugin_cpu.attention import HeadNorms, Layer
from core_plugin_cpu.builder import FLOAT32, Buffer, Builder, Value
from core_plugin_cpu.fusion import FusedAttention, Pointwise, Product, WithResidual, Work, fuse
from core_plugin_cpu.native import ACTIVATIONS, Opcode

EXCHANGES = {AllReduce: Opcode.ALL_REDUCE, AllGather: Opcode.ALL_GATHER, Receive: Opcode.RECEIVE}
ONLY_FLOAT32 = (Rope, *EXCHANGES)


def _activation(op: Pointwise | None) -> dict[str, Any]:
    amount = op.factor if isinstance(op, Scale) else op.cap if isinstance(op, SoftCap) else 0.0
    return {"activation": ACTIVATIONS[op.name if op else None], "amount": amount}


def _multiplier(user: Node, node: Node) -> Weight | None:
    """The weight that `user` multiplies `node` by; None if it uses `node` in another way."""
    if node in user.inputs[1:]:
        return None
    if isinstance(user.op, Experts):
        return user.op.gate[0]
    return user.op.weight if isinstance(user.op, Linear) else None


class Lowering:
    def __init__(
        self,
        graph: Graph,
        builder: Builder,
        attention: AttentionBackend[Any],
        cache_offsets: Mapping[Node, int],
        byte_cache: bool,
    ) -> None:
        self._graph, self._builder, self._byte_cache = graph, builder, byte_cache
        self._attention, self._cache_offsets = attention, cache_offsets
        self._values: dict[Node, Value] = {}
        self._angles: dict[Rope, Value] = {}

    def run(self) -> None:
        work = fuse(self._graph, self._builder.codings)
        readers = Counter(node for item in work for node in item.inputs)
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
        if isinstance(item, FusedAttention):
            return {item.node: self._attend(item)}
        if isinstance(item, WithResidual):
            residual = self._values[item.residual]
            return {item.output: self._node(item.node, self._output(item.output), residual)}
        if isinstance(item.op, Send):
            return {item: self._builder.emit(Opcode.SEND, self._values[item.inputs[0]])}
        table = item.op.table if isinstance(item.op, Embed) else None
        return {item: self._node(item, self._output(item, table))}

    def _attend(self, item: FusedAttention) -> Value:
        node, norms = item.node, HeadNorms()
        q, k, v = (self._values[source] for source in item.inputs)
        angles = self._angles_of(item.rope) if item.rope else None
        if item.norms:
            q_norm, k_norm = item.norms
            norms = HeadNorms(self._gain(q_norm), self._gain(k_norm), q_norm.eps)
        only_picked = all(user.picked for user in self._graph.users[node])
        offset = self._cache_offsets[node]
        layer = Layer(self._output(node), offset, angles, norms, only_picked, self._byte_cache)
        return cast(Value, self._attention.attend(cast(Attention, node.op), q, k, v, (layer,), ()))

    def _output(self, node: Node, writer: Weight | None = None) -> Value:
        """Allocate `node`'s output: in its readers' format if all are matmuls that agree on one.

        `writer` is the weight of the matmul that produces the value, if a matmul does.
        """
        builder = self._builder
        weights = [_multiplier(user, node) for user in self._graph.users[node]]
        formats = {builder.operand_format(w) if w else FLOAT32 for w in weights} or {FLOAT32}
        by_head = isinstance(node.op, RmsNorm) and node.op.per_head
        if by_head or isinstance(node.op, ONLY_FLOAT32):
            formats.add(FLOAT32)
        if writer:
            formats.add(builder.operand_format(writer))
        return builder.value(
            node.width, node.picked, formats.pop() if len(formats) == 1 else FLOAT32
        )

    @contextmanager
    def _operand(self, x: Value, weight: Weight) -> Iterator[Value]:
        """`x` in the format that a product with `weight` takes."""
        builder = self._builder
        if x.buffer.format == builder.operand_format(weight):
            yield x
            return
        copy = builder.value(x.width, x.buffer.picked, builder.operand_format(weight))
        yield builder.emit(Opcode.ACTIVATE, copy, x)
        builder.release(copy.buffer)

    def _product(self, product: Product) -> dict[Node, Value]:
        builder, first = self._builder, product.linears[0]
        layers = [cast(Linear, node.op) for node in product.linears]
        stack = builder.stack([(op.weight, op.bias) for op in layers], product.gated)
        single, weight = len(product.outputs) == 1, layers[0].weight
        out = (
            self._output(product.outputs[0], weight)
            if single
            else builder.value(stack.width, first.picked)
        )
        with self._operand(self._values[first.inputs[0]], weight) as x:
            builder.emit(
                Opcode.GATED_LINEAR if product.gated else Opcode.LINEAR,
                out,
                x,
                None if product.residual is None else self._values[product.residual],
                matrix=stack.matrix,
                bias=stack.bias,
                **_activation(product.activation),
            )
        return {
            node: replace(out, first=column, width=node.width)
            for node, column in zip(product.outputs, stack.firsts, strict=False)
        }

    def _experts(
        self, op: Experts, out: Value, x: Value, scores: Value, residual: Value | None
    ) -> Value:
        builder, picked = self._builder, out.buffer.picked
        inner = builder.value(
            op.gate[0].shape[0], picked, builder.operand_format(op.down[0]), op.chosen
        )
        results = builder.value(out.width, picked, depth=op.chosen)
        with self._operand(x, op.gate[0]) as operand:
            builder.emit(
                Opcode.EXPERTS,
                *(out, operand, scores, residual, inner, results),
                matrix=builder.experts(op.gate, op.up),
                down=builder.experts(op.down),
                chosen=op.chosen,
                normalise=op.normalise,
                activation=ACTIVATIONS[op.activation],
            )
        builder.release(inner.buffer)
        builder.release(results.buffer)
        return out

    def _node(self, node: Node, out: Value, residual: Value | None = None) -> Value:
        builder, emit = self._builder, self._builder.emit
        inputs = [self._values[source] for source in node.inputs]
        match op := node.op:
            case Embed():
                opcode = Opcode.EMBED_TOKENS if op.by == "token" else Opcode.EMBED_POSITIONS
                matrix = builder.stack([(op.table, None)]).matrix
                return emit(opcode, out, matrix=matrix, offset=op.offset, partial=op.partial)
            case Experts():
                return self._experts(op, out, inputs[0], inputs[1], residual)
            case RmsNorm():
                opcode = Opcode.HEAD_RMS_NORM if op.per_head else Opcode.RMS_NORM
                fields = {"weight": self._gain(op), "head_size": op.weight.size}
                return emit(opcode, out, *inputs, residual, epsilon=op.eps, **fields)
            case LayerNorm():
                weight, bias = (builder.vector(w.read_float32()) for w in (op.weight, op.bias))
                fields = {"weight": weight, "bias": bias}
                return emit(Opcode.LAYER_NORM, out, *inputs, residual, epsilon=op.eps, **fields)
            case Rope():
                return emit(Opcode.ROPE, out, *inputs, self._angles_of(op), head_size=op.head_size)
            case Activation() | Scale() | SoftCap():
                return emit(Opcode.ACTIVATE, out, *inputs, **_activation(op))
            case Add():
                return emit(Opcode.ADD, out, *inputs)
            case Multiply():
                return emit(Opcode.MULTIPLY, out, *inputs)
            case Pick():
                return emit(Opcode.PICK, out, *inputs)
            case AllReduce() | AllGather() | Receive():
                return emit(EXCHANGES[type(op)], out, *inputs)
        raise AssertionError(f"{op.name} is not among the ops that this plugin declares")

    def _gain(self, op: RmsNorm) -> int:
        return self._builder.vector(op.weight.read_float32() + op.offset)

    def _angles_of(self, op: Rope) -> Value:
        """Computed once a step for all layers, so there is no table as long as the context."""
        if op not in self._angles:
            out = self._builder.value(2 * len(op.frequencies), picked=False)
            weight = self._builder.vector(op.frequencies)
            self._angles[op] = self._builder.emit(Opcode.ANGLES, out, weight=weight, scale=op.scale)
        return self._angles[op]
