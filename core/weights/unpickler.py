"""The part of the pickle format that a dict of tensors needs.

One wrong byte can make `pickle.Unpickler` fill gigabytes for its memo, or crash as it hashes a
deep tuple. Here the cost follows the length of the data, and no object has its state set.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any

MAX_STEPS = 2_000_000
"""The limit on pickle instructions. A tensor takes about 40."""

LITERALS = frozenset({
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE",
    "STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE",
    "BINBYTES", "SHORT_BINBYTES",
})  # fmt: skip


def as_dict(pairs: Iterable[Any] = ()) -> dict[str, Any]:
    """Keep only string keys: no others can name a tensor, or are safe to hash."""
    return {key: value for key, value in pairs if isinstance(key, str)}


def load(
    file: IO[bytes], find_global: Callable[[str, str], Any], find_storage: Callable[[Any], Any]
) -> Any:
    """The next pickle in `file`. If it is damaged, any `Exception` may be raised."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        """The top of the stack, in order. By default, down to the last mark."""
        count = len(stack) - marks.pop() if count is None else count
        return [stack.pop() for _ in range(count)][::-1]

    for step, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if step == MAX_STEPS:
            raise ValueError(f"its index has more than the limit of {MAX_STEPS:,} instructions")
        match name := opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_TUPLE":
                stack.append(())
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(None if name == "TUPLE" else int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                stack[-1].update(as_dict(zip(items[::2], items[1::2], strict=True)))
            case "GLOBAL":
                stack.append(find_global(*str(argument).split(" ")))
            case "STACK_GLOBAL":
                if not all(isinstance(part, str) for part in stack[-2:]):
                    raise ValueError("a global has no name")
                stack.append(find_global(*take(2)))
            case "REDUCE":
                function, arguments = take(2)
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(find_storage(stack.pop()))
            case "BUILD":  # A state dict's `_metadata`.
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if name in LITERALS:
                stack.append(argument)
            case _:
                raise ValueError(f"it has the instruction {name}, which no weights need")
    return stack.pop()
