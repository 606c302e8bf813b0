"""fp8, and ComfyUI's int8 and int4, with a float scale for the tensor, each row or each tile."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from .....kernels.bake.reference import Grid, as_float32
from ....core.errors import LoraError
from ..container import Outline
from .bits import fields, packed
from .format import Decoded, Format, Parts, Shape, WeightHeader, stated_rotation
from .rounding import Sum

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "fp8_scale")
_TILE = 128  # the usual side of a tile with its own scale; the last ones may be smaller
_ROTATION = 256  # of a new weight in int8
_LEAST_SCALE = 1e-30  # ComfyUI divides by a scale, also by that of zeros.


@dataclass(frozen=True)
class Scaled(Format):
    """A scale is a float of any size, so it can grow by just as much as the values need."""

    dtype: torch.dtype = torch.float8_e4m3fn
    stated: str = "float8_e4m3fn"  # ComfyUI's name for the format
    tile: tuple[int, int] = (0, 0)  # the rows and columns that share a scale

    def recognise(self, header: WeightHeader) -> Format | None:
        name = next((x for x in _SCALES if x in header.parts), None)
        if header.kind != self.dtype or name is None or not self._is_stated(header):
            return None
        kind, scales = header.parts[name]
        if not isinstance(kind, torch.dtype) or not kind.is_floating_point or kind.itemsize == 1:
            return None
        height, width = self.matrix_shape(self.weight_shape(header.shape))
        down, across = (*scales, 1)[0], math.prod(scales[1:])
        if (down, across) == (-(-height // _TILE), -(-width // _TILE)):
            tile = _TILE, _TILE
        elif down * across and not height % down and not width % across:
            tile = height // down, width // across
        else:
            shapes = f"{scales}, for a weight of {(height, width)}"
            raise LoraError(f"its quantisation cannot be read: the scale is {shapes}")
        rotation = stated_rotation(header, width) if self._is_rotated(header) else 1
        return replace(self, companions=(name,), tile=tile, rotation=rotation)

    def for_shape(self, shape: Shape) -> Format | None:
        return replace(self, companions=_SCALES[:1], tile=(shape[0], shape[1]))

    def outline(self, shape: Shape) -> Outline:
        scales = () if self.dtype.is_floating_point else (shape[0], 1)
        return {"weight": (self.dtype, shape), self.companions[0]: (torch.float32, scales)}

    def settings(self) -> Mapping[str, Any]:
        rotated = {"convrot": True, "convrot_groupsize": self.rotation}
        return {"format": self.stated, **(rotated if self.rotation > 1 else {})}

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        data = parts["weight"].reshape(shape[0], -1)
        scales = parts[self.companions[0]].float().reshape(-(-shape[0] // self.tile[0]), -1)
        for rows in blocks:
            yield Decoded(self._levels(data[rows]), self._units(scales, rows, shape))

    def write(self, total: Sum, old: Parts | None) -> Parts:
        name, shape = self.companions[0], total.weight.shape
        peaks = torch.cat([_peaks(rows.exact.abs_(), self.tile[1]) for rows in total.rows()])
        scales = _peaks(peaks.T, self.tile[0]).T / self.grid.highest
        if old:
            scales = scales.maximum(old[name].float().reshape(scales.shape)).to(old[name].dtype)
        else:
            scales = scales.clamp(min=_LEAST_SCALE)
        stored = old["weight"].shape if old else shape
        data, wide = scales.new_empty(stored, dtype=self.dtype).view(shape[0], -1), scales.float()
        for rows in total.rows():
            levels = rows.round(self.grid, self._units(wide, rows.index, shape))
            data[rows.index] = self._stored(levels)
        return {"weight": data, name: scales}

    def _units(self, scales: Tensor, rows: slice, shape: Shape) -> Tensor:
        """The scales of these rows' values, in a shape that broadcasts to them."""
        down = torch.arange(*rows.indices(shape[0]), device=scales.device) // self.tile[0]
        if scales.shape[1] == 1:
            return scales[down]
        return scales[down].repeat_interleave(self.tile[1], 1)[:, : shape[1]]

    def _is_stated(self, header: WeightHeader) -> bool:
        return True  # Many programs write scaled fp8, and it has only one meaning.

    def _is_rotated(self, header: WeightHeader) -> bool:
        return False

    def _levels(self, data: Tensor) -> Tensor:
        return as_float32(data)

    def _stored(self, levels: Tensor) -> Tensor:
        return levels


class Int8(Scaled):
    def for_shape(self, shape: Shape) -> Format | None:
        """ComfyUI also rounds a layer's inputs to int8, and rotation spares their outliers."""
        rotation = 1 if shape[1] % _ROTATION else _ROTATION
        return replace(self, companions=_SCALES[:1], tile=(1, shape[1]), rotation=rotation)

    def _is_stated(self, header: WeightHeader) -> bool:
        return header.states(self.stated)

    def _is_rotated(self, header: WeightHeader) -> bool:
        return bool(header.settings.get("convrot"))


class Int4(Int8):
    """Two values in a byte, the first in its low half."""

    def weight_shape(self, stored: Shape) -> Shape:
        return *stored[:-1], 2 * stored[-1]

    def _is_rotated(self, header: WeightHeader) -> bool:
        return True

    def _levels(self, data: Tensor) -> Tensor:
        return (fields(data, 4) ^ 8).float().sub_(8)

    def _stored(self, levels: Tensor) -> Tensor:
        return packed(levels.char().view(torch.uint8), 4).view(torch.int8)


def _peaks(matrix: Tensor, count: int) -> Tensor:
    """The largest of each `count` columns."""
    if count >= matrix.shape[1]:
        return matrix.amax(1, keepdim=True)
    return max_pool1d(matrix, count, ceil_mode=True)


_E4M3, _E5M2, _INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8
FORMATS = [
    Scaled("fp8_scaled", Grid.of(_E4M3), 4, is_target=True, companions=_SCALES),
    Scaled("fp8_e5m2_scaled", Grid.of(_E5M2), 3, dtype=_E5M2),
    Int8("int8", Grid.of(_INT8), 8, is_target=True, dtype=_INT8, stated="int8_tensorwise"),
    Int4("w4a4", Grid.integers(-7, 7), 4, dtype=_INT8, stated="convrot_w4a4"),
]
