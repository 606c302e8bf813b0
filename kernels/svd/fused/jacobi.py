"""One-sided Jacobi on one square matrix in memory, two blocks of columns at a time.

The matrix is interleaved, eight rows at a time, so that a column fills whole memory sectors.
"""

import torch
import triton
import triton.language as tl

from ...runtime.floats import least, places
from ...runtime.launch import power_of_two
from .cholesky import Solver
from .rotations import MOST_SWEEPS, Slot, converged, joined, meet, settled, slot_of


def jacobi_solver(size: int, dtype: torch.dtype, few: bool) -> Solver:
    """What was fastest on an H100. `few` matrices would leave most of the card idle."""
    padded = power_of_two(size)
    if dtype == torch.float32 and (padded == 128 or (few and padded == 64)):
        return Solver(size, padded, 4, slots=padded // 64, lanes=32)  # two blocks hold it all
    warps = max(1, padded * dtype.itemsize // 256)
    return Solver(size, padded, warps, slots=2 if size > 32 else 1, lanes=min(16, padded // 2))


@triton.jit
def interleaved(rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The offsets of entries of a SIZE × SIZE matrix."""
    return (rows // 8 * SIZE + columns) * 8 + rows % 8


@triton.jit
def _piece(
    matrix: tl.tensor,
    ids: tl.tensor,
    n: tl.tensor,
    TOP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    top, ids = TOP + 4 * tl.arange(0, ROWS // 4)[None, :, None], ids[:, None, None]
    pointers = matrix + 8 * ids + (interleaved(top, 0, SIZE) + tl.arange(0, 4)[None, None, :])
    # The 2 is too small to widen a load. It only makes the compiler spread lanes along the columns.
    pointers = tl.max_contiguous(tl.multiple_of(pointers, (4, 4, 16)), (2, 1, 4))
    return pointers, (top < SIZE) & (ids < n)


@triton.jit
def _load(
    matrix: tl.tensor,
    order: tl.tensor,
    first: tl.tensor,
    used: tl.tensor,
    n: tl.tensor,
    SOLVER: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
) -> Slot:
    """The slot of the columns order[first : first + used]; the id n stands for none."""
    LANES: tl.constexpr = SOLVER.lanes
    GROUPS: tl.constexpr = min(ROWS // 4, 32 * SOLVER.warps // LANES)
    lane = tl.arange(0, LANES)
    present = (lane < used) & (first + lane < n)
    ids = tl.where(present, tl.load(order + first + lane, present, other=0.0).to(tl.int32), n)
    pieces = ()  # type: tl.tuple
    for piece in tl.static_range(PIECES):
        pointers, inside = _piece(matrix, ids, n, piece * ROWS, SOLVER.size, ROWS)
        tile = tl.permute(tl.load(pointers, inside, other=0.0), (2, 1, 0))
        pieces += (tl.reshape(tile, (4, ROWS // 4 // GROUPS, GROUPS, LANES)),)
    return slot_of(pieces, ids[None, None, None, :], PIECES, True)


@triton.jit
def _store(
    matrix: tl.tensor,
    squares: tl.tensor,
    slot: Slot,
    n: tl.tensor,
    SIZE: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    LANES: tl.constexpr = slot.square.shape[3]
    ids = tl.reshape(tl.max(slot.ids, 2), (LANES,))
    for piece in tl.static_range(PIECES):
        pointers, inside = _piece(matrix, ids, n, piece * ROWS, SIZE, ROWS)
        tile = tl.reshape(slot.pieces[piece], (4, ROWS // 4, LANES))
        tl.store(pointers, tl.permute(tile, (2, 1, 0)), inside)
    tl.store(squares + slot.ids, slot.square, slot.ids < n)


@triton.jit
def orthogonalise(
    matrix: tl.tensor, squares: tl.tensor, order: tl.tensor, n: tl.tensor, SOLVER: tl.constexpr
) -> None:
    """Rotate an interleaved n × n matrix in place until its columns are orthogonal. Leaves their
    squared lengths, and their `order` from the longest down.
    """
    SIZE: tl.constexpr = SOLVER.size
    N: tl.constexpr = SOLVER.padded
    SLOTS: tl.constexpr = SOLVER.slots
    LANES: tl.constexpr = SOLVER.lanes
    PIECES: tl.constexpr = 3 if 4 * SIZE <= 3 * N else 1
    ROWS: tl.constexpr = N // 4 if PIECES == 3 else N
    GROUPS: tl.constexpr = min(ROWS // 4, 32 * SOLVER.warps // LANES)
    i = tl.arange(0, N)
    tl.store(order + i, i, i < n)
    tl.debug_barrier()
    blocks = 2 * tl.cdiv(n, 2 * SLOTS * LANES)
    used = tl.cdiv(n, blocks * SLOTS)
    sweeps = MOST_SWEEPS + 0 * n
    while sweeps > 0:
        cosine = tl.zeros((1, 1, GROUPS, LANES), matrix.dtype.element_ty)
        tangent = tl.zeros_like(cosine)
        for first in range(blocks - 1):
            xs = []  # type: tl.tuple
            for slot in tl.static_range(SLOTS):
                start = (first * SLOTS + slot) * used
                loaded = _load(matrix, order, start, used, n, SOLVER, PIECES, ROWS)
                xs = joined(xs, [loaded])
            # The next block comes last, because pairing within the two mixes their columns.
            for later in range(first + 2, blocks + 1):
                second = tl.where(later < blocks, later, first + 1)
                ys = []  # type: tl.tuple
                for slot in tl.static_range(SLOTS):
                    begin = (second * SLOTS + slot) * used
                    loaded = _load(matrix, order, begin, used, n, SOLVER, PIECES, ROWS)
                    ys = joined(ys, [loaded])
                within = (second == first + 1) & (first % 2 == 0)
                xs, ys, worst = meet(xs, ys, used, within, least(cosine), PIECES, True)
                cosine, tangent = tl.maximum(cosine, worst[0]), tl.maximum(tangent, worst[1])
                xs = [settled(each, PIECES, True) for each in xs]
                for slot in tl.static_range(SLOTS):
                    _store(matrix, squares, settled(ys[slot], PIECES, True), n, SIZE, PIECES, ROWS)
            for slot in tl.static_range(SLOTS):
                _store(matrix, squares, xs[slot], n, SIZE, PIECES, ROWS)
            tl.debug_barrier()
        # Sorting keeps equal singular values together, without which they converge slowly.
        tl.store(order + places(squares, 1, n, N), i, i < n)
        tl.debug_barrier()
        sweeps = tl.where(converged(tl.max(cosine), tl.max(tangent)), 0, sweeps - 1)
