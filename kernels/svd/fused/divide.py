"""The SVD of a bidiagonal matrix by divide and conquer (Gu and Eisenstat, 1995).

The columns start as groups of one, and each level merges two neighbouring groups. A group has a
slot for each column, which holds one of its singular values, in ascending order. The first column
of a group is left out until the group is merged with the one before it. So every group but the
first lacks one value: its first slot is null.

A merge adds that column. With p the squared singular values of both groups (the poles), and z the
new column in the basis of their vectors, the new squared values are the roots λ of

    f(λ) = 1 + Σ zᵢ² / (pᵢ − λ),

one after each pole, and the vector of a root is zᵢ / (pᵢ − λ) in that basis.

LAPACK sets aside equal poles and zeros in z, which takes branches. Here the matrix is scaled until
its rounding errors are about 100. Then each z is made at least 4, and the kth pole is moved up by
k, which is called its place. Both changes are far under rounding, and they make all poles differ.
A root is kept as its distance from the nearest pole, and the places are kept apart from the poles,
so that every pᵢ − λ has all its digits. That is enough for orthogonal vectors at any spectrum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.floats import epsilon, exact_root, reciprocal, unit_scale
from ...runtime.tiles import dot, load_tile, store_tile
from .workspace import (
    ABOVE,
    ALIGNMENT,
    DIAGONAL,
    LEFT,
    RECORDS,
    SCALE,
    VECTORS,
    Workspace,
    matrix_of,
    row_of,
    workspace,
)

# The rows of the record of a level. These are for the slots before its merge:
POLE, PLACE, Z = map(tl.constexpr, range(3))
# These are the same slots in ascending order, with their poles and their z²:
SORTED, WEIGHT = map(tl.constexpr, range(3, 5))
# These are for the slots after it. The first three are a `Root`, and GAIN gives its vector a length
# of 1. A slot without a root has a share of its OWN old vector, and of the JOINED half's null one.
ORIGIN, ORIGIN_PLACE, DISTANCE, GAIN, OWN, JOINED = map(tl.constexpr, range(5, 11))
# The squared value, which is −1 if it is null, and the first and last entries of the left vector.
SQUARE, FIRST, LAST, FIELDS = map(tl.constexpr, range(11, 15))

_NOWHERE = tl.constexpr(-(2.0**120))  # the pole of a slot that takes no part in a merge
_UNIT = tl.constexpr(2.0**13)  # the length of a vector in a float16 product
_MOST_STEPS = tl.constexpr(128)  # three or four are usual


class Record(NamedTuple):
    pointer: tl.tensor
    length: tl.tensor  # of a row


class Group(NamedTuple):
    """For each slot, the slots of the group that its merge makes."""

    start: tl.tensor
    middle: tl.tensor  # the start of the second half, whose column is added
    first: tl.tensor  # the first that is not null
    stop: tl.tensor


class Root(NamedTuple):
    """λ = pole + place + distance."""

    pole: tl.tensor
    place: tl.tensor
    distance: tl.tensor


@triton.jit
def _record(work: Workspace, level: tl.tensor, N: tl.constexpr) -> Record:
    return Record(matrix_of(work, RECORDS).pointer + level * FIELDS * N, N)


@triton.jit
def _from(record: Record, slot: tl.tensor) -> Record:
    """The record that starts at this slot."""
    return Record(record.pointer + slot, record.length)


@triton.jit
def _get(record: Record, field: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.load(record.pointer + slot + field * record.length)


@triton.jit
def _put(record: Record, FIELD: tl.constexpr, slot: tl.tensor, value: tl.tensor) -> None:
    tl.store(record.pointer + FIELD * record.length + slot, value)


@triton.jit
def _group(slot: tl.tensor, level: tl.tensor, n: tl.tensor) -> Group:
    start = slot >> level << level
    stop = tl.minimum(start + (1 << level), n)
    return Group(start, start + (1 << (level - 1)), tl.where(start > 0, start + 1, 0), stop)


@triton.jit
def _slots(top: tl.tensor, level: tl.tensor, n: tl.tensor) -> tl.tensor:
    """How many slots the group at `top` has. No later group has more. A loop that counts in 64
    bits needs no arithmetic for its addresses."""
    return tl.minimum(1 << level, n - (top >> level << level)).to(tl.int64)


@triton.jit
def _root(record: Record, slot: tl.tensor) -> Root:
    pole, place = _get(record, ORIGIN, slot), _get(record, ORIGIN_PLACE, slot)
    return Root(pole, place, _get(record, DISTANCE, slot))


@triton.jit
def _gap(pole: tl.tensor, place: tl.tensor, root: Root) -> tl.tensor:
    """pᵢ − λ."""
    return (pole - root.pole) + ((place - root.place) - root.distance)


@triton.jit
def _ratio(pole: tl.tensor, place: tl.tensor, root: Root) -> tl.tensor:
    """1 / (pᵢ − λ), times the root's distance, which keeps it between −1 and 1."""
    return root.distance * reciprocal(_gap(pole, place, root))


