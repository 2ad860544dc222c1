"""Loading weights by name from a checkpoint's files, with checks on shapes and unused tensors."""

from __future__ import annotations

import logging
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from core.weights import safetensors, torch_bin
from core.weights.dtypes import ELEMENTS, STORAGE, DType
from core.weights.quant.layouts import refuse_undeclared, spare_biases, with_plain_weights
from core.weights.quant.module import REMEDY
from core.weights.quant.scheme import Quantization
from core.weights.stored import Stored
from core.weights.weight import Weight, squeeze, unstack

log = logging.getLogger(__name__)

# Buffers that transformers saves, or once saved, beside the weights. They are ignored.
STRAY = re.compile(
    r"(\.attn\.bias|masked_bias|inv_freq|_cached|position_ids|attn\.(?:[qkv]|kv)_scale|_extra_state)$"
)
LAYER = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class Checkpoint:
    """The tensors whose names start with `prefix`. `checkpoint / "name"` descends."""

    tensors: dict[str, Stored]
    prefix: str = ""
    used: set[str] = field(default_factory=set)
    faults: dict[str, str] = field(default_factory=dict)
    """Why some quantised tensors cannot be read. A tower's may be in a format of their own."""
    taken: dict[str, Stored] = field(default_factory=dict)
    """The tensors that a model has asked for. `used` also has those that it skips."""

    @classmethod
    def open(cls, files: Iterable[Path], quantization: Quantization | None = None) -> Checkpoint:
        """Each quantised module comes as the plain weight that it stands for."""
        tensors: dict[str, Stored] = {}
        for path in files:
            reader = safetensors if path.suffix == ".safetensors" else torch_bin
            more = reader.read_contents(path)
            for name in more.keys() & tensors.keys():
                if not np.array_equal(_values(name, tensors[name]), _values(name, more[name])):
                    raise ValueError(
                        f"{path} and another shard hold different tensors named {name}; "
                        "download the checkpoint again, into an empty folder"
                    )
            tensors |= more
        if quantization is None:
            refuse_undeclared(tensors)
            return cls(tensors)
        plain, faults = with_plain_weights(tensors, quantization)
        return cls(plain, used=spare_biases(tensors), faults=faults)

    def __truediv__(self, name: str | int) -> Checkpoint:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def under(self, name: str) -> Checkpoint:
        """Descend into `name` if it exists: base models are saved without their prefix."""
        inner = self / name
        return inner if any(key.startswith(inner.prefix) for key in self.tensors) else self

    def weight(self, *shape: int) -> Weight:
        return self._take("weight", shape)

    def bias(self, size: int) -> Weight:
        return self._take("bias", (size,))

    def tensor(self, leaf: str, *shape: int) -> Weight:
        """Any tensor. One of [rows, 1, columns], as a convolution's is, comes as a matrix."""
        weight = self._take(leaf, shape)
        return squeeze(weight) if len(shape) == 3 and shape[1] == 1 else weight

    def matrices(self, leaf: str, count: int, rows: int, columns: int) -> tuple[Weight, ...]:
        """The matrices of a stacked [count, rows, columns] tensor, such as a layer's experts."""
        return unstack(self._take(leaf, (count, rows, columns)))

    def vectors(self, leaf: str, count: int, size: int) -> tuple[Weight, ...]:
        """The rows of a [count, size] tensor, such as the biases of a layer's experts."""
        return unstack(self._take(leaf, (count, size)))

    def skip(self, *names: str) -> None:
        """Let the tensors under these names go unread, with no error or warning."""
        prefixes = tuple(f"{self.prefix}{name}." for name in names)
        self.used.update(name for name in self.tensors if f"{name}.".startswith(prefixes))

    def _take(self, leaf: str, shape: tuple[int, ...]) -> Weight:
        name = self.prefix + leaf
        if name not in self.tensors:
            raise missing_tensor(name)
        if name in self.faults:
            raise ValueError(self.faults[name])
        weight = _readable(name, self.tensors[name])
        if weight.shape != shape:
            raise misshapen_tensor(name, weight.shape, shape)
        self.used.add(name)
        self.taken[name] = self.tensors[name]
        return weight

    def check_leftovers(self) -> None:
        layers = {layer[0] for name in self.used if (layer := LAYER.match(name))}
        check_unused([name for name in self.tensors if name not in self.used], self.used, layers)


def _readable(name: str, stored: Stored) -> Weight:
    if stored.dtype not in STORAGE:
        raise ValueError(
            f"Tensor {name} is stored as {stored.dtype}; "
            f"use a checkpoint in one of {', '.join(STORAGE)}"
        )
    return Weight(name, cast(DType, stored.dtype), stored)


def _values(name: str, stored: Stored) -> NDArray[Any]:
    if stored.dtype in ELEMENTS.keys() - STORAGE.keys():
        return stored.read(ELEMENTS[stored.dtype], name)
    return _readable(name, stored).read_float32()


def all_weights(checkpoint: Checkpoint) -> list[Weight]:
    """Every float tensor. Any other is skipped as a buffer, or refused if named as a weight."""
    if checkpoint.faults:
        raise ValueError(next(iter(checkpoint.faults.values())))
    return [
        _readable(name, stored)
        for name, stored in checkpoint.tensors.items()
        if stored.dtype in STORAGE or name.endswith("weight")
    ]


def missing_tensor(name: str) -> ValueError:
    return ValueError(f"The checkpoint has no tensor {name}, which config.json calls for; {REMEDY}")


def misshapen_tensor(name: str, found: Iterable[int], wanted: Iterable[int]) -> ValueError:
    return ValueError(
        f"Tensor {name} has shape {list(found)}, but config.json calls for {list(wanted)}; {REMEDY}"
    )


def check_unused(unused: Iterable[str], used: Iterable[str], layers: Container[str] = ()) -> None:
    """Refuse layers and biases that the model left out, and any part of `layers`. Log the rest."""

    def role(name: str) -> str:
        return re.sub(r"\.\d+\.", ".*.", name).rpartition(".")[0]

    unused = [name for name in unused if not STRAY.search(name)]
    roles = {role(name) for name in used}
    if skipped := [name for name in unused if role(name) in roles]:
        raise ValueError(
            f"The checkpoint holds {len(skipped)} tensors that config.json has no place for, "
            f"such as {skipped[0]}; {REMEDY}"
        )
    for name in unused:  # Such as another family's norm, or an adapter's matrix.
        if (layer := LAYER.match(name)) and layer[0] in layers:
            raise ValueError(
                f"The checkpoint's layers hold {name}, which this model would not use; {REMEDY}"
            )
    if unused:
        log.warning("Ignoring %d tensors of the checkpoint, such as %s", len(unused), unused[0])
