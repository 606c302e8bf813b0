"""From a ragged batch to stacks of matrices and back, in a few calls for each stack."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...runtime.precision import product_dtype
from .. import Ragged, equal_runs, to_device

_MOST_VALUES = 2**26  # of a stack, which bounds the memory that its copies take
# A float32 sum over this many rows is right to about 1e-7. A library's own longer sum may not be.
_BLOCK = 256


def stacks(x: Ragged, *others: Ragged) -> Iterator[slice]:
    """Neighbours of one height, as many as make a stack. The others have the same heights."""
    width = max(batch.width for batch in (x, *others))
    return equal_runs(x.heights[None], x.heights * width, _MOST_VALUES)


def gather(x: Ragged, run: slice) -> Tensor:
    """One of the `stacks` as (matrices, height, the widest's width), padded with zeros.

    It may be a view of `x`, and has its dtype.
    """
    widths, height = x.widths[run], int(x.heights[run.start])
    count, width = len(widths), int(widths.max())
    if widths.min() < width:
        return _padded(x, run)
    if hasattr(x, "buffer"):
        return tall_view(x, run)
    shape = (width, height) if x.transposed else (height, width)
    stored = _cat(x.tensors[run], 0).view(count, *shape)
    return stored.mT if x.transposed else stored


def _padded(x: Ragged, run: slice) -> Tensor:
    """Puts all columns side by side, with one of zeros at the end, and picks from those."""
    widths, height, tensors = x.widths[run], int(x.heights[run.start]), x.tensors[run]
    columns, starts = np.arange(widths.max()), np.cumsum(widths) - widths
    places = np.where(columns < widths[:, None], starts[:, None] + columns, widths.sum())
    picks = to_device(places, x.device)
    if x.transposed:
        return _cat([*tensors, tensors[0].new_zeros(1, height)], 0)[picks].mT
    return _cat([*tensors, tensors[0].new_zeros(height, 1)], 1)[:, picks].transpose(0, 1)


def _cat(tensors: list[Tensor], axis: int) -> Tensor:
    # Given an `out`, autocast leaves the call alone: it may refuse the half dtype it does not use.
    return torch.cat(tensors, axis, out=tensors[0].new_empty(0))


def tall_view(x: Ragged, run: slice) -> Tensor:
    """One of the `stacks` of a batch in one buffer, whose matrices there have one width."""
    return x.stacked(run).mT if x.transposed else x.stacked(run)


def scatter(stack: Tensor, out: Ragged, run: slice) -> None:
    """Undoes `gather`, for a batch that lies in one buffer."""
    height, widths = stack.shape[1], out.widths[run]
    if widths.min() == widths.max():
        tall_view(out, run).copy_(stack)
        return
    # The table has, for each column to copy, its place in the stack and in the buffer.
    matrices, columns = (np.arange(stack.shape[2]) < widths[:, None]).nonzero()
    tops = out.starts[run][matrices] + columns * (height if out.transposed else 1)
    table = to_device(np.array([matrices, columns, tops, widths[matrices]]), out.device)
    rows = torch.arange(height, device=out.device)
    if out.transposed:  # either way, neighbours in the buffer are written together
        values, places = stack.mT[table[0], table[1]], table[2][:, None] + rows
    else:
        values = stack.transpose(0, 1)[:, table[0], table[1]]
        places = (rows[:, None] * table[3]).add_(table[2])
    out.buffer[places] = values.to(out.dtype)


def blocks(x: Ragged, run: slice, width: int) -> Tensor:
    """One of the `stacks` for `blocked_cross`, as (matrices, blocks, rows, columns).

    A block has room for `width` rows, so that the blocks' products take no more memory than they.
    """
    stack = gather(x, run)
    count, height, columns = stack.shape
    pieces = max(1, -(-height // max(_BLOCK, width)))
    rows = -(-height // (8 * pieces)) * 8
    out = stack.new_empty(count, pieces * rows, columns, dtype=product_dtype(x.device))
    if pieces * rows == height:
        out.copy_(stack)
    else:
        out[:, :height], out[:, height:] = stack, 0
    return out.view(count, pieces, rows, columns)


def blocked_cross(a: Tensor, b: Tensor) -> Tensor:
    """AᵀB of `blocks`, as the sum of the blocks' own products."""
    products = torch.bmm(a.flatten(0, 1).mT, b.flatten(0, 1))
    return products.view(*a.shape[:2], *products.shape[1:]).sum(1)
