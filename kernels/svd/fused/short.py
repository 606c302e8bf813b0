"""The SVD of matrices of a few rows: one-sided Jacobi on A above the identity, all in registers."""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from ...runtime.floats import epsilon, exact_root, least, scramble, unit_scale
from ...runtime.launch import Launch, ceil_div, power_of_two
from .rotations import MOST_SWEEPS, Slot, converged, joined, meet, settled, slot_of, take

MOST_ROWS = 32
PEAK = tl.constexpr(2.0**14)


@triton.jit
def _by_matrix(x: tl.tensor, SHARED: tl.constexpr) -> tl.tensor:
    """The largest value among the threads of each matrix."""
    largest = tl.max(x, 3, keep_dims=True)
    return tl.broadcast_to(tl.max(largest, 2, keep_dims=True) if SHARED else largest, x.shape)


@triton.jit
def _refilled(
    slot: Slot, row: tl.tensor, m: tl.tensor, n: tl.tensor, seed: tl.tensor, SHARED: tl.constexpr
) -> Slot:
    """A column that has vanished starts again as noise, far under rounding, to complete U."""
    size = epsilon(slot.square) * PEAK / 16
    vanished = (slot.square < size * size / 1024) & (slot.ids < n)
    if tl.max(vanished.to(tl.int32)) > 0:
        noise = tl.where(row < m, size * scramble(row, slot.ids + 64 * seed), 0)
        slot = slot_of(tl.where(vanished, noise, slot.a), slot.v, slot.ids, SHARED)
    return slot


@triton.jit
def _place(slot: Slot, slots: tl.tuple) -> tl.tensor:
    """How many columns of its matrix come before each one of this slot."""
    place = tl.zeros_like(slot.ids)
    for lane in range(place.shape[3]):
        for other in tl.static_range(len(slots)):
            square = take(slots[other].square, 0 * place + lane)
            ids = take(slots[other].ids, 0 * place + lane)
            place += ((square > slot.square) | ((square == slot.square) & (ids < slot.ids))).to(
                tl.int32
            )
    return place


@triton.jit(do_not_specialize=["batch", "m", "n", "batch_stride", "row_stride", "column_stride"])
def short_kernel(
    a: tl.tensor,
    u: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    SHARED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """One warp takes one matrix if SHARED, and else as many as it has room for.

    With TRANSPOSED, the results are those of the transpose of a square matrix.
    """
    T: tl.constexpr = 32 // LANES
    OWN: tl.constexpr = ROWS // T if SHARED else ROWS
    t, lane = tl.arange(0, T)[None, None, :, None], tl.arange(0, LANES)[None, None, None, :]
    row = tl.arange(0, 4)[:, None, None, None] + 4 * tl.arange(0, OWN // 4)[None, :, None, None]
    if SHARED:
        row, matrix = row + OWN * t, tl.program_id(0).to(tl.int64) + 0 * t
    else:
        matrix = tl.program_id(0).to(tl.int64) * T + t
    present = matrix < batch

    columns = ()  # type: tl.tuple
    peak = tl.zeros((1, 1, T, LANES), a.dtype.element_ty)
    for slot in tl.static_range(2 * SLOTS):
        column = slot * LANES + lane
        pointers = a + matrix * batch_stride + row.to(tl.int64) * row_stride
        # Never aligned enough to widen a load: the hint only says which axes get the lanes.
        pointers = tl.multiple_of(pointers + column.to(tl.int64) * column_stride, (1, 1, 1, 1))
        pointers = tl.max_contiguous(pointers, (1, 1, 2, 4))
        x = tl.load(pointers, present & (row < m) & (column < n), 0.0)
        sizes = tl.where(tl.abs(x) < float("inf"), tl.abs(x), float("inf"))
        peak = tl.maximum(peak, tl.max(tl.max(sizes, 0, keep_dims=True), 1, keep_dims=True))
        columns += (x,)
    peak = _by_matrix(peak, SHARED)
    finite, scale = peak < float("inf"), unit_scale(peak)
    slots = []  # type: tl.tuple
    for slot in tl.static_range(2 * SLOTS):
        column = slot * LANES + lane
        x = tl.where(finite, columns[slot], 0) * scale * PEAK
        eye = tl.broadcast_to((row == column).to(x.dtype), x.shape)
        slots = joined(slots, [slot_of(x, eye, column, SHARED)])

    # A matrix that is done is not touched again, so its result is the same beside any others.
    done = tl.zeros(peak.shape, tl.int1)
    sweeps = MOST_SWEEPS + 0 * n
    while sweeps > 0:
        slots = [_refilled(each, row, m, n, sweeps, SHARED) for each in slots]
        threshold = tl.where(done, float("inf"), least(peak))
        xs, ys = slots[:SLOTS], slots[SLOTS:]
        # With a constant number of lanes, a GPU's last bits come to depend on the batch.
        xs, ys, worst = meet(xs, ys, LANES + 0 * n, threshold, SHARED)
        slots = [settled(each, SHARED) for each in joined(xs, ys)]
        done |= converged(_by_matrix(worst[0], SHARED), _by_matrix(worst[1], SHARED))
        sweeps = (sweeps - 1) * (1 - tl.min(done.to(tl.int32)))

    largest = tl.zeros_like(peak)
    for slot in tl.static_range(2 * SLOTS):
        largest = tl.maximum(largest, slots[slot].square)
    null = _by_matrix(largest, SHARED) * epsilon(peak) * epsilon(peak)
    poison = tl.where(finite, 0, float("nan"))
    for slot in tl.static_range(2 * SLOTS):
        of_a, of_v, square, _, ids = slots[slot]
        place, kept = _place(slots[slot], slots), present & (ids < n)
        value = tl.where((square > null) & (peak > 0), exact_root(square), 0) / PEAK / scale
        tl.store(s + matrix * n + place, value + poison, kept)
        direction = of_a * (tl.rsqrt(tl.where(kept, square, 1)) + poison)
        of_u, of_v = (of_v + poison, direction) if TRANSPOSED else (direction, of_v + poison)
        pointers = tl.multiple_of(u + (matrix * m + row) * n + place, (1, 1, 1, 1))
        tl.store(tl.max_contiguous(pointers, (1, 1, 2, 4)), of_u, kept & (row < m))
        tl.store(vh + (matrix * n + place) * n + row, of_v, kept & (row < n))


@lru_cache(maxsize=256)
def launch(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    of_r: bool = False,
) -> Launch:
    """`of_r` is for the triangular factors of tall matrices. There are few of those, so each gets
    more threads. Their rows are rotated, which takes fewer sweeps (Drmač and Veselić, 2008)."""
    batch, m, n = shape
    strides = (strides[0], strides[2], strides[1]) if of_r else strides
    rows, columns = power_of_two(m, 4), power_of_two(n, 4)
    slots = 2 if rows <= 16 and not of_r else 1
    shared = columns >= (16 if of_r else 32)
    lanes = columns // (2 * slots)
    return Launch(
        short_kernel,
        batch if shared else ceil_div(batch, 32 // lanes),
        batch=batch,
        m=m,
        n=n,
        **dict(zip(("batch_stride", "row_stride", "column_stride"), strides, strict=True)),
        ROWS=rows,
        LANES=lanes,
        SLOTS=slots,
        SHARED=shared,
        TRANSPOSED=of_r,
        num_warps=1,
    )
