"""The kernels of the SVD: each step as a launch of its own, or all steps in one."""

import triton
import triton.language as tl

from ...runtime.tiles import Matrix, load_tile, member, packed, view, zero_tile
from .cholesky import scratch_of
from .gram import gram_tile, lower_corner
from .steps import (
    NUMBERS,
    PEAK,
    REPAIR,
    SOLVE,
    add_parts,
    factorise,
    input_scale,
    is_solved,
    needs,
    rewrite_rows,
    solve,
    vector,
    workspace,
)

SIZES = ["batch", "m", "n", "batch_stride", "stride", "step", "splits", "span", "passes", "tried"]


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
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One tile of the Gram matrix of `span` rows; a matrix is `splits` such parts."""
    side = tl.cdiv(n, TILING.rows)
    tiles = side * (side + 1) // 2
    part = tl.program_id(0) // tiles
    work = workspace(works, part // splits, SIZE)
    if needs(work, SIZE, step):
        scales: tl.constexpr = grams.dtype == works.dtype
        scale = tl.where(step == SOLVE, input_scale(work, SIZE), 1) if scales else 1
        source = member(x, part // splits, m, n, batch_stride, stride, STORAGE)
        out = Matrix(grams + part.to(tl.int64) * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
        first = part % splits * (span // TILING.depth) * TILING.depth
        last = tl.minimum(first + span, m)
        corner = lower_corner(tl.program_id(0) % tiles, TILING)
        gram_tile(source, source.pointer, out, corner, first, last, scale, TILING)


@triton.jit(do_not_specialize=SIZES)
def cholesky_kernel(
    grams: tl.tensor,
    scratches: tl.tensor,
    works: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    tried: tl.tensor,
    SOLVER: tl.constexpr,
) -> None:
    """Of the sum of `splits` parts, which `direct` has added up if it was `tried`."""
    SIZE: tl.constexpr = SOLVER.size
    index = tl.program_id(0).to(tl.int64)
    work = workspace(works, index, SIZE)
    gram, scratch = grams + index * splits * SIZE * SIZE, scratch_of(scratches, index, SIZE)
    if needs(work, SIZE, step) & ~is_solved(work, SIZE, tried):
        add_parts(gram, tl.where(tried != 0, 1, splits), SIZE)
        factorise(gram, scratch, work, n, step, SOLVER)


@triton.jit(do_not_specialize=SIZES)
def jacobi_kernel(
    works: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    tried: tl.tensor,
    SOLVER: tl.constexpr,
    REFINES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    work = workspace(works, index, SOLVER.size)
    if needs(work, SOLVER.size, step) & ~is_solved(work, SOLVER.size, tried):
        solve(work, s + index * n, vh + index * n * n, n, step, SOLVER, REFINES)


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
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`span` rows of U."""
    parts = tl.cdiv(m, span)
    index = tl.program_id(0) // parts
    work = workspace(works, index, SIZE)
    if needs(work, SIZE, step):
        source = member(x, index, m, n, batch_stride, stride, STORAGE)
        out = packed(u, index, m, n, STORAGE.align)
        first = tl.program_id(0) % parts * (span // TILING.rows) * TILING.rows
        last = tl.minimum(first + span, m)
        rewrite_rows(source, out, work, SIZE, first, last, step, TILING)


@triton.jit
def _choose(first: tl.tensor, a: Matrix, b: Matrix, ALIGN: tl.constexpr) -> Matrix:
    """One of two row-major matrices of one shape, so that their code is compiled once."""
    pointer = tl.where(first, a.pointer, b.pointer)
    return view(
        pointer, a.rows, a.columns, tl.where(first, a.row_stride, b.row_stride), False, ALIGN
    )


@triton.jit
def _whole_gram(x: Matrix, out: Matrix, scale: tl.tensor, TILING: tl.constexpr) -> None:
    gram_tile(x, x.pointer, out, (0, 0), 0, x.rows, scale, TILING)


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
    STORAGE: tl.constexpr,
    SOLVER: tl.constexpr,
    GRAM: tl.constexpr,
    GRAM_TILING: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Every pass for matrices of one tile's width; a program takes them one after another.

    It owns five workspaces, of which four hold the Gram matrix and Cholesky's scratch. With
    fewer `passes` than REPAIR + 1, only S is wanted.
    """
    SIZE: tl.constexpr = SOLVER.size
    REFINES: tl.constexpr = works.dtype.element_ty == GRAM
    work = workspace(works, 5 * tl.program_id(0), SIZE)
    gram = workspace(works, 5 * tl.program_id(0) + 1, SIZE).to(tl.pointer_type(GRAM))
    scratch, gram_out = gram + SIZE * SIZE, Matrix(gram, SIZE, SIZE, SIZE, 1)
    for taken in range(tl.program_id(0), batch, tl.num_programs(0)):
        index = tl.cast(taken, tl.int64)
        a = member(x, index, m, n, batch_stride, stride, STORAGE)
        out = packed(u, index, m, n, STORAGE.align)
        if REFINES:
            peaks = zero_tile(TILING, GRAM)
            for top in tl.range(0, m, TILING.rows, num_stages=3):
                tile = load_tile(a, top, 0, TILING.rows, TILING.columns)
                peaks = tl.maximum(peaks, tl.abs(tile))
            tl.store(vector(work, SIZE, NUMBERS) + PEAK, tl.max(peaks))
        tl.debug_barrier()
        for number in range(passes):
            step = tl.cast(number, tl.int32)
            if needs(work, SIZE, step):
                scale = tl.where(step == SOLVE, input_scale(work, SIZE), 1) if REFINES else 1
                if not STORAGE.transposed:
                    source = _choose(step == SOLVE, a, out, STORAGE.align)
                    _whole_gram(source, gram_out, scale, GRAM_TILING)
                elif step == SOLVE:
                    _whole_gram(a, gram_out, scale, GRAM_TILING)
                else:
                    _whole_gram(out, gram_out, scale, GRAM_TILING)
                tl.debug_barrier()
                factorise(gram, scratch, work, n, step, SOLVER)
                if step < REPAIR:
                    solve(work, s + index * n, vh + index * n * n, n, step, SOLVER, REFINES)
                tl.debug_barrier()
                if (passes > REPAIR) | ((step + 1 < passes) & needs(work, SIZE, step + 1)):
                    if not STORAGE.transposed:
                        source = _choose(step < REPAIR, a, out, STORAGE.align)
                        rewrite_rows(source, out, work, SIZE, 0, m, step, TILING)
                    elif step < REPAIR:
                        rewrite_rows(a, out, work, SIZE, 0, m, step, TILING)
                    else:
                        rewrite_rows(out, out, work, SIZE, 0, m, step, TILING)
                tl.debug_barrier()
