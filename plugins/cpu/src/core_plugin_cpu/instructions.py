"""The arguments of native instructions, as structs built from the library's own declarations.

`csrc/arguments.h` has each instruction's fields, so none is listed here.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Mapping
from ctypes import c_float, c_int32, c_int64
from typing import Any, NamedTuple

from core_plugin_cpu import native
from core_plugin_cpu.native import NONE


class Columns(ctypes.Structure):
    _fields_ = (("buffer", c_int32), ("first", c_int32), ("width", c_int32))


class CachePlace(ctypes.Structure):
    _fields_ = (("group", c_int32), ("in_bytes", c_int32), ("offset", c_int64))


TYPES: dict[str, tuple[Any, Any]] = {
    "Columns": (Columns, Columns(NONE)),
    "CachePlace": (CachePlace, CachePlace(NONE)),
    "Id": (c_int32, NONE),
    "Flag": (c_int32, 0),
    "int32_t": (c_int32, 0),
    "float": (c_float, 0.0),
}
"""For each type of field but the enumerations: its ctypes type, and its value if it is left out."""


class Instruction(NamedTuple):
    opcode: int
    struct: type[ctypes.Structure]
    types: Mapping[str, str]
    """The C++ type of each field."""


def snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Declarations:
    """Parses `cpu_declarations`, whose format is in `csrc/instructions.h`."""

    def __init__(self, text: str) -> None:
        self.enums: dict[str, list[str]] = {}
        self.instructions: dict[str, Instruction] = {}
        for size, name, body in re.findall(r"(\w+) (\w+): (.*)", text):
            if size == "enum":
                self.enums[name] = [snake_case(member) for member in re.findall(r"\bk(\w+)", body)]
            else:
                self._declare(name, int(size), body)

    def pack(self, name: str, fields: Mapping[str, Any]) -> tuple[int, bytes]:
        """The opcode and the arguments. An enumeration's member is given by name."""
        opcode, struct, types = self.instructions[name]
        if unknown := fields.keys() - types.keys():
            raise TypeError(f"{name} has no field {', '.join(sorted(unknown))}")
        values = (self._value(kind, fields.get(field)) for field, kind in types.items())
        return opcode, bytes(struct(*values))

    def _declare(self, name: str, size: int, body: str) -> None:
        lines = (re.findall(r"\w+", line) for line in body.split(";") if line.strip())
        types = {field: kind for kind, *fields in lines for field in fields}
        layout = [(f, c_int32 if t in self.enums else TYPES[t][0]) for f, t in types.items()]
        struct = type(name, (ctypes.Structure,), {"_fields_": layout})
        if ctypes.sizeof(struct) != size:
            raise ImportError(f"The native library lays {name} out in another way; reinstall it")
        self.instructions[name] = Instruction(len(self.instructions), struct, types)

    def _value(self, kind: str, value: Any) -> Any:
        if kind in self.enums:
            return 0 if value is None else self.enums[kind].index(value)
        if value is None:
            return TYPES[kind][1]
        if kind == "int32_t" and not -(2**31) <= value < 2**31:  # ctypes would wrap it round.
            raise ValueError(f"The CPU plugin refuses this: {value} does not fit 32 bits")
        return value


_parse = functools.cache(Declarations)


def declarations() -> Declarations:
    return _parse(native.library().cpu_declarations().decode())
