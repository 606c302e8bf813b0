"""MXFP8 as ComfyUI stores it: fp8 values, with a power of two as the scale of each 32."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid, as_float32
from ..container import Outline
from .bits import tiled, tiled_shape, untiled
from .format import Decoded, Format, Parts, Shape, WeightHeader
from .rounding import Sum

_GROUP = 32
_E4M3 = torch.float8_e4m3fn
_MANTISSA_BITS = 23  # of float32, whose exponent has the same bias as a scale's byte


class Mxfp8(Format):
    def recognise(self, header: WeightHeader) -> Format | None:
        is_matrix = len(header.shape) == 2 and not header.shape[1] % _GROUP
        if not header.states(self.name) or header.kind != _E4M3 or not is_matrix:
            return None
        header.check(self.outline(header.shape))
        return self

    def for_shape(self, shape: Shape) -> Format | None:
        return None if shape[0] % _GROUP or shape[1] % _GROUP else self

    def outline(self, shape: Shape) -> Outline:
        scales = tiled_shape(shape[0], shape[1] // _GROUP)
        return {"weight": (_E4M3, shape), "weight_scale": (torch.uint8, scales)}

    def settings(self) -> Mapping[str, Any]:
        return {"format": self.name}

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        exponents = untiled(parts["weight_scale"], shape[0], shape[1] // _GROUP)
        for rows in blocks:
            levels = as_float32(parts["weight"][rows]).unflatten(1, (-1, _GROUP))
            yield Decoded(levels, _unit(exponents[rows]))

    def write(self, total: Sum, old: Parts | None) -> Parts:
        """Doubling a scale leaves the values on their grid, so a scale simply grows as needed."""
        data = torch.empty_like(total.weight, dtype=_E4M3)
        size = len(data), data.shape[1] // _GROUP
        exponents = data.new_zeros(size, dtype=torch.uint8)
        if old:
            exponents.copy_(untiled(old["weight_scale"], *size))
        for rows in total.rows(_GROUP):
            needed = (rows.exact.abs().amax(-1) / self.grid.highest).view(torch.int32)
            needed = (needed + (2**_MANTISSA_BITS - 1) >> _MANTISSA_BITS).byte()  # rounded up
            exponents[rows.index] = own = exponents[rows.index].maximum(needed)
            data[rows.index] = rows.round(self.grid, _unit(own)).flatten(1)
        return {"weight": data, "weight_scale": tiled(exponents)}


def _unit(exponents: Tensor) -> Tensor:
    return (exponents.int() << _MANTISSA_BITS).view(torch.float32)[..., None]


FORMATS = [
    Mxfp8(
        "mxfp8", Grid.of(_E4M3), 4, is_target=True, companions=("weight_scale",), may_be_padded=True
    )
]
