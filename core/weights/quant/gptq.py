"""GPTQ: `qweight` is [inputs / n, outputs], with the codes of n inputs in each word."""

from __future__ import annotations

import numpy as np

from core.weights.dtypes import STORAGE
from core.weights.quant.fields import Floats, PackedColumns, PackedRows
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module
from core.weights.quant.scheme import Scheme
from core.weights.quant.tensor import Tensor
from core.weights.stored import Stored


def gptq(module: Module) -> Stored:
    words, rows = module.shape("qweight", 2)
    groups, zero_words = module.shape("qzeros", 2)
    bits = 8 if zero_words > -(-rows // 8) else 4  # With `dynamic`, each module has its own.
    shape = rows, words * 32 // bits
    scheme = module.scheme("int", bits, shape, (rows, groups))
    check_column_order(module, "g_idx", shape[1], scheme)
    integers = module.take("qweight", ["int32"], words, rows).transposed()
    scales = module.take("scales", STORAGE, groups, rows).transposed()
    zeros = module.take("qzeros", ["int32"], groups, -(-rows * bits // 32)).transposed()
    fields = PackedColumns(integers, bits), Floats(scales), _zeros(module, zeros, rows, scheme)
    return in_files("GPTQ", scheme, shape, *fields)


def _zeros(module: Module, tensor: Tensor, rows: int, scheme: Scheme) -> PackedRows | None:
    """None if they are all in the middle, which saves a backend some work."""
    packing, bits = module.quantization.packing, scheme.bits
    ones = 0xFFFFFFFF // ((1 << bits) - 1)
    zeros = PackedRows(
        tensor,
        bits,
        add_to_code=int(packing == "gptq"),
        add_to_word=ones * (packing == "gptq_wordwise"),
    )
    if not scheme.symmetric:
        return zeros
    values = zeros.read(0, range(rows), range(tensor.shape[2]))
    if (zero := int(values.min())) != values.max():
        return zeros
    # Some tools store the middle as the other checkpoint_format does, since vLLM does not read it.
    if zero not in (0, -1 if packing == "gptq_v2" else 1):
        raise module.error(f"is symmetric, but its zeros are all {zero + (1 << bits - 1)}")
    return None


def check_column_order(module: Module, suffix: str, columns: int, scheme: Scheme) -> None:
    """Take the tensor that gives each column's group, if there is one. They must be in order."""
    if suffix not in module:
        return
    groups = module.values(suffix, ["int32", "int64"], columns)
    is_unset = (groups == -1).all()  # As compressed-tensors initialises it.
    if not is_unset and not np.array_equal(groups, np.arange(columns) // scheme.block[1]):
        raise module.error(
            f"has a {suffix} that scatters its groups (act-order), which core cannot run",
            "use a checkpoint without desc_act, or one with static groups",
        )
