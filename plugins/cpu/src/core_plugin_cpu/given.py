"""The rows of a matrix that is quantised already, as `cpu_pack` takes them (`csrc/coding.h`)."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import Weight
from core_plugin_cpu.codings import SLAB, SMALLEST_GROUP, Coding


def given_rows(weight: Weight, coding: Coding) -> NDArray[Any]:
    """The coding may have smaller groups than the weight, and fields that the weight lacks."""
    numbers = weight.read_quantized()
    rows, inputs = numbers.integers.shape
    padding = -inputs % (SMALLEST_GROUP if coding.fp8 else 32)
    firsts = np.arange(0, inputs + padding, coding.group).clip(max=inputs - 1)
    sources = firsts // (inputs // numbers.scales.shape[1])

    def by_group(field: NDArray[Any] | None) -> NDArray[Any]:
        return np.zeros((rows, len(sources)), np.int8) if field is None else field.take(sources, 1)

    fields = [numbers.integers, np.zeros((rows, padding), np.int8)]
    for halves, factors in (
        (numbers.scales, numbers.factors),
        (numbers.minimums, numbers.minimum_factors),
    ):
        if halves is not None:
            if coding.shared:
                _check_shared(weight, halves, coding)
            fields.append(_narrowed(by_group(halves), coding.scale_dtype))
            fields += [by_group(factors)] if coding.factored else []
    if coding.zeros:
        fields.append(by_group(numbers.zeros))
    if coding.row_scales:
        ones = np.ones((rows, 1), np.float32)
        fields.append(ones if numbers.row_scales is None else numbers.row_scales)
    return np.hstack([field.view(np.uint8) for field in fields])


def _narrowed(scales: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The encoding promises that `dtype` holds them exactly."""
    if dtype == "bfloat16":
        return (scales.view(np.uint32) >> 16).astype(np.uint16)
    return scales.astype(dtype, copy=False)


def _check_shared(weight: Weight, halves: NDArray[Any], coding: Coding) -> None:
    slabs = halves.view(np.uint16).reshape(len(halves), -1, SLAB // coding.group)
    if (slabs != slabs[..., :1]).any():
        raise ValueError(
            f"{weight.name} is cut inside its blocks of {SLAB} columns; "
            "use another tensor_parallel_size"
        )
