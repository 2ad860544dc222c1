"""The transformers model that `TorchWorker` runs in place of a `Program` and its weights."""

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
from core.reference.caches import Sections, split_sections
from core.reference.transformers.hooks import ForwardPass, pick_before_head
from core.reference.transformers.loading import load
from core.reference.transformers.probe import Unsupported, as_heads, as_rows, probe

Layer = tuple[Attention, tuple[Tensor, ...], int]
"""An op, its cache, and its section of the step's arrays."""


class FallbackModel:
    """A model that is loaded and probed on the host, then moved to the device. Never captured."""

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
            probed = probe(model, node.width, settings.max_model_len)
            ops = [_fit_to_device(op, capabilities) for op in probed]
        except Unsupported as reason:
            refuse(model.config.model_type, str(reason))
        except Exception as error:  # A model's code can raise anything.
            refuse(model.config.model_type, f"a test run raised {type(error).__name__}: {error}")
        if capabilities.device == "cpu":  # Unmap, or overwriting the checkpoint changes the model.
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
        """A node for each attention layer, from which the worker sizes the KV cache and scratch."""

    def attach(
        self,
        attention: AttentionBackend[Tensor],
        caches: Mapping[Node, tuple[Tensor, ...]],
        sections: Sections,
    ) -> FallbackModel:
        self._attention, self._markers = attention, sections.markers
        ops = self.outline.attentions.items()
        self._layers = [(op, caches[node], sections.index(op)) for node, op in ops]
        return self

    def run(self, inputs: tuple[Tensor, ...], call: object = None) -> Tensor:
        """Return float32 logits, like `Program.run`. `call` is unused, as nothing is captured."""
        tokens, positions, rows, *arrays = inputs
        step = PagedPass(
            self._attention, self._layers, split_sections(tuple(arrays), self._markers)
        )
        return step.run(self._model, tokens, positions, rows).float()


class PagedPass(ForwardPass):
    def __init__(
        self,
        backend: AttentionBackend[Tensor],
        layers: Iterable[Layer],
        metas: list[tuple[Tensor, ...]],
    ) -> None:
        self._backend, self._metas = backend, metas
        self._layers: Iterator[Layer] = iter(layers)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        op, cache, section = next(self._layers)
        # Some models upcast q and k for rope, and do not cast them back.
        queries, keys, values = (as_rows(x.to(v.dtype), op.head_size) for x in (q, k, v))
        rows = self._backend.attend(op, queries, keys, values, cache, self._metas[section])
        return as_heads(rows, op, v.shape[3])


def _fit_to_device(op: Attention, capabilities: Capabilities) -> Attention:
    """`op`, with its heads padded to a size that the device has."""
    if op.name not in capabilities.ops:
        raise Unsupported(f"it needs {op.name}, which this device lacks")
    sizes = [size for size in capabilities.head_sizes or [op.head_size] if size >= op.head_size]
    if not sizes:
        raise Unsupported(f"its head size, {op.head_size}, is larger than this device supports")
    return replace(op, head_size=min(sizes))
