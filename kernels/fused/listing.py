"""A ragged batch as the kernels find it: a table with a row for each matrix.

A row is (turn, height, width, address), with more addresses for a matrix in several parts of that
width. The turns list the matrices from the tallest down: a program that takes a whole matrix would
hold up the launch if it began a tall one last.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from ..ragged import Ragged, small
from .tiles import view
from .tiling import widest_gram_tile


class SideBySide(Ragged):
    """Batches of the same shapes, joined where they lie."""

    def __init__(self, parts: Sequence[Ragged], width: int) -> None:
        first = parts[0]
        self.parts, self.width = parts, width
        self.heights, self.widths = first.heights, len(parts) * first.widths
        self.transposed, self.dtype, self.device = first.transposed, first.dtype, first.device

    @staticmethod
    def takes(parts: Sequence[Ragged], width: int) -> bool:
        """Whether no tile would straddle two parts."""
        each = parts[0].width
        alike = all(x.dtype == parts[0].dtype and x.widths.min() == x.width == each for x in parts)
        return alike and each % widest_gram_tile(width) == 0


class Listing(NamedTuple):
    table: Tensor
    kind: Tensor  # only gives the matrices' dtype
    parts: int
    align: int  # if above 1, of every line in elements; addresses are then multiples of 16


_listings: WeakKeyDictionary[Ragged, Listing] = WeakKeyDictionary()


def listing(x: Ragged) -> Listing:
    if (found := _listings.get(x)) is None:
        parts = x.parts if isinstance(x, SideBySide) else [x]
        columns = [x.heights.argsort()[::-1], x.heights, parts[0].widths]
        table = small(np.array(columns + [part.addresses for part in parts]).T.copy(), x.device)
        found = _listings[x] = Listing(table, table.view(x.dtype), len(parts), alignment(parts))
    return found


def alignment(batches: Sequence[Ragged]) -> int:
    bits = [x.addresses | 2 * x.stored_shape[1] for x in batches]
    return 1 if np.bitwise_or.reduce(bits, None) % 16 else 8


@triton.jit
def in_turn(table: tl.tensor, turn: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    return tl.load(table + (3 + PARTS) * turn)


@triton.jit
def entry(
    table: tl.tensor,
    kind: tl.tensor,
    index: tl.tensor,
    part: tl.tensor,
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """One part of one matrix."""
    row = table + (3 + PARTS) * index
    pointer = tl.load(row + 3 + part).to(kind.dtype)
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    height, width = tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    return view(pointer, height, width, height if TRANSPOSED else width, TRANSPOSED, ALIGN)


@triton.jit
def entry_around(
    table: tl.tensor,
    kind: tl.tensor,
    index: tl.tensor,
    column: tl.tensor,
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """One whole matrix, of which only the part with this column may be read."""
    x = entry(table, kind, index, 0, PARTS, TRANSPOSED, ALIGN)
    if PARTS == 1:
        return x
    else:
        part = tl.minimum(column // x[2], PARTS - 1)
        pointer = entry(table, kind, index, part, PARTS, TRANSPOSED, ALIGN)[0]
        return pointer - (part * x[2]).to(tl.int64) * x[4], x[1], PARTS * x[2], x[3], x[4]
