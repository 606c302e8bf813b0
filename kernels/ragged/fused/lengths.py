"""The lengths of the rows of small matrices, in an order of summation that no batch changes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.floats import unit_scale
from ...runtime.launch import Launch, ceil_div
from ...runtime.tiles import Matrix, load_tile

_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(128)


@triton.jit
def squared_rows(x: Matrix, top: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """In float64, where no square overflows. The sums are in float32, at a scale that suits it."""
    peaks = tl.zeros((ROWS, COLUMNS), x.pointer.dtype.element_ty)
    for left in range(0, x.columns, COLUMNS):
        peaks = tl.maximum(peaks, tl.abs(load_tile(x, top, left, ROWS, COLUMNS)))
    scale, total = unit_scale(tl.max(peaks, 1)), tl.zeros_like(peaks)
    for left in range(0, x.columns, COLUMNS):
        tile = load_tile(x, top, left, ROWS, COLUMNS) * scale[:, None]
        total += tile * tile
    wide = scale.to(tl.float64)
    return tl.sum(total, 1).to(tl.float64) / wide / wide


@triton.jit(do_not_specialize=["m", "n"])
def lengths_kernel(x: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor) -> None:
    top = tl.program_id(0).to(tl.int64) * _ROWS
    squares = squared_rows(Matrix(x, m, n, n, 1), top, _ROWS, _COLUMNS)
    rows = top + tl.arange(0, _ROWS)
    tl.store(out + rows, tl.sqrt(squares), rows < m)


def row_lengths(x: Tensor) -> Tensor:
    """As float64."""
    out = x.new_empty(x.shape[:-1], dtype=torch.float64)
    m, n = out.numel(), x.shape[-1]
    Launch(lengths_kernel, ceil_div(m, _ROWS.value), m=m, n=n)(x.contiguous(), out)
    return out
