"""NVFP4 as ComfyUI stores it: floats of 4 bits, an fp8 scale for each 16, and one scale in all."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid, as_float32
from ..container import Outline
from .bits import fields, packed, tiled, tiled_shape, untiled
from .format import Decoded, Format, Parts, Shape, WeightHeader
from .rounding import Sum, at_least, quotient, range_of

_GROUP = 16
_SCALE = torch.float8_e4m3fn
_MOST_SCALE = torch.finfo(_SCALE).max
_E2M1 = Grid(0.5, 0.5, -6, 6)  # ± 0, 0.5, 1, 1.5, 2, 3, 4 and 6
_WIDEST_STEP = 2


class Nvfp4(Format):
    def recognise(self, header: WeightHeader) -> Format | None:
        if (
            not header.states(self.name)
            or len(header.shape) != 2
            or header.shape[1] % (_GROUP // 2)
        ):
            return None
        header.check(self.outline(self.weight_shape(header.shape)))
        return self

    def weight_shape(self, stored: Shape) -> Shape:
        return stored[0], 2 * stored[1]

    def for_shape(self, shape: Shape) -> Format | None:
        return None if shape[0] % _GROUP or shape[1] % _GROUP else self

    def outline(self, shape: Shape) -> Outline:
        return {
            "weight": (torch.uint8, (shape[0], shape[1] // 2)),
            "weight_scale": (_SCALE, tiled_shape(shape[0], shape[1] // _GROUP)),
            "weight_scale_2": (torch.float32, ()),
        }

    def settings(self) -> Mapping[str, Any]:
        return {"format": self.name}

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        scales, overall = _scales(parts, shape), parts["weight_scale_2"].float().reshape(())
        for rows in blocks:
            codes = fields(_swapped(parts["weight"][rows].view(torch.uint8)), 4)
            size = (codes & 7).float()
            levels = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)
            levels *= 1 - (codes & 8) / 4
            yield Decoded(levels.unflatten(1, (-1, _GROUP)), overall * as_float32(scales[rows]))

    def write(self, total: Sum, old: Parts | None) -> Parts:
        height, width = total.weight.shape
        overall = total.peaks().max() / (_MOST_SCALE * _E2M1.highest)
        if old:
            stored = old["weight_scale_2"]
            overall = overall.maximum(stored.float()).to(stored.dtype)
            old_scales = _scales(old, (height, width))
        factor = overall.float().reshape(())
        data = total.weight.new_empty(height, width // 2, dtype=torch.uint8)
        scales = total.weight.new_empty(height, width // _GROUP, dtype=_SCALE)
        for rows in total.rows(_GROUP):
            peak, large = rows.exact.abs().amax(-1, keepdim=True), None
            needed = quotient(peak / _E2M1.highest, factor).clamp_(max=_MOST_SCALE)
            scale = as_float32(needed.to(_SCALE))
            if old:
                own = as_float32(old_scales[rows.index]) * quotient(stored.float(), factor)
                own = as_float32(own.to(_SCALE))  # It makes up for an overall scale that grew.
                wider = at_least(needed, _SCALE).maximum(own)
                large = rows.is_large(_WIDEST_STEP * factor * own)
                now, then = (range_of(_E2M1, factor * x) for x in (own, wider))
                grows = rows.widens((-peak, peak), now, then, ~large)
                scale = torch.where(large, scale, torch.where(grows, wider, own))
            levels = rows.round(_E2M1, factor * scale, large=large).flatten(1)
            size = levels.abs()
            codes = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).byte()
            data[rows.index] = _swapped(packed(codes | levels.signbit().byte() << 3, 4))
            scales[rows.index] = scale.squeeze(-1)
        tiles = tiled(scales.view(torch.uint8))
        return {"weight": data, "weight_scale": tiles, "weight_scale_2": overall}


def _scales(parts: Parts, shape: Shape) -> Tensor:
    return untiled(parts["weight_scale"], shape[0], shape[1] // _GROUP).view(_SCALE)[..., None]


def _swapped(data: Tensor) -> Tensor:
    """The first value of a pair is in the high half of its byte."""
    return data >> 4 | data << 4


_SCALES = "weight_scale", "weight_scale_2"
FORMATS = [
    Nvfp4("nvfp4", _E2M1, 4, is_target=True, companions=_SCALES, noise=0.81, may_be_padded=True)
]
