"""One-sided Jacobi: rotate the columns of one square matrix until they are orthogonal.

Two blocks of columns are in registers at a time, a pair of columns to a lane, so that a rotation
needs no other lane and the next pairing is one shuffle away. In memory the matrix is interleaved,
four rows at a time, which lets each lane load its own column 16 bytes at once.
"""

import triton
import triton.language as tl

from .floats import epsilon, places

MOST_SWEEPS = tl.constexpr(40)


@triton.jit
def interleaved(rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The offsets of entries of a SIZE × SIZE matrix."""
    return (rows // 4 * SIZE + columns) * 4 + rows % 4


@triton.jit
def _inner(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x * y, 0, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _columns(
    matrix: tl.tensor, ids: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    group, ids = tl.arange(0, N // 4)[:, None, None], tl.permute(ids, (1, 2, 0))
    pointers = matrix + 4 * ids + (group * (4 * SIZE) + tl.arange(0, 4)[None, None, :])
    return pointers, (4 * group < SIZE) & (ids < n)


@triton.jit
def _load(
    matrix: tl.tensor, ids: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """The columns `ids` as (4, N / 4, lanes), the order in which shuffles keep their layout."""
    pointers, used = _columns(matrix, ids, n, SIZE, N)
    return tl.permute(tl.load(pointers, used, other=0.0), (2, 0, 1))


@triton.jit
def _store(
    matrix: tl.tensor,
    squares: tl.tensor,
    ids: tl.tensor,
    x: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
) -> None:
    pointers, used = _columns(matrix, ids, n, SIZE, N)
    tl.store(pointers, tl.permute(x, (1, 2, 0)), used)
    tl.store(squares + ids, _inner(x, x), ids < n)


@triton.jit
def _take(x: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(lanes, x.shape), 2)


@triton.jit
def _trade(
    x: tl.tensor, y: tl.tensor, lane: tl.tensor, bit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of two lanes that differ in `bit`, the first gets both x columns and the other both y."""
    second = (lane & bit) != 0
    received = _take(tl.where(second, x, y), lane ^ bit)
    return tl.where(second, received, x), tl.where(second, y, received)


@triton.jit
def _visit(
    matrix: tl.tensor,
    squares: tl.tensor,
    x_ids: tl.tensor,
    y_ids: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    block: tl.tensor,
    within: tl.tensor,
    N: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rotate each column of one block against each of another, and `within` the blocks too.

    Returns each lane's largest squared cosine and squared tangent.
    """
    lane = tl.arange(0, LANES)[None, None, :]
    x, y = _load(matrix, x_ids, n, SIZE, N), _load(matrix, y_ids, n, SIZE, N)
    xx, yy = _inner(x, x), _inner(y, y)
    tiny = epsilon(xx) * epsilon(xx) * 0.0625
    # A rotation is two shears, which leave a column too long by √(1 + growth). Summing the growth
    # keeps small rotations from biasing the lengths, as a product of cosines near 1 would.
    x_growth, y_growth = tl.zeros_like(xx), tl.zeros_like(xx)
    cosine, tangent = tl.zeros_like(xx), tl.zeros_like(xx)

    # Lanes `stride` apart form a ring that y walks round; then the halves pair up among themselves.
    stride = 1
    while stride <= LANES:
        steps = (block + stride - 1) // stride
        ring = steps * stride
        neighbour = tl.where(lane + stride < ring, lane + stride, lane + stride - ring)
        neighbour = tl.where(lane < ring, neighbour, lane)
        for _ in range(steps):
            xy = _inner(x, y)
            x_share, y_share = xy * (1 / (1 + x_growth)), xy * (1 / (1 + y_growth))
            coupling = x_share * y_share  # the true inner product, squared
            gap = yy - xx
            rotates = coupling > tiny * xx * yy
            root = tl.abs(gap) + tl.sqrt(gap * gap + 4 * coupling)
            rate = tl.where(rotates, tl.where(gap < 0, -2, 2) / tl.where(rotates, root, 1), 0)
            y, x = y + rate * x_share * x, x - rate * y_share * y
            moved = rate * coupling
            turn = rate * moved
            cosine = tl.maximum(cosine, coupling / tl.where(rotates, xx * yy, float("inf")))
            tangent = tl.maximum(tangent, turn)
            xx = tl.maximum(xx - moved, epsilon(xx) * xx)
            yy = tl.maximum(yy + moved, epsilon(yy) * yy)
            x_growth += turn * (1 + x_growth)
            y_growth += turn * (1 + y_growth)
            y, yy, y_growth = _take(y, neighbour), _take(yy, neighbour), _take(y_growth, neighbour)
        if within & (stride < LANES):
            x, y = _trade(x, y, lane, stride)
            xx, yy = _trade(xx, yy, lane, stride)
            x_growth, y_growth = _trade(x_growth, y_growth, lane, stride)
            x_ids, y_ids = _trade(x_ids, y_ids, lane, stride)
        stride = tl.where(within, 2 * stride, 2 * LANES)

    x, y = _shorten(x, x_growth), _shorten(y, y_growth)
    _store(matrix, squares, x_ids, x, n, SIZE, N)
    _store(matrix, squares, y_ids, y, n, SIZE, N)
    tl.debug_barrier()
    return cosine, tangent


@triton.jit
def _shorten(x: tl.tensor, growth: tl.tensor) -> tl.tensor:
    """x / √(1 + growth), with no bias from the approximate square root."""
    guess = tl.rsqrt(1 + growth)
    residual = tl.fma(-guess, guess, 1.0) - guess * guess * growth
    return x * tl.fma(0.5 * guess, residual, guess)


@triton.jit
def _block(order: tl.tensor, index: tl.tensor, block: tl.tensor, n: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The columns of one block, by lane; n stands for none."""
    lane = tl.arange(0, LANES)[None, None, :]
    place = index * block + lane
    used = (lane < block) & (place < n)
    return tl.where(used, tl.load(order + place, used, other=0.0).to(tl.int32), n)


@triton.jit
def orthogonalise(
    matrix: tl.tensor,
    squares: tl.tensor,
    order: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Rotate an interleaved n × n matrix in place. Its columns must be 2²⁰ long at most, and 2⁻¹⁰
    at least in float32. Leaves their squared lengths, and their `order` from the longest down.
    """
    i = tl.arange(0, N)
    tl.store(order + i, i, i < n)
    tl.debug_barrier()
    blocks = 2 * ((n + 2 * LANES - 1) // (2 * LANES))
    block = (n + blocks - 1) // blocks
    sweeps = MOST_SWEEPS + 0 * n
    while sweeps > 0:
        cosine = tl.zeros((1, 1, LANES), matrix.dtype.element_ty)
        tangent = tl.zeros_like(cosine)
        for first in range(blocks - 1):
            for second in range(first + 1, blocks):
                within = (second == first + 1) & (first % 2 == 0)
                x_ids = _block(order, first, block, n, LANES)
                y_ids = _block(order, second, block, n, LANES)
                c, t = _visit(matrix, squares, x_ids, y_ids, n, SIZE, block, within, N, LANES)
                cosine, tangent = tl.maximum(cosine, c), tl.maximum(tangent, t)
        # Sorting keeps equal singular values together, without which they converge slowly.
        tl.store(order + places(squares, 1, n, N), i, i < n)
        tl.debug_barrier()
        # A rotation by t leaves t times the cosines of its neighbours in pairs already done.
        worst = tl.max(cosine)
        left_over = worst * tl.maximum(worst, tl.max(tangent))
        sweeps = tl.where(left_over > 256 * epsilon(worst) * epsilon(worst), sweeps - 1, 0)
