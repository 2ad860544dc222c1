"""Checks named tensors against a model, and works out the weights that they change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from core.errors import suggestion
from core.loader.updates.experts import Stack, find_stack, unstacked
from core.loader.updates.names import Names, common_form
from core.loader.updates.tracing import Tracing
from core.loader.updates.values import TorchCopier, shape_of, snapshot
from core.models.multimodal import UNREAD
from core.models.pooler import Pooler
from core.models.transformers_config import fallback_op
from core.weights.checkpoint import STRAY
from core.weights.dtypes import DType
from core.weights.stored import Stored
from core.weights.weight import Weight, quantized_bytes

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Update(NamedTuple):
    """What an engine needs in order to go from one version to another, in any process."""

    weights: dict[int, Weight | None]
    """By the index in `Tracing.weights`. None stands for the checkpoint's own."""
    pooler: Pooler | None = None

    def then(self, later: Update) -> Update:
        return Update(self.weights | later.weights, later.pooler or self.pooler)

    def changes(self, tracing: Tracing) -> dict[Weight, Weight]:
        originals = tracing.weights
        return {originals[i]: weight or originals[i] for i, weight in self.weights.items()}


@dataclass(frozen=True)
class Version:
    """How a model differs from its checkpoint. It refers to no earlier version."""

    tensors: dict[str, Stored] = field(default_factory=dict)
    weights: dict[int, Weight] = field(default_factory=dict)
    pooler: Pooler | None = None

    def since(self, earlier: Version) -> Update:
        new, old = self.weights, earlier.weights
        changed = [index for index in old | new if new.get(index) != old.get(index)]
        return Update({index: new.get(index) for index in changed}, self.pooler)


