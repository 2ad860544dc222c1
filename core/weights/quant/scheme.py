"""What a checkpoint's config says about its quantisation. `core.loader.quantization` parses it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

WHOLE = 0
"""As a side of a block: all of the matrix's rows, or columns."""

Kind = Literal["int", "fp8", "fp4"]
Packing = Literal["awq", "gptq", "gptq_wordwise", "gptq_v2"]
"""What a `qweight` is. "gptq" has 1 taken from each zero, and "gptq_wordwise" takes these from a
whole word of zeros at once, so that a zero of 0 borrows from its neighbour.
"""


class Scheme(NamedTuple):
    kind: Kind
    bits: int
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    symmetric: bool = True

    def __str__(self) -> str:
        rows, columns = (size or "all" for size in self.block)
        name = f"int{self.bits}" if self.kind == "int" else self.kind
        return f"{name} in blocks of {rows} x {columns}"


@dataclass(frozen=True)
class Quantization:
    """It does not say which module has which scheme: a module's own tensors show that.

    A config's patterns name modules as some version of transformers did, often unlike the files.
    """

    method: str
    schemes: frozenset[Scheme]
    packing: Packing | None = None
    quantizes_activations: bool = False
    """Whether it asks for quantised activations or a quantised KV cache."""
    conv1d: tuple[str, ...] = ()
    """The modules whose floats would be [inputs, outputs], though they are quantised as others."""
