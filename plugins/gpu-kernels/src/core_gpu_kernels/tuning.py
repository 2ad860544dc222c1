"""Launch settings for each vendor. They change how work is tiled, never what is computed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

SMALLEST_DOT = 16
"""Triton multiplies no tile with a shorter side."""
FEW_ROWS = 16
"""A step of up to so many tokens is bound by its launches, and so takes the fewest."""


def padded(size: int) -> int:
    """The next power of two, which each side of a tile must be."""
    return 1 << max(size - 1, 0).bit_length()


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


class Tile(NamedTuple):
    """One program's share of a matrix product, for operands of 16 bits."""

    rows: int
    columns: int
    warps: int
    stages: int
    """Software pipeline stages. Attention spends half of them on loading the block table."""

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    processors: int
    """Multiprocessors, compute units or Xe cores: a launch needs programs for all of them."""
    lanes: int = 32
    """Threads in a warp."""
    elements: int = 2048
    """Elements per program in a row-wise kernel, unless a single row is longer."""
    fitted: bool = False
    """Shrink those tiles to the batch. For the interpreter: a GPU would compile each size."""
    decode: Tile
    """Attention's queries by keys, for heads of up to 128."""
    prefill: Tile
    resident: int = 2
    """The programs of the decode tile that a processor holds at once. Of prefill's it holds one."""
    segment: int = 512
    """For batch-invariant results, a context is cut only at multiples of so many keys."""
    product: Tile
    """The matmul tile of linear layers and experts: tokens by outputs."""
    bulk: Tile
    """The matmul tile of a weight that gets many tokens."""
    depth: int = 64
    """The inputs that a matmul takes at a time: the K side of its tile."""
    registers: int | None = None
    """A thread's most, where the compiler would otherwise spill a few to fit another program."""
    chains: bool = False
    """Whether a kernel may start before the last one ends. See `kernels.chaining`."""
    decode_buckets: tuple[int, ...] = (
        *(1, 2, 4, 8, 16, 24, 32, 48), *range(64, 256, 32), *range(256, 512, 64),
        *range(512, 1025, 128),
    )  # fmt: skip
    """The numbers of sequences for which a step of decodes has a graph."""
    mixed_buckets: tuple[int, ...] = (
        *(4, 8, 16, 32, 64, 96), *range(128, 1024, 64), *range(1024, 2049, 128)
    )  # fmt: skip
    """The same in tokens, for any other step. A larger one outlasts its launches."""

    def product_for(self, tokens: float) -> Tile:
        """The matmul tile for a weight that gets so many tokens."""
        if tokens <= SMALLEST_DOT:
            return self.product._replace(rows=SMALLEST_DOT)
        return self.bulk if tokens >= self.bulk.rows else self.product

    def rows(self, count: int, width: int) -> int:
        """How many of `count` rows, padded to `width`, make a tile."""
        most = max(self.elements // width, 1)
        return min(most, padded(count)) if self.fitted else most

    def options(self, elements: int) -> dict[str, Any]:
        """Launch options for a row-wise kernel. FMA is off, to round as the reference does."""
        threads = min(max(elements // 8, self.lanes), 512 if elements <= 8192 else 1024)
        return {"num_warps": threads // self.lanes, "num_stages": 1, "enable_fp_fusion": False}


def nvidia(capability: tuple[int, int], processors: int) -> Tuning:
    """Within the 99 KiB of shared memory that every part since Ampere has, or Hopper's 227."""
    tuning = Tuning(
        processors=processors,
        decode=Tile(16, 64, warps=4, stages=5),
        prefill=Tile(128, 32, warps=8, stages=5),
        product=Tile(64, 64, warps=4, stages=4),
        bulk=Tile(128, 64, warps=8, stages=3),
        registers=255,
        chains=capability[0] >= 9,
    )
    if capability[0] in (9, 10):
        return replace(tuning, prefill=Tile(128, 64, 8, 5), bulk=Tile(128, 128, 8, 3))
    if capability[0] < 8:  # Triton uses no matrix units here, so operands pass through registers.
        tile, product = Tile(16, 16, warps=4, stages=1), Tile(32, 64, warps=4, stages=1)
        tuning = replace(tuning, decode=tile, prefill=tile, resident=4)
        return replace(tuning, product=product, bulk=product, depth=16)
    return tuning


def amd(architecture: str, processors: int) -> Tuning:
    """Instinct parts (gfx9) have warps of 64. Radeons have 32, and half the registers."""
    instinct = architecture.startswith("gfx9")
    return Tuning(
        processors=processors,
        lanes=64 if instinct else 32,
        resident=4,
        decode=Tile(16, 64 if instinct else 16, warps=4, stages=1),
        prefill=Tile(128, 32, 4, 1) if instinct else Tile(32, 16, 4, 1),
        product=Tile(64, 64, warps=4, stages=2),
        bulk=Tile(128, 64, warps=8, stages=2),
    )


def intel(processors: int) -> Tuning:
    return Tuning(
        processors=processors,
        decode=Tile(16, 32, warps=4, stages=2),
        prefill=Tile(64, 32, warps=8, stages=2),
        product=Tile(64, 64, warps=8, stages=2),
        bulk=Tile(128, 64, warps=16, stages=2),
        depth=32,
    )
