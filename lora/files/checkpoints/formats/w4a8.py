"""ComfyUI's W4A8: rotated int8 values with a scale for each row, stored as codes of 4 bits.

A code picks one of sixteen numbers. Times its group's scale and rounded, that is the int8 value.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid
from ....core.errors import LoraError
from .bits import fields, packed
from .format import Decoded, Format, Parts, Shape, WeightHeader, stated_rotation
from .rounding import Range, Sum, at_least, quotient

_OF_GROUPS, _OF_ROWS, _CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
_HIGHEST = 127


@dataclass(frozen=True)
class W4a8(Format):
    group: int = 16

    def recognise(self, header: WeightHeader) -> Format | None:
        is_packed = header.kind == torch.int8 and len(header.shape) == 2
        if not header.states("asym_w4a8_int8") or not is_packed:
            return None
        (height, width), group = (
            self.weight_shape(header.shape),
            header.settings.get("group_size", 16),
        )
        if not isinstance(group, int) or group < 1 or width % group:
            raise LoraError(f"it cannot have been scaled in groups of {group}")
        is_wide = header.parts.get(_OF_GROUPS, [None])[0] == torch.float32
        wanted = {
            _OF_GROUPS: (torch.float32 if is_wide else torch.uint8, (height, width // group)),
            _OF_ROWS: (torch.float32, (height,)),
            **({_CODEBOOK: (torch.float32, (16,))} if _CODEBOOK in header.parts else {}),
        }
        header.check(wanted)
        rotation = stated_rotation(header, width)
        return replace(self, companions=(*wanted,), group=group, rotation=rotation)

    def weight_shape(self, stored: Shape) -> Shape:
        return stored[0], 2 * stored[1]

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        numbers, scales = _numbers(parts), _scales(parts)
        ordered, order = numbers.sort()
        gaps = torch.gradient(ordered)[0][order.argsort()]
        for rows in blocks:
            codes = fields(parts["weight"][rows], 4).unflatten(1, (-1, self.group)).long()
            scale, unit = scales[rows].float(), parts[_OF_ROWS].float().view(-1, 1, 1)[rows]
            yield Decoded(_int8(numbers[codes] * scale), unit, gaps=gaps[codes] * scale)

    def write(self, total: Sum, old: Parts | None) -> Parts:
        assert old
        (numbers, order), scales = _numbers(old).sort(), _scales(old).clone()
        stored = old[_OF_ROWS].flatten()
        of_rows = (total.peaks() / _HIGHEST).maximum(stored.float()).to(stored.dtype)
        # The scales of the groups make up for a row's scale that grew.
        scales.copy_(scales.float() * quotient(stored.float(), of_rows.float()).view(-1, 1, 1))
        data = torch.empty_like(old["weight"])
        for rows in total.rows(self.group):
            unit, own = of_rows[rows.index].float().view(-1, 1, 1), scales[rows.index].float()
            values = rows.range()
            least, most = (quotient(x, unit) for x in values)
            needed = torch.maximum(most.ceil() / numbers[-1], least.floor() / numbers[0])
            needed = at_least(needed, scales.dtype).clamp_(max=torch.finfo(scales.dtype).max)
            wider, large = needed.maximum(own), rows.is_large(numbers.diff().max() * own * unit)
            now, then = (_range(numbers, x, unit) for x in (own, wider))
            grows = rows.widens(values, now, then, ~large)
            scales[rows.index] = scale = torch.where(large, needed, torch.where(grows, wider, own))

            choices, target = _int8(numbers * scale).mul_(unit), rows.exact
            index = torch.searchsorted(choices, target).sub_(1).clamp_(0, len(numbers) - 2)
            below = choices.gather(-1, index)
            gap = choices[..., 1:].gather(-1, index).sub_(below)
            position = quotient(target.sub_(below), gap).add_(index)
            index = rows.levels(position, gap, self.grid, large).long()
            rows.count(choices.gather(-1, index), gap)
            data[rows.index] = packed(order.byte()[index].flatten(1), 4).view(torch.int8)
        return {**old, "weight": data, _OF_GROUPS: scales, _OF_ROWS: of_rows}


def _numbers(parts: Parts) -> Tensor:
    if _CODEBOOK in parts:
        return parts[_CODEBOOK].float().flatten()
    return torch.arange(-8.0, 8.0, device=parts["weight"].device)


def _scales(parts: Parts) -> Tensor:
    scales = parts[_OF_GROUPS].view(len(parts["weight"]), -1, 1)
    return scales.view(torch.float8_e4m3fn) if scales.itemsize == 1 else scales


def _int8(values: Tensor) -> Tensor:
    return values.round_().clamp_(-_HIGHEST, _HIGHEST)


def _range(numbers: Tensor, scale: Tensor, unit: Tensor) -> Range:
    return _int8(numbers[0] * scale) * unit, _int8(numbers[-1] * scale) * unit


FORMATS = [W4a8("w4a8", Grid.integers(0, 15), 4, companions=(_OF_GROUPS, _OF_ROWS, _CODEBOOK))]
