"""A ragged batch as the kernels find it: a table with a row for each matrix.

A matrix in several parts of one width has an address for each. The column ORDER lists the matrices
from the tallest down: a program that takes a whole matrix would hold up the launch if it began a
tall one last.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.tiles import Matrix, Storage, view
from ...svd.fused.gram import widest_gram_tile
from .. import Ragged, Sizes, to_device

ORDER, HEIGHT, WIDTH, ADDRESSES = map(tl.constexpr, range(4))  # the table's columns


class SideBySide(Ragged):
    """Batches of the same shapes, joined where they lie."""

    def __init__(self, parts: Sequence[Ragged], width: int) -> None:
        first = parts[0]
        self.parts, self.width = parts, width
        self.heights, self.widths = first.heights, len(parts) * first.widths
        self.transposed, self.dtype, self.device = first.transposed, first.dtype, first.device

    @cached_property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        """Joined copies, for plain torch to work on while a kernel compiles."""
        pieces = zip(*(part.tensors for part in self.parts), strict=True)
        return [torch.cat(each, 0 if self.transposed else 1) for each in pieces]

    @staticmethod
    def takes(parts: Sequence[Ragged], width: int) -> bool:
        """Whether no tile would straddle two parts."""
        each = parts[0].width
        alike = all(x.dtype == parts[0].dtype and x.widths.min() == x.width == each for x in parts)
        return alike and each % widest_gram_tile(width) == 0


class Table(NamedTuple):
    rows: Tensor
    kind: Tensor  # `rows` viewed in the matrices' dtype, which is how a kernel learns that
    storage: Storage  # with an alignment above 1, addresses are multiples of 16 bytes


_tables: WeakKeyDictionary[Ragged, Table] = WeakKeyDictionary()


def table_columns(order: Sizes, heights: Sizes, widths: Sizes, *addresses: Sizes) -> Sizes:
    return np.array([order, heights, widths, *addresses])


def table_of(x: Ragged) -> Table:
    if (found := _tables.get(x)) is None:
        parts = x.parts if isinstance(x, SideBySide) else [x]
        addresses = [part.addresses for part in parts]
        columns = table_columns(x.heights.argsort()[::-1], x.heights, parts[0].widths, *addresses)
        rows = to_device(columns.T.copy(), x.device)
        storage = Storage(x.transposed, alignment(parts), len(parts))
        found = _tables[x] = Table(rows, rows.view(x.dtype), storage)
    return found


def alignment(batches: Sequence[Ragged]) -> int:
    bits = [x.addresses | 2 * x.stored_shape[1] for x in batches]
    return 1 if np.bitwise_or.reduce(bits, None) % 16 else 8


@triton.jit
def nth_tallest(table: tl.tensor, n: tl.tensor, STORAGE: tl.constexpr) -> tl.tensor:
    return tl.load(table + (ADDRESSES + STORAGE.parts) * n + ORDER)


@triton.jit
def entry(
    table: tl.tensor, kind: tl.tensor, index: tl.tensor, part: tl.tensor, STORAGE: tl.constexpr
) -> Matrix:
    """One part of one matrix."""
    row = table + (ADDRESSES + STORAGE.parts) * index
    pointer = tl.load(row + ADDRESSES + part).to(kind.dtype)
    if STORAGE.align > 1:
        pointer = tl.multiple_of(pointer, 16)
    height, width = tl.load(row + HEIGHT).to(tl.int32), tl.load(row + WIDTH).to(tl.int32)
    stride = height if STORAGE.transposed else width
    return view(pointer, height, width, stride, STORAGE.transposed, STORAGE.align)


@triton.jit
def entry_around(
    table: tl.tensor, kind: tl.tensor, index: tl.tensor, column: tl.tensor, STORAGE: tl.constexpr
) -> Matrix:
    """One whole matrix, of which only the part with this column may be read."""
    x = entry(table, kind, index, 0, STORAGE)
    if STORAGE.parts == 1:
        return x
    else:
        part = tl.minimum(column // x.columns, STORAGE.parts - 1)
        pointer = entry(table, kind, index, part, STORAGE).pointer
        pointer -= (part * x.columns).to(tl.int64) * x.column_stride
        return Matrix(pointer, x.rows, STORAGE.parts * x.columns, x.row_stride, x.column_stride)
