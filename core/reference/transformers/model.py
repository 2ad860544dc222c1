"""What `TorchWorker` holds in place of its weights and its program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.graph.ops import Transformers
from core.models.transformers_config import refuse
from core.plugin import Attention, AttentionBackend, Capabilities, Graph, Node, Settings
from core.reference.transformers.hooks import Pass, pick_before_head
from core.reference.transformers.loading import load
from core.reference.transformers.probe import Unfit, as_heads, as_rows, probe

Layer = tuple[Attention, tuple[Tensor, ...]]


class HostedModel:
    """Loaded and checked on the host, then moved to the device. It is never captured."""

    def __init__(
        self,
        node: Node,
        settings: Settings,
        capabilities: Capabilities,
        scope: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        assert isinstance(node.op, Transformers)
        model = load(node.op, getattr(torch, settings.dtype)).requires_grad_(False)
        pick_before_head(model)
        try:
            ops = [
                _within(op, capabilities) for op in probe(model, node.width, settings.max_model_len)
            ]
        except Unfit as reason:
            refuse(model.config.model_type, str(reason))
        except Exception as error:  # A model's code can raise anything.
            refuse(model.config.model_type, f"a trial raised {type(error).__name__}: {error}")
        if (
            capabilities.device == "cpu"
        ):  # Or saving over the checkpoint would change the running model.
            for tensor in itertools.chain(model.parameters(), model.buffers()):
                tensor.data = tensor.data.clone()
        with scope():
            self._model = model.to(capabilities.device)
        tensors = itertools.chain(model.parameters(), model.buffers())
        self.nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        head = model.get_output_embeddings()
        linears = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
        widest = max([ops[0].heads * ops[0].head_size, *(m.out_features for m in linears)])
        self.outline = Graph(
            tuple(Node(op, (), widest, picked=False) for op in ops),
            (replace(node, op=replace(node.op, weights=())),),
        )
        """A node for each attention, from which the worker sizes the cache and its scratch."""

    def attach(
        self, attention: AttentionBackend[Tensor], caches: Mapping[Node, tuple[Tensor, ...]]
    ) -> HostedModel:
        self._attention = attention
        self._layers = [(op, caches[node]) for node, op in self.outline.attentions.items()]
        return self

    def run(self, inputs: tuple[Tensor, ...], call: object = None) -> Tensor:
        """As `Program.run`."""
        tokens, positions, rows, *meta = inputs
        step = PagedPass(self._attention, self._layers, tuple(meta))
        return step.run(self._model, tokens, positions, rows).float()


class PagedPass(Pass):
    def __init__(
        self, backend: AttentionBackend[Tensor], layers: Iterable[Layer], meta: tuple[Tensor, ...]
    ) -> None:
        self._backend, self._meta = backend, meta
        self._layers: Iterator[Layer] = iter(layers)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        op, cache = next(self._layers)
        # Some models widen q and k for their rope, and leave them so.
        queries, keys, values = (as_rows(x.to(v.dtype), op.head_size) for x in (q, k, v))
        rows = self._backend.attend(op, queries, keys, values, cache, self._meta)
        return as_heads(rows, op, v.shape[3])


def _within(op: Attention, capabilities: Capabilities) -> Attention:
    """`op`, with its heads padded to a size that the device has."""
    if op.name not in capabilities.ops:
        raise Unfit(f"it needs {op.name}, which this device lacks")
    sizes = [size for size in capabilities.head_sizes or [op.head_size] if size >= op.head_size]
    if not sizes:
        raise Unfit(f"its heads, of size {op.head_size}, are larger than any that this device has")
    return replace(op, head_size=min(sizes))
