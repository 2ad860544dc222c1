"""PTX text, as a kernel of instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ptx_emulator.errors import Unsupported
from ptx_emulator.formats import DTYPES

# A brace opens a scope only at the start of a statement; elsewhere it opens a vector.
STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<place>\d+ \d+).*|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]*);)"
)
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
NAME = re.compile(r"(?<![\w%.$])[%A-Za-z_][\w$]*")
VARIABLE = re.compile(
    r"^\s*\.(?:global|const) .*?\.(\w+) ([\w$]+)\[(\d+)\](?: = \{(.*)\})?;", re.MULTILINE
)


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    name: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple[str | list[str] | Address, ...]
    """A list is a vector, or the two results `a|b`."""
    guard: str | None
    text: str
    place: str


@dataclass
class Kernel:
    name: str
    parameters: list[str]
    variables: dict[str, np.ndarray]
    """The module's tables in global memory."""
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, np.dtype] = field(default_factory=dict)
    symbols: dict[str, int] = field(default_factory=lambda: {"global_smem": 0})
    local_bytes: int = 0


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', ptx))
    entry = re.search(r"\.entry (\w+)\((.*?)\)[^{]*", ptx, re.DOTALL)
    parameters = re.findall(r"\w+_param_\d+", entry[2])
    kernel = Kernel(entry[1], parameters, dict(_variables(ptx[: entry.start()])))
    scopes, place = [], ""
    for statement in STATEMENT.finditer(ptx, entry.end()):
        match statement.lastgroup, statement[statement.lastgroup]:
            case "brace", "{":
                scopes.append({})
            case "brace", "}" if len(scopes) == 1:
                return kernel
            case "brace", "}":
                scopes.pop()
            case "place", numbers:
                file, line = numbers.split()
                place = f"{files.get(file)}:{line}"
            case "label", label:
                kernel.labels[label] = len(kernel.instructions)
            case "text", text if text.startswith("."):
                _declare(kernel, text, scopes)
            case "text", text if text:
                kernel.instructions.append(_instruction(_renamed(text, scopes), place))
    raise Unsupported(f"{kernel.name} has no end")


def _variables(header):
    for kind, name, count, values in VARIABLE.findall(header):
        numbers = [int(value) for value in values.split(",") if value]
        numbers += [0] * (int(count) - len(numbers))
        yield name, np.array(numbers).astype(DTYPES[kind])


def _declare(kernel, text, scopes):
    if found := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
        for stem, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", found[2]):
            for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                if len(scopes) > 1:  # Inline assembly uses the same names again and again.
                    scopes[-1][name] = name = f"%{name.lstrip('%')}${len(kernel.registers)}"
                kernel.registers[name] = DTYPES[found[1]]
    elif found := re.fullmatch(r"\.local\s+\.align (\d+) \.b8\s+(\w+)\[(\d+)\]", text):
        kernel.symbols[found[2]] = kernel.local_bytes
        kernel.local_bytes += -(-int(found[3]) // 16) * 16
    elif not text.startswith(".pragma"):
        raise Unsupported(text)


def _renamed(text, scopes):
    if names := {old: new for scope in scopes for old, new in scope.items()}:
        return NAME.sub(lambda found: names.get(found[0], found[0]), text)
    return text


def _instruction(text, place):
    guard, opcode, operands = INSTRUCTION.fullmatch(text).groups()
    name, *parts = opcode.replace("shared::cta", "shared").split(".")
    modifiers = tuple(part for part in parts if part not in DTYPES)
    types = tuple(part for part in parts if part in DTYPES)
    operands = tuple(map(_operand, OPERAND.findall(operands)))
    return Instruction(name, modifiers, types, operands, guard, text, place)


def _operand(text):
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base.strip(), int(offset.strip() or "0", 0))
    if text[0] == "{" or "|" in text:
        return re.findall(r"[^\s{},|]+", text)
    return text
