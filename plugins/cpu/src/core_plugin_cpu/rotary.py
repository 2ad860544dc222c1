"""The angles of RoPE. They are computed once a step, so no table is as long as the context."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from core.plugin import AxialRope, Node, Rope
from core_plugin_cpu.builder import Builder, Value


class Rotation(NamedTuple):
    """RoPE by positions, or by coordinates, or by both, whose angles add up."""

    rope: Rope | None = None
    axial: AxialRope | None = None
    coordinates: Node | None = None


def emit_angles(rotation: Rotation, builder: Builder, values: Mapping[Node, Value]) -> Value:
    rope, axial, coordinates = rotation
    fields: dict[str, Any] = {"scale": 1.0}
    if rope:
        pairs = len(rope.frequencies)
        fields = {"frequencies": builder.constant(rope.frequencies), "scale": rope.scale}
    if axial and coordinates is not None:
        pairs = axial.frequencies.size // axial.axes
        fields["axial_frequencies"] = builder.vector(axial.frequencies)
        fields["coordinates"] = values[coordinates]
    return builder.emit("Angles", builder.value(2 * pairs, picked=False), **fields)
