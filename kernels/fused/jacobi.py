"""One-sided Jacobi on one square matrix in memory, two blocks of columns at a time.

The matrix is interleaved, four rows at a time, so that a lane loads 16 bytes of its column at once.
"""

import triton
import triton.language as tl

from .floats import least, places
from .rotations import MOST_SWEEPS, converged, meet, settled, slot_of


@triton.jit
def interleaved(rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The offsets of entries of a SIZE × SIZE matrix."""
    return (rows // 4 * SIZE + columns) * 4 + rows % 4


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
    pointers = matrix + 4 * ids + (top * SIZE + tl.arange(0, 4)[None, None, :])
    # The 2 is too small to widen a load. It only makes the compiler spread lanes along the columns.
    return tl.max_contiguous(pointers, (2, 1, 4)), (top < SIZE) & (ids < n)


@triton.jit
def _load(
    matrix: tl.tensor,
    order: tl.tensor,
    first: tl.tensor,
    used: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The slot of the columns order[first : first + used]; the id n stands for none."""
    lane = tl.arange(0, LANES)
    present = (lane < used) & (first + lane < n)
    ids = tl.where(present, tl.load(order + first + lane, present, other=0.0).to(tl.int32), n)
    pieces = ()
    for piece in tl.static_range(PIECES):
        pointers, inside = _piece(matrix, ids, n, piece * ROWS, SIZE, ROWS)
        tile = tl.permute(tl.load(pointers, inside, other=0.0), (2, 1, 0))
        pieces += (tl.reshape(tile, (4, ROWS // 4 // GROUPS, GROUPS, LANES)),)
    return slot_of(pieces, ids[None, None, None, :], PIECES, True)


@triton.jit
def _store(
    matrix: tl.tensor,
    squares: tl.tensor,
    slot: tl.tuple,
    n: tl.tensor,
    SIZE: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    pieces, square, _, by_thread = settled(slot, PIECES, True)
    LANES: tl.constexpr = square.shape[3]
    ids = tl.reshape(tl.max(by_thread, 2), (LANES,))
    for piece in tl.static_range(PIECES):
        pointers, inside = _piece(matrix, ids, n, piece * ROWS, SIZE, ROWS)
        tile = tl.reshape(pieces[piece], (4, ROWS // 4, LANES))
        tl.store(pointers, tl.permute(tile, (2, 1, 0)), inside)
    tl.store(squares + by_thread, square, by_thread < n)


@triton.jit
def orthogonalise(
    matrix: tl.tensor,
    squares: tl.tensor,
    order: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Rotate an interleaved n × n matrix in place until its columns are orthogonal. Leaves their
    squared lengths, and their `order` from the longest down.
    """
    PIECES: tl.constexpr = 3 if 4 * SIZE <= 3 * N else 1
    ROWS: tl.constexpr = N // 4 if PIECES == 3 else N
    LANES: tl.constexpr = min(32, N // 2) // SLOTS
    GROUPS: tl.constexpr = min(ROWS // 4, 32 * WARPS // LANES)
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
            for second in range(first + 1, blocks):
                xs, ys = (), ()
                for slot in tl.static_range(SLOTS):
                    i_x, i_y = (first * SLOTS + slot) * used, (second * SLOTS + slot) * used
                    xs += (_load(matrix, order, i_x, used, n, SIZE, PIECES, ROWS, GROUPS, LANES),)
                    ys += (_load(matrix, order, i_y, used, n, SIZE, PIECES, ROWS, GROUPS, LANES),)
                within = (second == first + 1) & (first % 2 == 0)
                xs, ys, worst = meet(xs, ys, used, within, least(cosine), PIECES, True)
                cosine, tangent = tl.maximum(cosine, worst[0]), tl.maximum(tangent, worst[1])
                for slot in tl.static_range(SLOTS):
                    _store(matrix, squares, xs[slot], n, SIZE, PIECES, ROWS)
                    _store(matrix, squares, ys[slot], n, SIZE, PIECES, ROWS)
                tl.debug_barrier()
        # Sorting keeps equal singular values together, without which they converge slowly.
        tl.store(order + places(squares, 1, n, N), i, i < n)
        tl.debug_barrier()
        sweeps = tl.where(converged(tl.max(cosine), tl.max(tangent)), 0, sweeps - 1)