class Updater:
    """It keeps no state, so whatever it refuses changes nothing."""

    def __init__(self, tracing: Tracing, precision: str, copy_torch: TorchCopier) -> None:
        if (op := fallback_op(tracing.first.graphs[0])) and op.dummy:
            raise ValueError(
                'A model that transformers runs takes no updates with load_format="dummy"; '
                "load its checkpoint"
            )
        self._tracing, self._precision, self._copy_torch = tracing, precision, copy_torch
        self._family = str(tracing.settings.get("model_type"))
        self._names = Names(tracing.tensors, tracing.is_tied)
        self._aliases = self._tied_copy()
        self._parts = {common_form(name).partition(".")[0] for name in tracing.read}

    def read(self, named_tensors: NamedTensors) -> dict[str, Stored]:
        """Copies, under the checkpoint's names. Each is made before the next pair is asked for."""
        found: dict[str, Stored] = {}
        stacks: dict[str, tuple[Stack, Stored]] = {}
        given_as: dict[str, str] = {}
        for name, tensor in _pairs(named_tensors):
            stack = find_stack(name, self._names, self._tracing.tensors, self._family)
            if not (targets := self._targets(name, shape_of(name, tensor), stack)):
                continue
            values = snapshot(name, tensor, self._copy_torch, self._precision)
            for target in targets:
                if (other := given_as.setdefault(target, name)) != name:
                    self._check_tied(other, name, found.get(target), values)
            if stack:
                stacks[name] = stack, values
            else:
                found.setdefault(targets[0], values)
        return found | dict(unstacked(stacks, self._family))

    def check(self, tensors: dict[str, Stored]) -> None:
        """Raise now if `version` would. Tensors that are plain weights need no tracing for that."""
        if derived := {name: tensors[name] for name in tensors.keys() - self._tracing.viewed}:
            self.version(derived)

    def version(self, tensors: dict[str, Stored]) -> Version:
        """The model with these tensors, as `read` gave them, in place of the checkpoint's."""
        if not tensors:
            return Version(pooler=self._tracing.first.pooler)
        weights, pooler = self._tracing.again(tensors, self._aliases)
        pairs = enumerate(zip(self._tracing.weights, weights, strict=True))
        return Version(tensors, {index: new for index, (old, new) in pairs if new != old}, pooler)

    def _targets(self, name: str, shape: tuple[int, ...], stack: Stack | None) -> list[str]:
        """The tensors of the checkpoint that it replaces; none if the model does not use them."""
        stored = self._tracing.tensors
        if stack:
            targets, shapes = [each for own in stack.targets for each in own], stack.layouts
        elif target := self._names.find(name):
            targets, shapes = [self._aliases.get(target, target)], {False: stored[target].shape}
        elif 0 in shape or self._is_spare(name):
            return []
        else:
            raise self._unknown(name)
        if STRAY.search(name) and targets[0] not in self._tracing.read:
            return []
        if shape not in shapes.values():
            wanted = " or ".join(str(list(each)) for each in shapes.values())
            raise ValueError(
                f"{name} has the shape {list(shape)}, but the model's is {wanted}; give the whole "
                "tensor, from a model of the same config"
            )
        targets = [each for each in targets if each in self._tracing.read]
        if any(quantized_bytes(_weight(stored[each])) for each in targets):
            raise ValueError(
                f"{name} is quantised in this checkpoint, so floats cannot replace it; load the "
                'unquantised model, with quantization="int8" or "int4" to round each update'
            )
        return targets

    def _is_spare(self, name: str) -> bool:
        """Whether it is a buffer that follows from the config, or is in a tower that never runs."""
        part = common_form(name).partition(".")[0]
        if part in UNREAD and "text_config" in self._tracing.settings:
            return part not in self._parts
        return bool(STRAY.search(name))

    def _unknown(self, name: str) -> ValueError:
        if "lora_" in name or ".base_layer." in name:
            remedy = "; merge a PEFT model first, or serve its adapter with enable_lora"
        else:
            remedy = suggestion(name[:200], self._tracing.read) + "; use transformers' names"
        return ValueError(f"The model has no tensor named {name!r:.200}{remedy}")

    def _check_tied(self, first: str, second: str, one: Stored | None, other: Stored) -> None:
        if one is None or common_form(first) == common_form(second) or not self._is_table(first):
            raise ValueError(f"{first} and {second} name the same weights; give only one")
        if not _equal(one, other):
            raise ValueError(
                f"{first} and {second} differ, but this model ties them; give only one, or save "
                "the model with tie_word_embeddings=False and load it anew"
            )

    def _is_table(self, name: str) -> bool:
        return self._names.find(name) in (self._names.embedding, self._names.head)

    def _tied_copy(self) -> dict[str, str]:
        """A tied matrix that is stored twice must change under both names."""
        head, table, tracing = self._names.head, self._names.embedding, self._tracing
        if not (tracing.is_tied and head and table):
            return {}
        stored = tracing.tensors
        is_copy = head not in tracing.viewed or _equal(stored[head], stored[table])
        return {head: table} if is_copy else {}


def _pairs(named_tensors: Any) -> Iterator[tuple[str, Any]]:
    expected = "Give (name, tensor) pairs or a mapping, such as model.named_parameters()"
    if not isinstance(named_tensors, Iterable):
        raise ValueError(f"{expected}, not a {type(named_tensors).__name__}")
    seen = set()
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        match pair:
            case (str(name), tensor):
                if name in seen:
                    raise ValueError(f"{name} is given twice; give each tensor once")
                seen.add(name)
                yield name, tensor
            case _:
                raise ValueError(f"{expected}; one entry is a {type(pair).__name__}")


def _weight(stored: Stored) -> Weight:
    return Weight("", cast(DType, stored.dtype), stored)


def _equal(one: Stored, other: Stored) -> bool:
    read = Weight.read if one.dtype == other.dtype else Weight.read_float32
    pairs = zip(_weight(one).strips(), _weight(other).strips(), strict=True)
    return one.shape == other.shape and all(
        np.array_equal(read(a), read(b)) for (_, a), (_, b) in pairs
    )
