"""Where each attention layer keeps its pages.

The layers of one window form a group. A block holds each such layer's share of it, so memory is
committed as blocks are used.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

from core.plugin import Attention, AttentionBackend, Graph, GroupSizes, Node, Paged, Settings
from core_plugin_cpu import native
from core_plugin_cpu.attention import page_tensor
from core_plugin_cpu.builder import padded
from core_plugin_cpu.instructions import CachePlace

LINE = 64
"""Each layer's share starts on a line of the processor's cache."""


class CacheLayout:
    def __init__(self, graph: Graph, backend: AttentionBackend[Any], settings: Settings) -> None:
        self.block_bytes: dict[int | None, int] = {None: 0}
        """For each group, by its window."""
        self.places: dict[Node, CachePlace] = {}
        for node, cache in graph.caches.items():
            if not isinstance(cache, Paged):
                continue
            if (owner := graph.cache_owners[node]) is not node:
                self.places[node] = self.places[owner]
                continue
            offset = self.block_bytes.setdefault(cache.window, 0)
            group = list(self.block_bytes).index(cache.window)
            self.places[node] = CachePlace(group, settings.kv_cache_dtype == "int8", offset)
            tensors = (
                backend.cache(node.op, 1, settings)
                if isinstance(node.op, Attention)
                else (page_tensor(node.op, 1, settings),)
            )
            size = sum(math.prod(shape) * (4 if t == "float32" else 2) for shape, t in tensors)
            self.block_bytes[cache.window] += padded(size, LINE)

    def pooled(self, sizes: GroupSizes) -> list[int]:
        """The windows that have a pool and a table of their own, in the order of the tables."""
        return [window for window in self.block_bytes if window and window in sizes.windows]

    def groups(self, blocks: int, sizes: GroupSizes) -> ctypes.Array[native.CacheGroup]:
        """For `cpu_start`, if the full layers have `blocks` blocks."""
        pooled = self.pooled(sizes)
        groups = [
            native.CacheGroup(sizes.windows[window], 1 + pooled.index(window), size)
            if window and window in pooled
            else native.CacheGroup(blocks, 0, size)
            for window, size in self.block_bytes.items()
        ]
        return (native.CacheGroup * len(groups))(*groups)
