"""`torch.compile` for a function that is called with one set of shapes."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

T = TypeVar("T")


def compile_static(forward: Callable[..., T], backend: Any, **options: Any) -> Callable[..., T]:
    """`forward` as one graph of static shapes. `options` are further arguments of `torch.compile`.

    Dynamo caches compilations by code object, tries them in turn, and allows only a few. Each
    result of this function has a code object of its own, so it never reaches that limit.
    """

    def step(*tensors: torch.Tensor) -> T:
        return forward(*tensors)

    own = types.FunctionType(step.__code__.replace(), globals(), closure=step.__closure__)
    compiled = torch.compile(own, backend=backend, fullgraph=True, dynamic=False, **options)
    return cast(Callable[..., T], compiled)
