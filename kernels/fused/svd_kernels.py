"""The kernels of the SVD: each step as a launch of its own, or all steps in one."""

import triton
import triton.language as tl

from .cholesky import scratch_of
from .svd_steps import (
    NUMBERS,
    PEAK,
    REPAIR,
    SOLVE,
    factorise,
    input_scale,
    needs,
    rewrite_rows,
    solve,
    vector,
    workspace,
)
from .tiles import gram_tile, load_tile, lower_corner, member, view

SIZES = ["batch", "m", "n", "batch_stride", "stride", "step", "splits", "span", "passes"]


@triton.jit(do_not_specialize=SIZES)
def gram_kernel(
    x: tl.tensor,
    grams: tl.tensor,
    works: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    span: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of the Gram matrix of `span` rows; a matrix is `splits` such parts."""
    side = tl.cdiv(n, TILE)
    tiles = side * (side + 1) // 2
    part = tl.program_id(0) // tiles
    work = workspace(works, part // splits, SIZE)
    if needs(work, SIZE, step):
        scales: tl.constexpr = grams.dtype == works.dtype
        scale = tl.where(step == SOLVE, input_scale(work, SIZE), 1) if scales else 1
        source = member(x, part // splits, m, n, batch_stride, stride, TRANSPOSED, ALIGN)
        out = (grams + part.to(tl.int64) * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
        first = part % splits * (span // DEPTH) * DEPTH
        last = tl.minimum(first + span, m)
        corner = lower_corner(tl.program_id(0) % tiles, TILE, ONE_TILE)
        gram_tile(
            source, source[0], out, corner, first, last, scale, TILE, DEPTH, ONE_TILE, PRECISION
        )


@triton.jit(do_not_specialize=SIZES)
def cholesky_kernel(
    grams: tl.tensor,
    scratches: tl.tensor,
    works: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    step: tl.tensor,
    splits: tl.tensor,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Of the sum of `splits` parts, which takes the place of the first."""
    index = tl.program_id(0).to(tl.int64)
    work = workspace(works, index, SIZE)
    gram, scratch = grams + index * splits * SIZE * SIZE, scratch_of(scratches, index, SIZE)
    if needs(work, SIZE, step):
        if splits > 1:
            for start in range(0, SIZE * SIZE, 256):
                entries = gram + start + tl.arange(0, 256)
                total = tl.load(entries)
                for part in tl.range(1, splits, loop_unroll_factor=8):
                    total += tl.load(entries + part * SIZE * SIZE)
                tl.store(entries, total)
            tl.debug_barrier()
        factorise(gram, scratch, work, n, step, SIZE, N, WARPS)


@triton.jit(do_not_specialize=SIZES)
def jacobi_kernel(
    works: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    step: tl.tensor,
    N: tl.constexpr,
    TILE: tl.constexpr,
    WARPS: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    REFINES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    work = workspace(works, index, SIZE)
    if needs(work, SIZE, step):
        values, vectors = s + index * n, vh + index * n * n
        solve(work, values, vectors, n, SIZE, step, N, TILE, WARPS, SLOTS, LANES, REFINES)


@triton.jit(do_not_specialize=SIZES)
def rewrite_kernel(
    x: tl.tensor,
    u: tl.tensor,
    works: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    span: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`span` rows of U."""
    parts = tl.cdiv(m, span)
    index = tl.program_id(0) // parts
    work = workspace(works, index, SIZE)
    if needs(work, SIZE, step):
        source = member(x, index, m, n, batch_stride, stride, TRANSPOSED, ALIGN)
        out = member(u, index, m, n, m.to(tl.int64) * n, n, False, ALIGN)
        first = tl.program_id(0) % parts * (span // ROWS) * ROWS
        last = tl.minimum(first + span, m)
        rewrite_rows(
            source, out, work, SIZE, first, last, step, ROWS, TILE, DEPTH, ONE_TILE, PRECISION
        )


@triton.jit
def _choose(first: tl.tensor, a: tl.tuple, b: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    """One of two row-major matrices of one shape, so that their code is compiled once."""
    return view(tl.where(first, a[0], b[0]), a[1], a[2], tl.where(first, a[3], b[3]), False, ALIGN)


@triton.jit
def _whole_gram(
    x: tl.tuple,
    out: tl.tuple,
    scale: tl.tensor,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    gram_tile(x, x[0], out, (0, 0), 0, x[1], scale, TILE, ROWS, True, PRECISION)


@triton.jit(do_not_specialize=SIZES)
def whole_kernel(
    x: tl.tensor,
    u: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    works: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    passes: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    SIZE: tl.constexpr,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    GRAM: tl.constexpr,
    GRAM_PRECISION: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Every pass for matrices of one tile's width; a program takes them one after another.

    It owns five workspaces, of which four hold the Gram matrix and Cholesky's scratch. With
    fewer `passes` than REPAIR + 1, only S is wanted.
    """
    LANES: tl.constexpr = SIZE // 2
    REFINES: tl.constexpr = works.dtype.element_ty == GRAM
    work = workspace(works, 5 * tl.program_id(0), SIZE)
    gram = workspace(works, 5 * tl.program_id(0) + 1, SIZE).to(tl.pointer_type(GRAM))
    scratch, gram_out = gram + SIZE * SIZE, (gram, SIZE, SIZE, SIZE, 1)
    for taken in range(tl.program_id(0), batch, tl.num_programs(0)):
        index = tl.cast(taken, tl.int64)
        a = member(x, index, m, n, batch_stride, stride, TRANSPOSED, ALIGN)
        out = member(u, index, m, n, m.to(tl.int64) * n, n, False, ALIGN)
        if REFINES:
            peaks = tl.zeros((ROWS, TILE), GRAM)
            for top in tl.range(0, m, ROWS, num_stages=3):
                peaks = tl.maximum(peaks, tl.abs(load_tile(a, top, 0, ROWS, TILE)))
            tl.store(vector(work, SIZE, NUMBERS) + PEAK, tl.max(peaks))
        tl.debug_barrier()
        for number in range(passes):
            step = tl.cast(number, tl.int32)
            if needs(work, SIZE, step):
                scale = tl.where(step == SOLVE, input_scale(work, SIZE), 1) if REFINES else 1
                if not TRANSPOSED:
                    source = _choose(step == SOLVE, a, out, ALIGN)
                    _whole_gram(source, gram_out, scale, TILE, ROWS, GRAM_PRECISION)
                elif step == SOLVE:
                    _whole_gram(a, gram_out, scale, TILE, ROWS, GRAM_PRECISION)
                else:
                    _whole_gram(out, gram_out, scale, TILE, ROWS, GRAM_PRECISION)
                tl.debug_barrier()
                factorise(gram, scratch, work, n, step, SIZE, SIZE, WARPS)
                if step < REPAIR:
                    values, vectors = s + index * n, vh + index * n * n
                    solve(
                        work, values, vectors, n, SIZE, step, SIZE, SIZE, WARPS, 1, LANES, REFINES
                    )
                tl.debug_barrier()
                if (passes > REPAIR) | ((step + 1 < passes) & needs(work, SIZE, step + 1)):
                    if not TRANSPOSED:
                        source = _choose(step < REPAIR, a, out, ALIGN)
                        rewrite_rows(
                            source, out, work, SIZE, 0, m, step, ROWS, TILE, TILE, True, PRECISION
                        )
                    elif step < REPAIR:
                        rewrite_rows(
                            a, out, work, SIZE, 0, m, step, ROWS, TILE, TILE, True, PRECISION
                        )
                    else:
                        rewrite_rows(
                            out, out, work, SIZE, 0, m, step, ROWS, TILE, TILE, True, PRECISION
                        )
                tl.debug_barrier()
