"""Names that can be imported and subclassed, and that raise an error when they are called."""

import functools
from typing import Any, NoReturn


def _refuse(cls: type, *arguments: Any, **options: Any) -> NoReturn:
    raise NotImplementedError(
        f"{cls.__name__} is not provided: this `vllm` is core's compatibility package, and core "
        'does not send weights between processes. In TRL, use vllm_mode="colocate"'
    )


@functools.cache
def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (), {"__new__": _refuse})
