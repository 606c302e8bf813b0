"""What GGUF's formats share: a tensor is a row of blocks, each with its scales and its levels.

`rounding.py` explains levels, units and origins. A code is a level counted from the lowest one.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..container import Outline
from .format import Decoded, Format, Parts, Shape, WeightHeader
from .rounding import Range, Rows, Sum, range_of

Scales = tuple[Tensor, ...]  # in float32, each shaped (rows, blocks, 1 or groups, 1)


@dataclass(frozen=True)
class BlockFormat(Format):
    """A weight is stored as one tensor of bytes. `name` is the type's name in a GGUF file."""

    groups: int = 1  # the number of groups in a block
    group: int = 32  # the number of values in a group

    def unpack(self, data: Tensor) -> tuple[Tensor, Scales]:
        """The codes and the scales in these bytes. Every tensor has one row for each block."""
        raise NotImplementedError

    def pack(self, codes: Tensor, scales: Scales) -> list[Tensor]:
        """The inverse of `unpack`, as the columns of bytes from left to right."""
        raise NotImplementedError

    def unit_and_origin(self, scales: Scales) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def fitted(self, rows: Rows) -> Scales:
        """New scales that fit these values, whatever scales they had before."""
        raise NotImplementedError

    def kept(self, rows: Rows, old: Scales, where: Tensor) -> Scales:
        """The old scales, widened where the values need it. Only blocks in `where` are used."""
        raise NotImplementedError

    @property
    def block(self) -> int:
        return self.groups * self.group

    def recognise(self, header: WeightHeader) -> Format | None:
        return self if header.kind == self.name else None

    def for_shape(self, shape: Shape) -> Format | None:
        return None if shape[-1] % self.block else self

    def outline(self, shape: Shape) -> Outline:
        return {"weight": (self.name, shape)}

    def matrix_shape(self, shape: Shape) -> Shape:
        width = math.prod(shape[1:])
        width = self.block if width % self.block else width
        return math.prod(shape) // width, width

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        for rows in blocks:
            codes, scales = self._unpacked(parts, shape, rows)
            levels = codes.float().add_(self.grid.lowest)
            yield Decoded(levels, *self.unit_and_origin(scales))

    def write(self, total: Sum, old: Parts | None) -> Parts:
        pieces = []
        for rows in total.rows(self.groups, self.group):
            if old:
                scales = self._unpacked(old, total.weight.shape, rows.index)[1]
                large = rows.is_large(self.unit_and_origin(scales)[0], (-2, -1))
                scales = self.kept(rows, scales, ~large)
                if large.any():
                    pairs = zip(self.fitted(rows), scales, strict=True)
                    scales = tuple(torch.where(large, *pair) for pair in pairs)
            else:
                scales, large = self.fitted(rows), None
            levels = rows.round(self.grid, *self.unit_and_origin(scales), large)
            codes = levels.sub_(self.grid.lowest).byte().view(-1, self.block)
            flat = tuple(x.reshape(len(codes), -1) for x in scales)
            pieces.append(torch.cat(self.pack(codes, flat), 1))
        return {"weight": torch.cat(pieces)}

    def widens(
        self, rows: Rows, values: Range, old: Scales, wider: Scales, where: Tensor
    ) -> Tensor:
        """Which groups get the wider scales. `Rows.widens` chooses them at random."""
        now, then = (range_of(self.grid, *self.unit_and_origin(x)) for x in (old, wider))
        return rows.widens(values, now, then, where)

    def _unpacked(self, parts: Parts, shape: Shape, rows: slice) -> tuple[Tensor, Scales]:
        across = shape[1] // self.block  # the number of blocks in a row
        codes, scales = self.unpack(parts["weight"].view(shape[0], across, -1)[rows].flatten(0, 1))
        shaped = (x.float().view(-1, across, x.shape[1], 1) for x in scales)
        return codes.reshape(-1, across, self.groups, self.group), tuple(shaped)


def as_fp16(data: Tensor) -> Tensor:
    return data.view(torch.float16)


def fp16_bytes(scale: Tensor) -> Tensor:
    return scale.half().view(torch.uint8)
