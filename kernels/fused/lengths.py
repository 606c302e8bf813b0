"""The lengths of the rows of small matrices, in an order of summation that no batch changes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, ceil_div

_ROWS, _COLUMNS = 16, 128


@triton.jit(do_not_specialize=["m", "n"])
def lengths_kernel(
    x: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float64)
    for left in range(0, n, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)[None, :]
        inside = (rows[:, None] < m) & (columns < n)
        tile = tl.load(x + rows[:, None] * n + columns, inside, other=0.0).to(tl.float64)
        total += tile * tile
    tl.store(out + rows, tl.sqrt(tl.sum(total, 1)), rows < m)


def row_lengths(x: Tensor) -> Tensor:
    """In float64, where no square overflows."""
    out = x.new_empty(x.shape[:-1], dtype=torch.float64)
    m, n = out.numel(), x.shape[-1]
    Launch(lengths_kernel, ceil_div(m, _ROWS), m=m, n=n, ROWS=_ROWS, COLUMNS=_COLUMNS)(
        x.contiguous(), out
    )
    return out
