"""Jacobi rotations among columns held in registers.

Each lane rotates its own pairs of columns, and the next pairing is one shuffle away. Shuffles are
the scarce resource, so a lane may hold two pairs, in two slots, and pass on only one column.

A rotation is two shears, which leave a column too long by √(1 + growth). Summing the growth keeps
small rotations from biasing the lengths, as a product of cosines near 1 would. `square` is the true
squared length. Columns must be at most 2²⁰ long, and are not rotated once under about 2⁻¹⁸.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.floats import epsilon

MOST_SWEEPS = tl.constexpr(40)


class Slot(NamedTuple):
    """One column for each lane: a column of A, and the column of V that is rotated with it.

    Both are tiles of (4, rest, T, LANES) whose first two axes, rows, lie in one thread. Along T lie
    either the threads that share the rows of one matrix (SHARED), or different matrices. The rest
    is kept once per thread, as (1, 1, T, LANES): any smaller shape makes the compiler change the
    tiles' layout at every step.
    """

    a: tl.tensor
    v: tl.tensor
    square: tl.tensor
    growth: tl.tensor
    ids: tl.tensor  # which column of the matrix it is


@triton.jit
def _own_part(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """A thread's part of the inner product."""
    return tl.sum(tl.sum(x * y, 0, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _total(own: tl.tensor, SHARED: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(tl.sum(own, 2, keep_dims=True), own.shape) if SHARED else own


@triton.jit
def slot_of(a: tl.tensor, v: tl.tensor, ids: tl.tensor, SHARED: tl.constexpr) -> Slot:
    square = _total(_own_part(a, a), SHARED)
    return Slot(a, v, square, tl.zeros_like(square), tl.broadcast_to(ids, square.shape))


@triton.jit
def joined(slots: tl.tuple, more: tl.tuple) -> tl.tuple:
    """slots + more. Triton 3.6's own + forgets the names of their fields."""
    return [Slot(*slot) for slot in slots + more]


@triton.jit
def settled(slot: Slot, SHARED: tl.constexpr) -> Slot:
    """The slot at its true length, measured again."""
    guess = tl.rsqrt(1 + slot.growth)
    residual = tl.fma(-guess, guess, 1.0) - guess * guess * slot.growth
    factor = tl.fma(0.5 * guess, residual, guess)  # free of the approximate root's bias
    return slot_of(slot.a * factor, slot.v * factor, slot.ids, SHARED)


@triton.jit
def converged(cosine: tl.tensor, tangent: tl.tensor) -> tl.tensor:
    """From a sweep's largest squared cosine and tangent: a rotation by t leaves t times the
    cosines of its neighbours in the pairs that were done already."""
    return cosine * tl.maximum(cosine, tangent) <= 256 * epsilon(cosine) * epsilon(cosine)


@triton.jit
def _rotate(
    x: Slot, y: Slot, xy: tl.tensor, worst: tl.tuple, least: tl.tensor
) -> tuple[Slot, Slot, tl.tuple]:
    xx, yy, eps = x.square, y.square, epsilon(x.square)
    x_root, y_root = tl.rsqrt(1 + x.growth), tl.rsqrt(1 + y.growth)
    x_share, y_share = xy * (x_root * x_root), xy * (y_root * y_root)
    coupling, gap = x_share * y_share, yy - xx  # the true inner product, squared
    size = tl.fma(xx, yy, least)
    rotates = coupling > tl.fma(0.0625 * eps * eps, size, least)
    root = tl.rsqrt(tl.abs(gap) + tl.sqrt(tl.fma(gap, gap, 4 * coupling) + least))
    rate = root * root * tl.where(rotates, tl.where(gap < 0, -2.0, 2.0), 0.0)
    to_x, to_y, moved = -rate * y_share, rate * x_share, rate * coupling
    tangent, inverse = rate * moved, tl.rsqrt(size)  # the tangent is squared
    return (
        Slot(
            x.a + to_x * y.a,
            x.v + to_x * y.v,
            tl.maximum(xx - moved, eps * xx),
            x.growth + tangent * (1 + x.growth),
            x.ids,
        ),
        Slot(
            y.a + to_y * x.a,
            y.v + to_y * x.v,
            tl.maximum(yy + moved, eps * yy),
            y.growth + tangent * (1 + y.growth),
            y.ids,
        ),
        (tl.maximum(worst[0], coupling * inverse * inverse), tl.maximum(worst[1], tangent)),
    )


@triton.jit
def _rotate_slots(
    xs: tl.tuple,
    ys: tl.tuple,
    worst: tl.tuple,
    least: tl.tensor,
    SHARED: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    own = _own_part(xs[0].a, ys[0].a)
    if len(xs) == 1:
        x, y, worst = _rotate(xs[0], ys[0], _total(own, SHARED), worst, least)
        return (x,), (y,), worst
    else:  # summed together, so that warps wait for each other once
        other = _own_part(xs[1].a, ys[1].a)
        xy, other_xy = tl.split(_total(tl.join(own, other), SHARED))
        x, y, worst = _rotate(xs[0], ys[0], xy, worst, least)
        other_x, other_y, worst = _rotate(xs[1], ys[1], other_xy, worst, least)
        return (x, other_x), (y, other_y), worst


@triton.jit
def take(x: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(lanes, x.shape), 3)


@triton.jit
def _from_lanes(slot: Slot, lanes: tl.tensor) -> Slot:
    a, v = take(slot.a, lanes), take(slot.v, lanes)
    return Slot(a, v, take(slot.square, lanes), take(slot.growth, lanes), take(slot.ids, lanes))


@triton.jit
def _either(first: tl.tensor, a: Slot, b: Slot) -> Slot:
    of_a, of_v = tl.where(first, a.a, b.a), tl.where(first, a.v, b.v)
    square, growth = tl.where(first, a.square, b.square), tl.where(first, a.growth, b.growth)
    return Slot(of_a, of_v, square, growth, tl.where(first, a.ids, b.ids))


@triton.jit
def meet(
    xs: tl.tuple,
    ys: tl.tuple,
    used: tl.tensor,
    least: tl.tensor,
    SHARED: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """One sweep: rotates each column of the slots xs and ys against each other one.

    The columns lie in the first `used` lanes, and may end up in any. A pair is left alone unless
    its squared inner product exceeds `least`, which is positive. Also returns each thread's
    largest squared cosine and tangent.
    """
    lane = tl.arange(0, xs[0].square.shape[3])[None, None, None, :]
    worst = (tl.zeros_like(xs[0].square), tl.zeros_like(xs[0].square))
    # Lanes `stride` apart form a ring that ys walk round; then each side pairs up within itself.
    stride = 1
    while stride > 0:
        steps = (used + stride - 1) // stride
        ring = steps * stride
        neighbour = tl.where(lane + stride < ring, lane + stride, lane + stride - ring)
        neighbour = tl.where(lane < ring, neighbour, lane)
        for _ in range(steps * len(xs)):
            xs, ys, worst = _rotate_slots(xs, ys, worst, least, SHARED)
            passed = _from_lanes(ys[0], neighbour)
            ys = (passed,) if len(ys) == 1 else (ys[1], passed)
        if steps > 1:
            # Of two lanes `stride` apart, the first takes both x columns and the second both y.
            second = (lane & stride) != 0
            new_xs, new_ys = [], []  # type: tl.tuple, tl.tuple
            for slot in tl.static_range(len(xs)):
                received = _from_lanes(_either(second, xs[slot], ys[slot]), lane ^ stride)
                new_xs = joined(new_xs, [_either(second, received, xs[slot])])
                new_ys = joined(new_ys, [_either(second, ys[slot], received)])
            xs, ys = new_xs, new_ys
        stride = tl.where(steps > 1, 2 * stride, 0)
    if len(xs) == 2:
        xs, ys = (xs[0], ys[0]), (xs[1], ys[1])
        xs, ys, worst = _rotate_slots(xs, ys, worst, least, SHARED)
    return xs, ys, worst
