"""GGUF's K-quants, Q2_K to Q6_K: blocks of 256 values, in groups of 16 or 32.

A group's unit is a small integer, its multiple, times the block's fp16 factor. In Q2_K, Q4_K and
Q5_K, its origin lies below zero by another such product. The scales are (factor, multiples) for the
units, and then for the origins.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid
from .bits import fields, packed
from .gguf_blocks import BlockFormat, Scales, as_fp16, fp16_bytes
from .rounding import Rows, at_least, quotient, unit_for

# Fitting tries to put a group's extreme value this many steps beyond the grid's end.
_TRIALS = (-0.8, -0.4, 0.0, 0.4, 0.8)


@dataclass(frozen=True)
class WithOrigin(BlockFormat):
    noise: float = 0.92
    most: int = 63  # the largest multiple

    def unit_and_origin(self, scales: Scales) -> tuple[Tensor, Tensor | None]:
        return scales[0] * scales[1], -scales[2] * scales[3]

    def fitted(self, rows: Rows) -> Scales:
        """Each trial gives levels, to which a line is fitted. The line of the least error wins."""
        values, (least, most), count = rows.exact, rows.range(), self.group
        least = least.clamp(max=0)
        shares, total = (values - least).mul_(_inverse(most - least)), _sum(values)

        def line(trial: float) -> tuple[Tensor, ...]:
            levels = (shares * (self.grid.highest + trial)).sub_(trial / 2).round_()
            levels.clamp_(0, self.grid.highest)
            linear, square, mixed = _sum(levels), _sum(levels * levels), _sum(levels * values)
            spread = count * square - linear * linear
            origin = torch.where(spread > 0, (square * total - linear * mixed) / spread, least)
            origin.clamp_(max=0)
            unit = quotient(mixed - origin * linear, square)
            explained = unit * (mixed - origin * linear) + origin * (2 * total - count * origin)
            return explained, unit, origin

        unit, origin = _best(values, map(line, _TRIALS))
        factor, multiples = self._as_multiples(unit)
        origin += (unit - factor * multiples) * (self.grid.highest / 2)  # The middle stays.
        return factor, multiples, *self._as_multiples(origin.neg_().clamp_(min=0))

    def kept(self, rows: Rows, old: Scales, where: Tensor) -> Scales:
        least, most = values = rows.range()
        factor, multiples, depth_factor, depths = old
        depth_factor, depths = _grown(depth_factor, depths, -least / self.most)
        needed = (most + depth_factor * depths) / self.grid.highest
        factor, multiples = _grown(factor, multiples, needed / self.most)
        deeper = quotient(-least, depth_factor).ceil_().clamp_(max=self.most).maximum(depths)
        needed = (most + depth_factor * deeper) / self.grid.highest
        larger = quotient(needed, factor).ceil_().clamp_(max=self.most).maximum(multiples)
        old, wider = (
            (factor, multiples, depth_factor, depths),
            (factor, larger, depth_factor, deeper),
        )
        grows = self.widens(rows, values, old, wider, where)
        return factor, larger.where(grows, multiples), depth_factor, deeper.where(grows, depths)

    def _as_multiples(self, sizes: Tensor) -> Scales:
        factor = at_least(sizes.amax(-2, keepdim=True) / self.most, torch.float16).half().float()
        return factor, quotient(sizes, factor).round_().clamp_(0, self.most)


@dataclass(frozen=True)
class AroundZero(BlockFormat):
    """Its levels, and its multiples too, reach one further below zero than above."""

    noise: float = 0.92
    most: int = 32  # the size of the lowest multiple

    def unit_and_origin(self, scales: Scales) -> tuple[Tensor, Tensor | None]:
        return scales[0] * scales[1], None

    def fitted(self, rows: Rows) -> Scales:
        """Each trial gives levels, to which a unit is fitted. The unit of the least error wins."""
        values = rows.exact
        shares = values * _inverse(_extreme(*rows.range()))

        def line(trial: float) -> tuple[Tensor, ...]:
            levels = (shares * (self.grid.lowest - trial)).round_()
            levels.clamp_(self.grid.lowest, self.grid.highest)
            mixed = _sum(levels * values)
            unit = quotient(mixed, _sum(levels.square_()))
            return unit * mixed, unit

        (unit,) = _best(values, map(line, _TRIALS))
        extreme = _extreme(unit.amin(-2, keepdim=True), unit.amax(-2, keepdim=True))
        factor = (
            at_least(extreme.abs() / self.most, torch.float16).copysign(-extreme).half().float()
        )
        return factor, quotient(unit, factor).round_().clamp_(-self.most, self.most - 1)

    def kept(self, rows: Rows, old: Scales, where: Tensor) -> Scales:
        (factor, multiples), values = old, rows.range()
        needed = unit_for(values, self.grid, factor.signbit() ^ (multiples < 0))
        most = self.most - (multiples >= 0).float()
        factor, multiples = _grown(factor, multiples, needed / most)
        larger = quotient(needed, factor.abs()).ceil_().minimum(most).maximum(multiples.abs())
        larger = larger.copysign(multiples)
        grows = self.widens(rows, values, (factor, multiples), (factor, larger), where)
        return factor, larger.where(grows, multiples)


class Q2K(WithOrigin):
    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        both, codes, factor, depth_factor = data.split([16, 64, 2, 2], 1)
        return fields(codes, 2, 32), (as_fp16(factor), both & 15, as_fp16(depth_factor), both >> 4)

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        both = scales[1].byte() | scales[3].byte() << 4
        return [both, packed(codes, 2, 32), *map(fp16_bytes, scales[::2])]


class Q3K(AroundZero):
    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        high, low, low_multiples, high_multiples, factor = data.split([32, 64, 8, 4, 2], 1)
        multiples = fields(low_multiples, 4, 8) | fields(high_multiples, 2, 4) << 4
        codes = fields(low, 2, 32) | fields(high, 1, 32) << 2
        return codes, (as_fp16(factor), multiples.float() - self.most)

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        multiples = (scales[1] + self.most).byte()
        levels = packed(codes >> 2, 1, 32), packed(codes, 2, 32)
        head = packed(multiples, 4, 8), packed(multiples >> 4, 2, 4), fp16_bytes(scales[0])
        return [*levels, *head]


class Q4K(WithOrigin):
    """Q5_K too, which has its fifth bits before the others.

    The multiples have 6 bits. Those of the first four groups take a byte each, and the two spare
    bits of those bytes complete the half bytes of the last four groups.
    """

    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        factor, depth_factor, first, last = data[:, :16].split([2, 2, 8, 4], 1)
        first, last = first & 63, fields(last, 4, 4) | first >> 6 << 4
        multiples, depths = torch.cat([x.unflatten(1, (2, 4)) for x in (first, last)], 2).unbind(1)
        codes = fields(data[:, -128:], 4, 32)
        if self.bits == 5:
            codes |= fields(data[:, 16:48], 1, 32) << 4
        return codes, (as_fp16(factor), multiples, as_fp16(depth_factor), depths)

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        first, last = (x.flatten(1) for x in torch.stack(scales[1::2], 1).byte().split(4, 2))
        head = *map(fp16_bytes, scales[::2]), first | last >> 4 << 6, packed(last, 4, 4)
        return [
            *head,
            *([packed(codes >> 4, 1, 32)] if self.bits == 5 else []),
            packed(codes, 4, 32),
        ]


class Q6K(AroundZero):
    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        low, high, multiples, factor = data.split([128, 64, 16, 2], 1)
        codes = fields(low, 4, 64) | fields(high, 2, 32) << 4
        return codes, (as_fp16(factor), multiples.view(torch.int8))

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        head = scales[1].char().view(torch.uint8), fp16_bytes(scales[0])
        return [packed(codes, 4, 64), packed(codes >> 4, 2, 32), *head]


def _grown(factor: Tensor, multiples: Tensor, needed: Tensor) -> Scales:
    """A block's factor grows only for a group whose multiple is at its limit.

    The multiples make up for that, so that the other groups get no coarser.
    """
    grown = needed.amax(-2, keepdim=True).maximum(factor.abs()).half().float().copysign(factor)
    return grown, (multiples * quotient(factor, grown)).round_()


def _best(values: Tensor, trials: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    """For each group, the scales of the trial that explains most of its values' energy.

    A trial is that energy, and then its scales. Least squares shrinks the values, and any LoRA in
    them, to the share that it explains: 93% with two bits. So the scales are enlarged by as much.
    """
    explained, *scales = (torch.cat(x, -1) for x in zip(*trials, strict=True))
    most, best = explained.max(-1, keepdim=True)
    gain = quotient(_sum(values.square()), most)
    return [x.gather(-1, best) * gain for x in scales]


def _extreme(least: Tensor, most: Tensor) -> Tensor:
    return torch.where(most > -least, most, least)


def _inverse(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(nan=torch.nan, posinf=0, neginf=0)


def _sum(groups: Tensor) -> Tensor:
    return groups.sum(-1, keepdim=True)


FORMATS = [
    Q2K("Q2_K", Grid.integers(0, 3), 2, groups=16, group=16, most=15),
    Q3K("Q3_K", Grid.integers(-4, 3), 3, groups=16, group=16, most=32),
    Q4K("Q4_K", Grid.integers(0, 15), 4, is_target=True, groups=8, group=32),
    Q4K("Q5_K", Grid.integers(0, 31), 5, is_target=True, groups=8, group=32),
    Q6K("Q6_K", Grid.integers(-32, 31), 6, is_target=True, groups=16, group=16, most=128),
]
