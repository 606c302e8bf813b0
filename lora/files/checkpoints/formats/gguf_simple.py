"""GGUF's Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: blocks of 32 with an fp16 unit, and perhaps an origin."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid
from .bits import fields, packed
from .gguf_blocks import BlockFormat, Scales, as_fp16, fp16_bytes
from .rounding import Rows, at_least, unit_for


@dataclass(frozen=True)
class Simple(BlockFormat):
    """A byte has the low bits of values j and j + 16. Any fifth bits come before all those."""

    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        scales = as_fp16(data[:, : 4 if self._has_origin else 2]).split(1, 1)
        if self.bits == 8:
            return data[:, 2:].view(torch.int8).short() - int(self.grid.lowest), scales
        codes = fields(data[:, -16:], 4, 16)
        return codes | fields(data[:, -20:-16], 1) << 4 if self.bits == 5 else codes, scales

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        head = [*map(fp16_bytes, scales)]
        if self.bits == 8:
            return [*head, codes - int(-self.grid.lowest)]
        return [*head, *([packed(codes >> 4, 1)] if self.bits == 5 else []), packed(codes, 4, 16)]

    def unit_and_origin(self, scales: Scales) -> tuple[Tensor, Tensor | None]:
        return scales[0], scales[1] if self._has_origin else None

    def fitted(self, rows: Rows) -> Scales:
        least, most = values = rows.range()
        if self._has_origin:
            return ((most - least) / self.grid.highest).half().float(), least.half().float()
        # There may be one more level below zero than above, and the unit's sign puts it to use.
        is_negative = (most > -least) & (self.bits < 8)
        size = unit_for(values, self.grid, is_negative).half().float()
        return (torch.where(is_negative, -size, size),)

    def kept(self, rows: Rows, old: Scales, where: Tensor) -> Scales:
        least, most = values = rows.range()
        if self._has_origin:
            origin = at_least(-least, torch.float16).neg_().minimum(old[1])
            needed = (most - origin) / self.grid.highest
            wider: Scales = at_least(needed, torch.float16).maximum(old[0]), origin
        else:
            size = at_least(unit_for(values, self.grid, old[0].signbit()), torch.float16)
            wider = (size.maximum(old[0].abs()).copysign(old[0]),)
        grows = self.widens(rows, values, old, wider, where)
        return tuple(torch.where(grows, *x).half().float() for x in zip(wider, old, strict=True))

    @property
    def _has_origin(self) -> bool:
        return self.grid.lowest == 0


FORMATS = [
    Simple("Q4_0", Grid.integers(-8, 7), 4),
    Simple("Q4_1", Grid.integers(0, 15), 4),
    Simple("Q5_0", Grid.integers(-16, 15), 5),
    Simple("Q5_1", Grid.integers(0, 31), 5),
    Simple("Q8_0", Grid.integers(-127, 127), 8, is_target=True),
]
