"""The kernels that bring the SVD of a tall matrix A down to that of a square one, by Cholesky QR.

A pass takes the Cholesky factor of a Gram matrix. That gives R in A = Q R, and a triangular map
with Q = A · map. Where A is too badly conditioned for the Gram matrix's precision, both are rough.
Then A · map is written out as Y, which is better conditioned, and another pass starts from Y
(Fukaya et al., 2020). Once R = P S Vᵀ is known, U = Q P is one more product, of A or of the last Y.

Every launch that may not be needed is a step with a flag for each matrix, so nothing waits for the
host. Step 0 is the pass over A. Step p writes Y for the pth time, and makes the pass over that Y.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.floats import epsilon, scramble, unit_scale
from ...runtime.tiles import (
    Matrix,
    dot,
    load_tile,
    member,
    product_tile,
    store_tile,
    view,
    zero_tile,
)
from .cholesky import (
    MOST_SHRINK,
    PANEL,
    Cholesky,
    attempt,
    scratch_of,
    times_triangle,
    weigh,
    weights,
)
from .gram import gram_tile, lower_corner
from .workspace import MATRIX, SCALE, SPARE, Workspace, matrix_of, row_of, workspace

# A matrix has 16 notes, in the second half of its workspace's row SCALE. Note p is the flag of step
# p. The last product has two steps, of which a matrix takes one: in float32, or in float64.
MOST_REWRITES, QUICK, PRECISE = map(tl.constexpr, (8, 10, 11))
# These notes say whether the matrix may be singular, and the length of its longest column.
SINGULAR, LONGEST = map(tl.constexpr, (12, 13))
MOST_UNSCALED = tl.constexpr(16)  # columns. Such an R goes to `short`, which scales it itself.

# Of the longest column over the least singular value: where float32 makes U orthonormal to 5e-5.
_MOST_QUICK_CONDITION = tl.constexpr(96.0)
# The factors that bring entries of about 1, and their map, into the range of float16.
_OF_SOURCE, _OF_MAP = tl.constexpr(2.0**12), tl.constexpr(2.0**7)
SIZES = ["m", "n", "batch_stride", "stride", "work_stride", "step", "splits", "span", "forced"]


class State(NamedTuple):
    """What the kernels keep for one matrix."""

    work: Workspace  # of R
    notes: tl.tensor
    scratch: tl.tensor  # of `Cholesky`. It holds the map, and later the map times P.
    size: tl.tensor  # of its Gram matrix


@triton.jit
def _size(n: tl.tensor) -> tl.tensor:
    return tl.cdiv(n, PANEL) * PANEL


@triton.jit
def _state(
    works: tl.tensor,
    scratches: tl.tensor,
    index: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    size: tl.tensor,
) -> State:
    work = workspace(works, index, work_stride, n)
    return State(work, row_of(work, SCALE) + 16, scratch_of(scratches, index, size), size)


@triton.jit
def _needs(state: State, step: tl.tensor) -> tl.tensor:
    return (step == 0) | (tl.load(state.notes + step) != 0)


@triton.jit
def _scale(state: State, peak: tl.tensor, of_a: tl.tensor) -> tl.tensor:
    """What A, or else Y, is multiplied by. A Gram matrix in a wider dtype needs no scale."""
    if state.scratch.dtype == state.notes.dtype:
        return tl.where(of_a, unit_scale(tl.load(peak) * (0.5 / _OF_SOURCE)), _OF_SOURCE)
    else:
        return tl.full((), 1, state.notes.dtype.element_ty)


@triton.jit
def _like(a: Matrix, ys: tl.tensor, index: tl.tensor, STORAGE: tl.constexpr) -> Matrix:
    """One of a batch without gaps, whose matrices have the shape of A."""
    stride = a.rows if STORAGE.transposed else a.columns
    return member(ys, index, a.rows, a.columns, a.rows.to(tl.int64) * a.columns, stride, STORAGE)


@triton.jit
def _either(first: tl.tensor, a: Matrix, b: Matrix, STORAGE: tl.constexpr) -> Matrix:
    """One of two matrices that are stored the same way, so that their code is compiled once."""
    if STORAGE.transposed:
        stride = tl.where(first, a.column_stride, b.column_stride)
    else:
        stride = tl.where(first, a.row_stride, b.row_stride)
    pointer = tl.where(first, a.pointer, b.pointer)
    return view(pointer, a.rows, a.columns, stride, STORAGE.transposed, STORAGE.align)


@triton.jit(do_not_specialize=SIZES)
def gram_kernel(
    x: tl.tensor,
    ys: tl.tensor,
    peaks: tl.tensor,
    works: tl.tensor,
    scratches: tl.tensor,
    grams: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    work_stride: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One tile of the Gram matrix of `span` rows; a matrix is `splits` such parts."""
    side, size = tl.cdiv(n, TILING.rows), _size(n)
    tiles = side * (side + 1) // 2
    part = tl.program_id(0) // tiles
    index = part // splits
    state = _state(works, scratches, index, work_stride, n, size)
    if _needs(state, step):
        a = member(x, index, m, n, batch_stride, stride, STORAGE)
        source = _either(step == 0, a, _like(a, ys, index, STORAGE), STORAGE)
        out = Matrix(grams + part.to(tl.int64) * size * size, size, size, size, 1)
        first = part % splits * (span // TILING.depth) * TILING.depth
        corner = lower_corner(tl.program_id(0) % tiles, TILING)
        last, scale = tl.minimum(first + span, m), _scale(state, peaks + index, step == 0)
        gram_tile(source, source.pointer, out, corner, first, last, scale, TILING)


@triton.jit
def _add_parts(entries: tl.tensor, splits: tl.tensor, size: tl.tensor) -> None:
    """The sum of these entries of `splits` Gram matrices takes the place of the first."""
    total = tl.load(entries)
    for part in tl.range(1, splits, loop_unroll_factor=8):
        total += tl.load(entries + tl.cast(part, tl.int64) * size * size)
    tl.store(entries, total)


@triton.jit(do_not_specialize=SIZES)
def add_parts_kernel(grams: tl.tensor, n: tl.tensor, splits: tl.tensor) -> None:
    """For more parts than the program that factors a matrix should add up."""
    size = _size(n)
    runs = size * size // 256
    first = (tl.program_id(0) // runs).to(tl.int64) * splits * size * size
    _add_parts(grams + first + tl.program_id(0) % runs * 256 + tl.arange(0, 256), splits, size)


@triton.jit
def _publish(
    state: State, r: Matrix, factor: tl.tensor, N: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """Writes R times a factor, and fills the map's other triangle with zeros. Returns the sum of
    the map's squares."""
    ROWS: tl.constexpr = max(1, min(16, 512 * WARPS // N))
    scratch, size, j = state.scratch, state.size, tl.arange(0, N)[None, :]
    lengths = factor / tl.load(weights(scratch, size) + j, j < r.rows, other=1.0)
    columns, squares = Matrix(scratch, size, size, 2 * size, 1), tl.zeros((ROWS, N), tl.float32)
    map_ = Matrix(scratch + size, size, size, 2 * size, 1)
    for top in range(0, size, ROWS):
        i = top + tl.arange(0, ROWS)[:, None]
        rows = tl.where(j >= i, load_tile(columns, top, 0, ROWS, N), 0) * lengths
        inverse = tl.where(j <= i, load_tile(map_, top, 0, ROWS, N), 0)
        store_tile(r, top, 0, rows)
        store_tile(map_, top, 0, inverse)
        squares += (inverse * inverse).to(tl.float32)
    tl.debug_barrier()
    return tl.sum(squares)


@triton.jit
def _factor_with_least_shrink(
    state: State,
    c: Cholesky,
    r: Matrix,
    factor: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes R times a factor, and the map. Returns the shrink that this took, and the sum of the
    map's squares. A factor of NaN, for a matrix that is not finite, gets one attempt."""
    # The map's squared norm, up to which it amplifies the rounding of Y no more than the result can
    # bear. A wider Gram matrix comes with wider products.
    WORK: tl.constexpr = state.notes.dtype.element_ty
    WIDER: tl.constexpr = c.gram.dtype.element_ty != WORK
    MOST_GROWTH: tl.constexpr = 2.0**46 if WIDER else 2.0**14 if WORK.is_fp32() else 2.0**22
    shrink, total, again = tl.zeros_like(factor), tl.zeros((), tl.float32), True
    while again:
        failed = attempt(c, shrink, c.n > 0, SIZE, WARPS)
        total = _publish(state, r, factor, N, WARPS)
        # Shrinking by s keeps the map's squared norm under 1 / s, and so the sum under n / s.
        too_large = ~(total <= 2 * MOST_GROWTH * tl.where(shrink > 0, SIZE, 1))
        again = (failed | too_large) & (shrink < MOST_SHRINK) & (factor >= 0)
        shrink = tl.where(again, tl.maximum(8 * shrink, 1 / MOST_GROWTH), shrink)
    return shrink, total


@triton.jit
def _factor(
    state: State,
    gram: tl.tensor,
    m: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    step: tl.tensor,
    forced: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """The pass of one step, from the Gram matrix of A or Y times `scale`, in `splits` parts.

    Returns whether the next step is needed. With `forced` it always is.
    """
    WORK: tl.constexpr = state.notes.dtype.element_ty
    WIDER: tl.constexpr = gram.dtype.element_ty != WORK
    # Q is off by the Gram matrix's rounding times the map's squared norm. Past this, it is rough.
    MOST_SMOOTH: tl.constexpr = 2.0**31 if WIDER else 32.0
    CLEAR: tl.constexpr = 2.0**38 if gram.dtype.element_ty.is_fp32() else 2.0**56
    work, notes, scratch, size = state
    n = work.n
    if splits > 1:
        for start in range(0, size * size, 256):
            _add_parts(gram + start + tl.arange(0, 256), splits, size)
        tl.debug_barrier()
    squares = tl.load(gram + tl.minimum(tl.arange(0, N), n - 1) * (size + 1))
    largest = tl.max(squares) + 0 * tl.sum(squares)  # NaN unless A is finite
    longest = tl.sqrt(tl.where(largest > 0, largest, 1))
    # The floor is above what underflow takes from a square. It is added to each square, so a
    # column that is not CLEAR of it counts as singular.
    floor = longest * longest * 2.0**-110 if WIDER else m * 2.0**-23 * epsilon(longest)
    c = Cholesky(gram, scratch, n, size)
    weigh(c, floor, WARPS)

    r_scale = unit_scale(tl.minimum(longest, 2.0**127).to(WORK)) if WIDER else scale
    r_scale = tl.where((step == 0) & (n > MOST_UNSCALED), r_scale, 1)
    factor = tl.where((step == 0) & (largest == 0), 0, r_scale.to(largest.dtype) / scale)
    r = matrix_of(work, tl.where(step == 0, MATRIX, SPARE))
    poison = 0 * largest  # NaN unless A is finite
    shrink, total = _factor_with_least_shrink(state, c, r, factor + poison, SIZE, N, WARPS)

    singular = (shrink > 0) | (tl.min(squares) < CLEAR * floor)
    # The total is the sum of the inverse eigenvalues. The eigenvalues add up to `size`, so all but
    # the least give over size − 2 of it. What is left bounds the map's squared norm.
    rough = singular | (total - size + 2 > MOST_SMOOTH)
    if WIDER:  # Such a map is rare, and the Gram matrix's own rounding may be all that it shows.
        singular = rough
    rough = (rough & (largest >= 0)) | (forced != 0)
    steps = tl.arange(0, 16)
    flags = tl.where(steps == step + 1, rough.to(WORK), (steps >= QUICK).to(WORK))
    tl.store(notes + steps, flags, (steps > step) & (steps <= PRECISE))
    if step == 0:
        tl.store(notes + SINGULAR, singular.to(WORK))
        tl.store(notes + LONGEST, longest)
        tl.store(row_of(work, SCALE), r_scale + poison)
    else:
        earlier = Matrix(matrix_of(work, MATRIX).pointer, n, n, 1, work.size)
        times_triangle(earlier, Matrix(r.pointer, n, n, 1, work.size), min(N, 32))
    return rough


@triton.jit(do_not_specialize=[*SIZES, "summands"])
def factor_kernel(
    peaks: tl.tensor,
    works: tl.tensor,
    scratches: tl.tensor,
    grams: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    work_stride: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    summands: tl.tensor,
    forced: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    state = _state(works, scratches, index, work_stride, n, SIZE)
    if _needs(state, step):
        gram, scale = grams + index * splits * SIZE * SIZE, _scale(state, peaks + index, step == 0)
        _factor(state, gram, m, summands, scale, step, forced, SIZE, N, WARPS)


@triton.jit
def _dither(
    a: Matrix, y: Matrix, state: State, scale: tl.tensor, rows: tl.tuple, TILING: tl.constexpr
) -> None:
    """These rows of Y become those of A with unit columns, plus noise at the size of its rounding.
    That gives Y full rank where A has not, and so completes U."""
    ROWS: tl.constexpr = TILING.rows
    TILE: tl.constexpr = min(TILING.columns, 32)
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, TILE)[None, :]
    noise = 2 * epsilon(scale) * tl.rsqrt(a.rows / 3.0)
    for left in range(0, a.columns, TILE):
        gains = tl.load(weights(state.scratch, state.size) + left + j, left + j < state.size)
        for top in tl.range(rows[0], rows[1], ROWS, num_stages=TILING.stages):
            tile = load_tile(a, top, left, ROWS, TILE) * scale * gains
            store_tile(y, top, left, tile + noise * scramble(top + i, left + j))
    tl.debug_barrier()


@triton.jit
def _times_map(
    rows: tl.tensor, gains: tl.tensor, map_: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """total + rows · diag(gains) · map, but in float16 products still times their two factors."""
    if PRECISION == "fp16x3":
        rows *= (gains * _OF_SOURCE).to(tl.float32)[None, :]
        return dot(rows, map_.to(tl.float32) * _OF_MAP, total, PRECISION)
    else:
        return dot(rows, map_ * gains[:, None], total, PRECISION)


@triton.jit
def _rewrite(
    a: Matrix,
    y: Matrix,
    out: Matrix,
    state: State,
    peak: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    step: tl.tensor,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """These rows of `out` become those of A or Y, times the weights and the step's map.

    `out` may be Y if one tile is as wide as both, or if the map is triangular.
    """
    ROWS: tl.constexpr = TILING.rows
    TILE: tl.constexpr = TILING.columns
    DEPTH: tl.constexpr = TILING.depth
    PRECISION: tl.constexpr = TILING.precision
    SUM: tl.constexpr = tl.float32 if PRECISION == "fp16x3" else state.scratch.dtype.element_ty
    BACK: tl.constexpr = 1 / (_OF_SOURCE * _OF_MAP) if PRECISION == "fp16x3" else 1.0
    work, notes, scratch, size = state
    n, of_a = work.n, (step == 1) | (tl.load(notes + 1) == 0)
    scale, dithers = _scale(state, peak, of_a), (step == 1) & (tl.load(notes + SINGULAR) != 0)
    if dithers:
        _dither(a, y, state, scale, (first, last), TILING)
    source, scale = _either(of_a & ~dithers, a, y, STORAGE), tl.where(dithers, 1, scale)
    gains, map_ = weights(scratch, size), scratch + tl.where(step < QUICK, size, 0)
    if TILING.one_tile:
        # A product is at least 16 deep, so narrower rows go side by side, each with its own map.
        SIDE: tl.constexpr = max(16, TILE)
        k = tl.arange(0, SIDE)
        i, j = k[:, None], k[None, :]
        inside = (i // TILE == j // TILE) & (i % TILE < size) & (j % TILE < size)
        whole_map = tl.load(map_ + i % TILE + j % TILE * 2 * size, inside, other=0.0)
        all_gains = tl.where(dithers, 1, tl.load(gains + k % TILE, k % TILE < size, other=0.0))
        for top in range(first, last, ROWS):
            rows = load_tile(source, top, 0, ROWS, TILE) * scale
            rows = tl.reshape(rows, (ROWS * TILE // SIDE, SIDE))
            tile = _times_map(rows, all_gains, whole_map, tl.zeros(rows.shape, SUM), PRECISION)
            store_tile(out, top, 0, tl.reshape(tile * BACK, (ROWS, TILE)))
    else:
        for top in range(first, last, ROWS):
            # From right to left: a triangular map then reads no column that was overwritten.
            for done in range(tl.cdiv(n, TILE)):
                left, tile = ((n - 1) // TILE - done) * TILE, zero_tile(TILING, SUM)
                for k in range(0, tl.where(step < QUICK, tl.minimum(left + TILE, n), n), DEPTH):
                    rows = load_tile(source, top, k, ROWS, DEPTH) * scale
                    own = k + tl.arange(0, DEPTH)
                    own_gains = tl.where(dithers, 1, tl.load(gains + own, own < size, other=0.0))
                    own_map = load_tile(Matrix(map_, size, size, 1, 2 * size), k, left, DEPTH, TILE)
                    tile = _times_map(rows, own_gains, own_map, tile, PRECISION)
                tl.debug_barrier()
                store_tile(out, top, left, tile * BACK)


@triton.jit(do_not_specialize=SIZES)
def rewrite_kernel(
    x: tl.tensor,
    ys: tl.tensor,
    peaks: tl.tensor,
    works: tl.tensor,
    scratches: tl.tensor,
    outs: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    work_stride: tl.tensor,
    step: tl.tensor,
    span: tl.tensor,
    STORAGE: tl.constexpr,
    OUT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`span` rows of Y, or in one of the last steps, of U."""
    parts = tl.cdiv(m, span)
    index = tl.program_id(0) // parts
    state = _state(works, scratches, index, work_stride, n, _size(n))
    if _needs(state, step):
        a = member(x, index, m, n, batch_stride, stride, STORAGE)
        y, out = _like(a, ys, index, STORAGE), _like(a, outs, index, OUT)
        first = tl.program_id(0) % parts * (span // TILING.rows) * TILING.rows
        last = tl.minimum(first + span, m)
        _rewrite(a, y, out, state, peaks + index, first, last, step, STORAGE, TILING)


@triton.jit(do_not_specialize=SIZES)
def passes_kernel(
    x: tl.tensor,
    ys: tl.tensor,
    peaks: tl.tensor,
    works: tl.tensor,
    scratches: tl.tensor,
    grams: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    work_stride: tl.tensor,
    splits: tl.tensor,
    STORAGE: tl.constexpr,
    N: tl.constexpr,
    GRAM_TILING: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """All later passes over a small matrix. This spares launches that most do not need."""
    index = tl.program_id(0).to(tl.int64)
    state = _state(works, scratches, index, work_stride, n, N)
    a, gram = member(x, index, m, n, batch_stride, stride, STORAGE), grams + index * splits * N * N
    y, step, again = _like(a, ys, index, STORAGE), 0 * n + 1, tl.load(state.notes + 1) != 0
    while again:
        scale = _scale(state, peaks + index, step == 0)
        _rewrite(a, y, y, state, peaks + index, 0, m, step, STORAGE, TILING)
        tl.debug_barrier()
        gram_tile(y, y.pointer, Matrix(gram, N, N, N, 1), (0, 0), 0, m, scale, GRAM_TILING)
        tl.debug_barrier()
        again = _factor(state, gram, m, 1, scale, step, 0, N, N, TILING.warps)
        again, step = again & (step < MOST_REWRITES), step + 1
        tl.debug_barrier()


@triton.jit(do_not_specialize=SIZES)
def map_kernel(
    ps: tl.tensor,
    s: tl.tensor,
    works: tl.tensor,
    scratches: tl.tensor,
    n: tl.tensor,
    work_stride: tl.tensor,
    CHOOSES: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One tile of the map times P. With CHOOSES, it also picks the last product's precision."""
    side = tl.cdiv(n, TILING.rows)
    index, tile = (tl.program_id(0) // (side * side)).to(tl.int64), tl.program_id(0) % (side * side)
    _, notes, scratch, size = _state(works, scratches, index, work_stride, n, _size(n))
    top, left = tile // side * TILING.rows, tile % side * TILING.rows
    # The map is upper triangular, so these rows of it are zero before the column `top`.
    map_ = Matrix(scratch + size + top * 2 * size, size, size - top, 1, 2 * size)
    p = Matrix(ps + (index * n + top) * n, n - top, n, n, 1)
    total = zero_tile(TILING, scratch.dtype.element_ty)
    total = product_tile(map_, p, top, left, None, total, TILING)
    store_tile(Matrix(scratch, size, size, 1, 2 * size), top, left, total)
    if CHOOSES:
        longest = tl.load(notes + LONGEST)
        quick = longest <= tl.load(s + index * n + n - 1) * _MOST_QUICK_CONDITION
        quick &= (longest > 1e-30) & (longest < 1e30)
        tl.store(notes + tl.where(quick, PRECISE, QUICK), 0)  # Until now, both flags were set.
