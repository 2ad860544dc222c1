"""Taking a quantised module's tensors out of a checkpoint, with checks on each."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from core.weights.dtypes import ELEMENTS
from core.weights.quant.scheme import Kind, Quantization, Scheme
from core.weights.quant.tensor import Tensor
from core.weights.stored import Stored, packed_strides

REMEDY = "check that the config and the weights belong together"


@dataclass(frozen=True)
class Module:
    """The tensors whose names are `stem` and a suffix."""

    tensors: dict[str, Stored]
    stem: str
    quantization: Quantization

    def __contains__(self, suffix: str) -> bool:
        return self.stem + suffix in self.tensors

    def __getitem__(self, suffix: str) -> Stored:
        if suffix not in self:
            raise self.error(f"has no tensor {self.stem}{suffix}")
        return self.tensors[self.stem + suffix]

    def error(self, problem: str, remedy: str = REMEDY) -> ValueError:
        method, name = self.quantization.method, self.stem.rstrip("._")
        return ValueError(f"In this {method} checkpoint, {name} {problem}; {remedy}")

    def shape(self, suffix: str, *axes: int) -> tuple[int, ...]:
        """Of a tensor that must have one of these numbers of axes."""
        shape = self[suffix].shape
        if len(shape) not in axes or 0 in shape:
            raise self.error(f"has a {self._leaf(suffix)} of the shape {list(shape)}")
        return shape

    def take(self, suffix: str, dtypes: Collection[str], *shape: int) -> Tensor:
        """Remove a tensor, which has this shape but for axes of length 1."""
        stored, leaf = self[suffix], self._leaf(suffix)
        if stored.dtype not in dtypes:
            raise self.error(f"has a {leaf} in {stored.dtype}, not in {' or '.join(dtypes)}")
        if not _matches(stored.shape, shape):
            raise self.error(f"has a {leaf} of the shape {list(stored.shape)}, not {list(shape)}")
        steps = zip(stored.shape, stored.strides, packed_strides(stored.shape), strict=True)
        if any(size > 1 and stride != packed for size, stride, packed in steps):
            raise self.error(f"has a {leaf} that is not contiguous", "save it as safetensors")
        del self.tensors[self.stem + suffix]
        matrix = (1, 1, *shape)[-2:]
        return Tensor(self.stem + suffix, stored).reshaped(math.prod(shape[:-2]), *matrix)

    def values(self, suffix: str, dtypes: Collection[str], *shape: int) -> NDArray[Any]:
        """Remove a small tensor, and read it now."""
        tensor = self.take(suffix, dtypes, *shape)
        return tensor.stored.read(ELEMENTS[tensor.stored.dtype], tensor.name).reshape(shape)

    def scheme(
        self, kind: Kind, bits: int | None, shape: tuple[int, ...], scales: tuple[int, ...]
    ) -> Scheme:
        """The config's scheme under which a matrix or a stack has scales of this shape.

        Its block is cut to the matrix's size. It is symmetric unless the config rules that out.
        """
        sides = shape[-2:]
        found: dict[tuple[int, int], Scheme] = {}
        for scheme in sorted(self.quantization.schemes):
            rows, columns = (
                min(n or side, side) for n, side in zip(scheme.block, sides, strict=True)
            )
            fitted = scheme._replace(block=(rows, columns))
            is_shared = math.prod(scales) == 1 and fitted.block == sides
            fits = is_shared or _matches(scales, grid(shape, fitted))
            if scheme.kind == kind and bits in (None, scheme.bits) and fits:
                known = found.setdefault(fitted.block, fitted)
                found[fitted.block] = max(known, fitted)
        if len(found) != 1:
            name = f"int{bits or 8}" if kind == "int" else kind
            schemes = ", ".join(sorted(set(map(str, self.quantization.schemes)))) or "none"
            raise self.error(
                f"holds {list(shape)} of {name} with {list(scales)} scales, which fits "
                f"{'several' if found else 'none'} of the config's schemes ({schemes})"
            )
        return found.popitem()[1]

    def _leaf(self, suffix: str) -> str:
        return (self.stem + suffix).rpartition(".")[2]


def _matches(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Tools differ in the axes of length 1 that they keep. But a row is not a column."""
    if len(found) == len(wanted):
        return found == wanted
    return [n for n in found if n != 1] == [n for n in wanted if n != 1]


def grid(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, ...]:
    """The shape of the scales. The last block of a row or a column may be short."""
    return (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], scheme.block, strict=True)))
