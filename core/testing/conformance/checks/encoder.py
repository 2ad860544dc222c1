"""Attention that looks both ways. Each text comes whole, and owns no blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from core.plugin import SPARE_BLOCK, DType
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import encoder_attention
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import POISON
from core.testing.conformance.maths import Array
from core.testing.conformance.sequence import BenchSeq
from core.testing.harness import Chunk

group = CheckGroup("encoder")

LONG_TEXT = 600
MANY_TEXTS = 1030
FEWEST_ROWS = 6
"""To check of each text. With static shapes, each takes a step."""


class TextBench(Bench):
    def __init__(
        self, device: Device, about: str, dtype: DType, tokens: int, **options: Any
    ) -> None:
        output, about = encoder_attention(device), f"encoder_attention {about}"
        super().__init__(device, output, about, dtype, context=tokens, tokens=tokens, **options)
        self.longest = min(self.settings.max_model_len, self.settings.max_num_batched_tokens)

    def text(self, length: int) -> BenchSeq:
        sequence = self.sequence(min(length, self.longest))
        self.release(sequence)
        return replace(sequence, blocks=[SPARE_BLOCK] * len(sequence.blocks))

    def encode(self, texts: Sequence[BenchSeq]) -> list[Array]:
        """Run and check the texts, in one step if that is allowed. Long ones give some rows."""
        total, settings = sum(len(text.tokens) for text in texts), self.settings
        fits = total <= min(settings.max_num_batched_tokens, settings.max_scored_rows)
        if len(texts) > 1 and not (self._mixed and fits and len(texts) <= settings.max_num_seqs):
            return [values for text in texts for values in self.encode([text])]
        most = settings.max_scored_rows
        rows = np.linspace(0, total - 1, min(total, max(most, FEWEST_ROWS)), dtype=int).tolist()
        steps = [
            self.step({replace(text, cached=0): len(text.tokens) for text in texts}, some).values()
            for some in (rows[start : start + most] for start in range(0, len(rows), most))
        ]
        return [np.concatenate(values) for values in zip(*steps, strict=True)]


@group.check(dtype=DTYPES)
def texts(device: Device, dtype: DType) -> None:
    """A step of NaN comes first, and leaves it in any memory that the kernel reuses."""
    with TextBench(device, "on texts of several lengths", dtype, 64) as bench:
        bench.run(bench.plan([Chunk([POISON] * bench.longest, [SPARE_BLOCK] * 64)], rows=[0]))
        for lengths in (37, 1, 5, 17), (2,), (64,):
            bench.encode([bench.text(length) for length in lengths])


@group.check()
def long_text(device: Device) -> None:
    """Kernels split long texts into parts, commonly of 256 or 512 positions."""
    with TextBench(device, "on a long text", device.dtype, LONG_TEXT) as bench:
        if bench.longest <= 512:
            raise Skip(f"the declared buckets end at {bench.longest} tokens")
        bench.encode([bench.text(LONG_TEXT)])


@group.check()
def many_texts(device: Device) -> None:
    if not device.mixes_batches:
        raise Skip("mixed_batches is not declared, or prefills are bucketed")
    about = f"on up to {MANY_TEXTS:,} texts in a step"
    with TextBench(device, about, device.dtype, 5 * MANY_TEXTS, sequences=MANY_TEXTS) as bench:
        kinds = [bench.text(length) for length in (3, 1, 5, 4, 2)]
        texts = kinds * (bench.settings.max_num_seqs // len(kinds))
        counts = {replace(text): len(text.tokens) for text in texts}
        bench.step(counts, (np.cumsum(list(counts.values())) - 1).tolist())


@group.check(dtype=DTYPES)
def batch_invariant(device: Device, dtype: DType) -> None:
    if not device.capabilities.batch_invariant:
        raise Skip("batch_invariant is not declared")
    if "encoder_attention" not in device.capabilities.ops:
        raise Skip("encoder_attention runs by its reference, which promises nothing")
    with TextBench(device, "", dtype, 128, batch_invariant=True, all_shapes=True) as bench:
        texts = [bench.text(length) for length in (3, 70, 1, 41)]
        for text, together in zip(texts, bench.encode(texts), strict=True):
            expect(
                np.array_equal(together, bench.encode([text])[0]),
                f"batch_invariant is declared, but encoder_attention on {len(text.tokens)} tokens "
                f"in {dtype} is not bitwise identical alone and among other texts",
            )
