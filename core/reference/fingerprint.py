"""A kernel's identity across processes, which keys the cached result of checking it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any


def fingerprint(value: Any, depth: int = 4) -> Any:
    """A value that changes with a kernel's code, its source file or the values bound into it.

    Callees in other files are not covered; `Capabilities.description` has to identify those.
    """
    if not depth:
        return repr(value)
    own: list[Any]
    if isinstance(value, functools.partial):
        own, bound = list(value.keywords), [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        own, bound = [], [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        own, bound = [_source(value.__code__), _code(value.__code__)], _bound_into(value)
    elif (methods := _methods(value)) and hasattr(value, "__dict__"):
        own, bound = list(vars(value)), [*methods, *vars(value).values()]
    else:
        return repr(value)
    return [own, *(fingerprint(each, depth - 1) for each in bound)]


def _source(code: CodeType) -> str:
    try:
        return hashlib.sha256(Path(code.co_filename).read_bytes()).hexdigest()
    except OSError:  # Typed at a prompt, or shipped without its source.
        return code.co_filename


def _code(code: CodeType) -> list[Any]:
    """The bytecode that really runs: the source file may have been edited since its import."""
    constants = [_code(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return [code.co_name, code.co_code, code.co_names, constants]


def _bound_into(function: FunctionType) -> list[Any]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            values.append(cell.cell_contents)
    return values


def _methods(value: Any) -> list[FunctionType]:
    """The Python methods of a callable object, which its repr does not identify."""
    if not callable(value) or inspect.isclass(value):
        return []
    found = (inspect.getattr_static(type(value), name, None) for name in ("__call__", "forward"))
    return [method for method in found if inspect.isfunction(method)]