@triton.jit
def _z(
    work: Workspace, before: Record, slot: tl.tensor, group: Group, scale: tl.tensor
) -> tl.tensor:
    later = slot >= group.middle
    entries = row_of(work, tl.where(later, DIAGONAL, ABOVE)) + group.middle
    z = tl.load(entries, group.middle < work.n, other=0.0) * scale
    z *= tl.where(later, _get(before, FIRST, slot), _get(before, LAST, slot))
    return tl.where(z < 0, tl.minimum(z, -4), tl.maximum(z, 4))


@triton.jit
def _sort(
    work: Workspace,
    before: Record,
    record: Record,
    slot: tl.tensor,
    group: Group,
    count: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Puts the poles in order. The two null ones count as one pole at 0, with both weights."""
    square, position = _get(before, SQUARE, slot), group.start
    for k in range(count):
        other = _get(_from(before, group.start), SQUARE, k)
        earlier = tl.cast(k, tl.int32) < slot - group.start
        position += tl.where(earlier, other <= square, other < square).to(tl.int32)
    z, other_z = _z(work, before, slot, group, scale), _z(work, before, group.start, group, scale)
    real = slot < work.n
    position = tl.where(real, position, slot)
    weight = z * z + tl.where((slot == group.middle) & (group.start > 0), other_z * other_z, 0)
    pole, used = tl.where(real, tl.maximum(square, 0), _NOWHERE), real & (position >= group.first)
    _put(record, POLE, slot, pole)
    _put(record, PLACE, slot, tl.maximum(position - group.first, 0))
    _put(record, Z, slot, tl.where(real, z, 0))
    _put(record, SORTED, position, tl.where(used, pole, _NOWHERE))
    _put(record, WEIGHT, position, tl.where(used, weight, 0))


@triton.jit
def _step(f: tl.tensor, slope: tl.tensor, bend: tl.tensor, own: tl.tensor) -> tl.tensor:
    """What to multiply a root's distance by, from f and its derivatives as `_solve` scales them.

    The model of f has the nearest pole with its `own` weight, and one more pole that matches two
    derivatives of all the others. That pole's `_ratio` is q. The model's root is that of
    a x² + b x = c, and it converges cubically.
    """
    rest = tl.maximum(slope - own, 0)
    q = tl.minimum(tl.maximum((bend + own) * reciprocal(rest + epsilon(f) * own), -1), 1)
    unit = reciprocal(tl.abs(f) + slope)
    constant, rest, own = (f + own) * unit, rest * unit, own * unit
    a, b, c = rest - constant * q, constant * (1 + q) - rest + own * q, own * (1 + q)
    root = tl.sqrt(tl.abs(b * b + 4 * a * c))
    return tl.where(b > 0, 2 * c, root - b) * reciprocal(tl.where(b > 0, b + root, 2 * a))


@triton.jit
def _solve(
    record: Record, slot: tl.tensor, group: Group, count: tl.tensor, bound: tl.tensor
) -> None:
    """Finds the root between each pole and the next. The last lies within `bound` of its pole."""
    pole, own = _get(record, SORTED, slot), _get(record, WEIGHT, slot)
    is_last, eps = slot + 1 >= group.stop, epsilon(pole)
    following = tl.where(is_last, slot, slot + 1)
    next_pole, next_weight = _get(record, SORTED, following), _get(record, WEIGHT, following)
    place = (slot - group.first).to(pole.dtype)
    first_place = (group.start - group.first).to(pole.dtype)
    others = _from(record, group.start)
    # It starts half way. The size of the distance stays between `low` and `high`.
    high = tl.where(is_last, bound, (next_pole - pole + 1) * 0.5)
    distance, low = high, tl.zeros_like(high) + eps * eps * eps
    busy, steps = (own > 0) & (group.middle < group.stop), 0
    while (tl.max(busy.to(tl.int32)) > 0) & (steps < _MOST_STEPS):
        # With r = `_ratio`, distance · f is the distance plus Σ z² r. The derivatives are Σ z² r²
        # and Σ z² r³, and `size` measures the rounding error.
        f, size, slope, bend = distance, tl.abs(distance), tl.zeros_like(own), tl.zeros_like(own)
        root, other_place = Root(pole, place, distance), first_place
        for k in range(count):
            r = _ratio(_get(others, SORTED, k), other_place, root)
            term = _get(others, WEIGHT, k) * r
            f, size = f + term, size + tl.abs(term)
            slope, bend = slope + term * r, bend + term * r * r
            other_place += 1
        # If f is still negative half way, the next pole is the nearer one, and the distance counts
        # back from it. Its sign changes, and with it that of the odd powers of r.
        upper = (steps == 0) & busy & (f < 0) & ~is_last
        pole, own = tl.where(upper, next_pole, pole), tl.where(upper, next_weight, own)
        place, sign = tl.where(upper, place + 1, place), tl.where(upper | (distance < 0), -1.0, 1.0)
        f, bend, far = tl.where(upper, -f, f), tl.where(upper, -bend, bend), tl.abs(distance)

        low, high = tl.where(f > 0, low, far), tl.where(f > 0, far, high)
        new = far * _step(f, slope, bend, own)
        trusted = (new >= low) & (new <= high)
        close = tl.abs(f) <= (2e-3 if pole.dtype == tl.float32 else 2e-6) * slope  # one step to go
        exact = ~(tl.abs(f) > 2.5 * eps * size) | (high <= low * (1 + 4 * eps))
        bisects = ~trusted | (~close & (steps >= 10) & (steps % 2 == 1))
        new = tl.where(bisects, tl.sqrt(low) * tl.sqrt(high), new)
        new = tl.where(exact & ~(close & trusted), far, new)
        distance = tl.where(busy, sign * new, distance)
        busy &= ~(exact | (close & trusted))
        steps += 1
    _put(record, ORIGIN, slot, pole)
    _put(record, ORIGIN_PLACE, slot, place)
    _put(record, DISTANCE, slot, tl.where(own > 0, distance, 0.5))


@triton.jit
def _correct(record: Record, slot: tl.tensor, group: Group, count: tl.tensor) -> None:
    """Puts in the z for which the roots that were found are exact (Löwner's formula)."""
    pole, place = _get(record, POLE, slot), _get(record, PLACE, slot)
    others = _from(record, group.start)
    # Each thread first loads its own root, so that the loop finds all of them in the cache.
    own = _root(record, slot)
    weight = 1 + 0 * (own.pole + own.place + own.distance)
    other_place = (group.start - group.first).to(pole.dtype)
    for k in range(count):
        above = _gap(pole, place, _root(others, k))
        below = (pole - _get(others, SORTED, k)) + (place - other_place)
        below = tl.where(below == 0, -1, below)
        inverse = reciprocal(below)
        quotient = above * inverse  # the reciprocal's bias would add up, so it is corrected
        weight *= tl.fma(tl.fma(-quotient, below, above), inverse, quotient)
        other_place += 1
    z, old = _get(record, Z, slot), _get(record, WEIGHT, group.first + place.to(tl.int32))
    merges = (group.middle < group.stop) & (slot < group.stop)
    _put(record, Z, slot, tl.where(merges, z * tl.sqrt(weight / old), 0))


@triton.jit
def _finish(
    before: Record, record: Record, slot: tl.tensor, group: Group, half: tl.tensor, count: tl.tensor
) -> None:
    """Notes what `_mixing` needs of each new slot, and what the next level needs."""
    root, others, ends = _root(record, slot), _from(record, group.start), _from(before, group.start)
    z = _get(record, Z, slot)
    # As in `_correct`, the load of z fills the cache. `first` and `last` each get a product of
    # their own. Given one tensor for both, Triton concludes that the loop does not change `first`.
    length, lost, first, last = 0 * z, 0 * z, 0 * z, 0 * z
    for second in range(2):  # the first entry comes from one half, and the last from the other
        first, last = last, tl.zeros_like(z)
        for k in range(second * half, tl.minimum((second + 1) * half, count)):
            entry = _get(others, Z, k) * _ratio(_get(others, POLE, k), _get(others, PLACE, k), root)
            last += entry * _get(ends, FIRST + second, k)
            # Kahan's summation keeps the many small squares that come after a large one.
            term = entry * entry - lost
            length, lost = length + term, ((length + term) - length) - term
    merges, middle = group.middle < group.stop, tl.minimum(group.middle, group.stop - 1)
    is_root = merges & (slot >= group.first) & (slot < group.stop)
    gain, is_null = tl.where(is_root, tl.rsqrt(length), 0), merges & (slot < group.first)
    # The new null vector is the mixture of the two old ones that is at right angles to z.
    other_z = _get(record, Z, middle)
    unit = tl.rsqrt(z * z + other_z * other_z)
    own = tl.where(is_null, other_z * unit, tl.where(is_root, 0, 1))
    joined = tl.where(is_null, -z * unit, 0)
    square = root.pole + (root.place + root.distance)
    _put(record, GAIN, slot, gain)
    _put(record, OWN, slot, own)
    _put(record, JOINED, slot, joined)
    _put(record, SQUARE, slot, tl.where(is_root, square, _get(before, SQUARE, slot)))
    _put(record, FIRST, slot, tl.where(is_root, first * gain, own * _get(before, FIRST, slot)))
    _put(record, LAST, slot, tl.where(is_root, last * gain, joined * _get(before, LAST, middle)))


@triton.jit(do_not_specialize=["work_stride", "n", "levels"])
def values_kernel(
    works: tl.tensor,
    s: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    levels: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the singular values, and the record of each level. A thread takes one slot."""
    work, lane = workspace(works, tl.program_id(0), work_stride, n), tl.arange(0, BLOCK)
    diagonal, above = row_of(work, DIAGONAL), row_of(work, ABOVE)
    peaks = tl.zeros((BLOCK,), s.dtype.element_ty)
    for top in range(0, n, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(diagonal + top + lane, top + lane < n, other=0.0)))
        peaks = tl.maximum(peaks, tl.abs(tl.load(above + top + lane, top + lane < n, other=0.0)))
    peak, eps = tl.max(peaks), epsilon(peaks)
    scale = unit_scale(tl.maximum(peak, eps * eps)) * (128 / eps)
    record, corner = _record(work, 0, N), tl.load(diagonal) * scale
    for top in range(0, n, BLOCK):
        square = tl.where(top + lane < n, -1.0, float("inf"))
        _put(record, SQUARE, top + lane, tl.where(top + lane == 0, corner * corner, square))
        _put(record, FIRST, top + lane, 1.0)
        _put(record, LAST, top + lane, 1.0)
    tl.debug_barrier()

    for level in range(1, levels + 1):
        before, record = _record(work, level - 1, N), _record(work, level, N)
        for phase in range(4):
            for top in range(0, n, BLOCK):
                slot, count = top + lane, _slots(top, level, n)
                group = _group(slot, level, n)
                if phase == 0:
                    _sort(work, before, record, slot, group, count, scale)
                elif phase == 1:
                    a = tl.load(diagonal + group.middle, group.middle < n, other=0.0) * scale
                    b = tl.load(above + group.middle, group.middle < n, other=0.0) * scale
                    # This is over Σ z², even with each z made at least 4.
                    bound = 1.01 * (a * a + b * b) + 32 * count.to(tl.int32)
                    _solve(record, slot, group, count, bound)
                elif phase == 2:
                    _correct(record, slot, group, count)
                else:
                    _finish(before, record, slot, group, 1 << (level - 1), count)
            tl.debug_barrier()

    # A value of so few rounding errors is reported as 0. A reduction in memory makes more of them.
    NULL: tl.constexpr = 4 if N <= 128 else 8
    record = _record(work, levels, N)
    null = tl.where(peak > 0, NULL * NULL * eps * eps, 2) * _get(record, SQUARE, n - 1)
    for top in range(0, n, BLOCK):
        square = _get(record, SQUARE, tl.maximum(n - 1 - top - lane, 0))
        values = exact_root(tl.where(square > null, square, 0)).to(tl.float64)
        values = values / scale / tl.load(row_of(work, SCALE))
        tl.store(s + tl.program_id(0).to(tl.int64) * n + top + lane, values, top + lane < n)


@triton.jit
def _mixing(
    record: Record,
    new: tl.tensor,
    old: tl.tensor,
    level: tl.tensor,
    right: tl.tensor,
    zeros: tl.tensor,
) -> tl.tensor:
    """How much of each old vector is in each new one, times _UNIT."""
    pole, place, z = _get(record, POLE, old), _get(record, PLACE, old), _get(record, Z, old)
    root, gain = _root(record, new), _get(record, GAIN, new) * _UNIT
    own, joined, is_root = _get(record, OWN, new), _get(record, JOINED, new) * _UNIT, gain != 0
    # A right vector is Bᵀ u / σ. Its entry for the added column is zᵀ u / σ, and at a root that sum
    # is −1, before the vector is scaled.
    z *= tl.sqrt(tl.where(right, tl.maximum(pole + place, 0), 1))
    gain *= tl.rsqrt(tl.where(right & is_root, _get(record, SQUARE, new), 1))
    own = tl.where(right, ~is_root, own) * _UNIT
    joined = tl.where(right, -root.distance * gain, joined)
    group = tl.where(is_root, new >> level, -1)
    middle = tl.where(joined != 0, (2 * (new >> level) + 1) << (level - 1), -1)
    shares = z * _ratio(pole, place, root) * gain + zeros
    shares = tl.where(old >> level == group, shares, tl.where(old == new, own, 0))
    return tl.where(old == middle, joined, shares)


@triton.jit(do_not_specialize=["work_stride", "n", "levels"])
def vectors_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    levels: tl.tensor,
    N: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Takes some entries of all vectors of one side through the levels. The vectors are the rows
    of a matrix, and the levels write to two such matrices in turn."""
    TILE: tl.constexpr = TILING.columns
    PRECISION: tl.constexpr = TILING.precision
    blocks, i = tl.cdiv(tl.cdiv(n, ALIGNMENT) * ALIGNMENT, TILE), tl.arange(0, TILE)
    work = workspace(works, tl.program_id(0) // (2 * blocks), work_stride, n)
    side, left = tl.program_id(0) // blocks % 2, tl.program_id(0) % blocks * TILE
    sign = tl.where((side != LEFT) & (tl.load(row_of(work, DIAGONAL)) < 0), -1.0, 1.0)
    start = tl.where(i[:, None] == i[None, :], tl.where(left + i[:, None] == 0, sign, 1.0), 0)
    store_tile(matrix_of(work, VECTORS + side), left, left, start)
    for level in range(1, levels + 1):
        tl.debug_barrier()
        source = matrix_of(work, VECTORS + 2 * (1 - level % 2) + side)
        target, record = matrix_of(work, VECTORS + 2 * (level % 2) + side), _record(work, level, N)
        # Only the vectors of the group that has these entries are not zero in them.
        olds, news = tl.maximum(1 << (level - 1), TILE), tl.maximum(1 << level, TILE)
        for top in range(left & -news, tl.minimum((left & -news) + news, n), TILE):
            new, total = top + i[:, None], tl.zeros((TILE, TILE), works.dtype.element_ty)
            for k in range(left & -olds, tl.minimum((left & -olds) + olds, n), TILE):
                # The zeros make the compiler work out the shares where the tensor cores take them.
                shares = _mixing(record, new, k + i[None, :], level, side != LEFT, 0 * total)
                vectors = load_tile(source, k, left, TILE, TILE)
                total = dot(shares, vectors * _UNIT, total, PRECISION)
            store_tile(target, top, left, total * (1 / (_UNIT * _UNIT)))
