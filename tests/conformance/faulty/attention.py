"""Attention backends with one fault each."""

from dataclasses import replace

import numpy as np
import torch

from core.plugin import CacheTensor
from core.reference import TorchAttention


class Plain:
    """Correct attention, a sequence at a time, with a method for each thing that can go wrong."""

    masked = -1e30

    def cache(self, op, blocks, settings):
        shape = (blocks * settings.block_size, op.kv_heads, op.head_size)
        return (CacheTensor(shape, settings.dtype),) * 2

    def prepare(self, batch):
        slots = batch.block_table[..., None] * batch.block_size + np.arange(batch.block_size)
        return batch.slots(), batch.starts, batch.positions(), slots.reshape(len(slots), -1)

    def attend(self, op, q, k, v, cache, meta):
        written, starts, positions, slots = meta
        for store, new in zip(self.write(cache), (k, v), strict=True):
            store[written] = new.reshape(-1, op.kv_heads, op.head_size)
        outputs = []
        for start, stop, own in zip(starts, starts[1:], slots, strict=False):
            keys, values = (store[own][:, self.kv_head(op)].float() for store in self.read(cache))
            visible = self.visible(positions[start:stop, None], torch.arange(len(own)))
            queries = q[start:stop].reshape(-1, op.heads, op.head_size).float()
            scores = torch.einsum("qhd,khd->hqk", queries, keys) * op.scale
            weights = scores.masked_fill(~visible, self.masked).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, self.clean(values, visible)))
        return torch.cat(outputs).flatten(1).to(q.dtype)

    def write(self, cache):
        return cache

    def read(self, cache):
        return cache

    def kv_head(self, op):
        return torch.arange(op.heads) // (op.heads // op.kv_heads)

    def visible(self, query, key):
        return key <= query

    def clean(self, values, visible):
        return torch.where(visible.any(0)[:, None, None], values, 0)


class SeesNextToken(Plain):
    def visible(self, query, key):
        return key <= query + 1


class HidesOwnToken(Plain):
    def visible(self, query, key):
        return key < query


class MasksFromChunkStart(Plain):
    """As `is_causal=True` does, which aligns the mask with the first key and not the last."""

    def visible(self, query, key):
        return key <= (query - query[0] if len(query) > 1 else query)


class StopsAt512(Plain):
    def visible(self, query, key):
        return (key <= query) & (key < 512)


class MasksWithTenThousand(Plain):
    masked = -1e4


class WrongHeadMapping(Plain):
    def kv_head(self, op):
        return torch.arange(op.heads) % op.kv_heads


class ReadsUnwrittenSlots(Plain):
    def clean(self, values, visible):
        return values


class ReadsStaleCache(Plain):
    """Reads a copy from before this step's write."""

    def write(self, cache):
        self.before = [store.clone() for store in cache]
        return cache

    def read(self, cache):
        return self.before


class AddsToCache(TorchAttention):
    """Right only while a slot still holds its first zeros."""

    def attend(self, op, q, k, v, cache, meta):
        k, v = (new + old[meta[:2]].flatten(1) for new, old in zip((k, v), cache, strict=True))
        return super().attend(op, q, k, v, cache, meta)


class IgnoresWindow(TorchAttention):
    def attend(self, op, *tensors):
        return super().attend(replace(op, window=None), *tensors)


class WindowTooWide(TorchAttention):
    def attend(self, op, *tensors):
        return super().attend(replace(op, window=op.window and op.window + 1), *tensors)


class IgnoresScale(TorchAttention):
    def attend(self, op, *tensors):
        return super().attend(replace(op, scale=op.head_size**-0.5), *tensors)


class AssumesBlocksOf16(TorchAttention):
    def prepare(self, batch):
        return super().prepare(replace(batch, block_size=max(batch.block_size, 16)))


class NeedsPowerOfTwoHeads(TorchAttention):
    def attend(self, op, *tensors):
        if op.head_size.bit_count() != 1:
            raise RuntimeError("unsupported head_dim")
        return super().attend(op, *tensors)


class OneCacheForAllLayers(TorchAttention):
    def attend(self, op, q, k, v, cache, meta):
        return super().attend(op, q, k, v, vars(self).setdefault("first", cache), meta)


class OneCacheForAllWorkers(TorchAttention):
    caches = []  # noqa: RUF012

    def prepare(self, batch):
        self.layer = 0
        return super().prepare(batch)

    def attend(self, op, q, k, v, cache, meta):
        if self.layer == len(self.caches):
            self.caches.append(cache)
        self.layer += 1
        return super().attend(op, q, k, v, self.caches[self.layer - 1], meta)
