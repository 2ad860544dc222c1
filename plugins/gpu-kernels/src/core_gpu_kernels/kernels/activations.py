"""An activation, fused with the multiplication of a gated MLP."""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Activation
from core_gpu_kernels.kernels.functions import activate
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit(do_not_specialize=["rows"])
def _activation(
    out, gate, up, rows, gate_stride, up_stride,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < WIDTH)
    y = activate(tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32), KIND)
    if up is not None:
        y *= tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, y, inside)


def activation(tuning: Tuning, op: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """The activation of `gate`, times `up` if that is given."""
    count, width = gate.shape
    out = gate.new_empty((count, width))
    columns = min(padded(width), tuning.elements)
    rows = tuning.rows(count, columns)
    _activation[tiles(count, rows), tiles(width, columns)](
        out, gate, up, count, gate.stride(0), 0 if up is None else up.stride(0),
        width, op.name, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip
    return out
