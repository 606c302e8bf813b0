"""What every quantised format has in common: a value is `level · unit + origin`.

The levels lie on a `Grid`, such as the integers from 0 to 15. A group of values shares its unit and
its origin, which the format stores as scales.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....kernels.bake.reference import Grid, empty_matrix, product, row_blocks
from ....core.errors import LoraError
from ..container import Outline, StoredType
from .rounding import Sum, values_of

# The tensors that make one weight, by the last word of their keys, such as "weight_scale".
Parts = Mapping[str, Tensor]
Shape = tuple[int, ...]
SETTINGS = "comfy_quant"  # the part in which ComfyUI states a layer's format, as JSON


class WeightHeader(NamedTuple):
    """What the headers of a checkpoint say about one weight."""

    parts: Outline
    settings: Mapping[str, Any]  # what ComfyUI states about the layer, if anything

    @property
    def kind(self) -> StoredType:
        return self.parts["weight"][0]

    @property
    def shape(self) -> Shape:
        return self.parts["weight"][1]

    def states(self, name: str) -> bool:
        return self.settings.get("format") == name

    def check(self, wanted: Outline) -> None:
        """Refuses parts of other sizes than these. Any type of one byte may stand for another."""
        for name, (kind, shape) in wanted.items():
            own, own_shape = self.parts.get(name, (None, ()))
            is_byte = own == "F8_E8M0" or (isinstance(own, torch.dtype) and own.itemsize == 1)
            fits = is_byte == (isinstance(kind, torch.dtype) and kind.itemsize == 1)
            if own is None or not fits or math.prod(own_shape) != math.prod(shape):
                stated = self.settings.get("format")
                raise LoraError(f"its {name} is missing, or does not suit its format {stated}")


class Decoded(NamedTuple):
    """Some rows of a weight. The last axis of `levels` is a group."""

    levels: Tensor
    unit: Tensor
    origin: Tensor | None = None
    gaps: Tensor | None = None  # from each level to the next, if the levels lie on no grid


@dataclass(frozen=True)
class Format:
    name: str
    grid: Grid
    bits: int  # the significant bits of a value, which tell a finer format from a coarser one
    is_target: bool = False  # whether `write` can do without old parts
    companions: tuple[str, ...] = ()  # its parts beside the weight
    # Scales that are fitted to few values give less noise than the steps imply: this much of it.
    noise: float = 1.0
    may_be_padded: bool = False  # with rows and columns of zeros, which no header tells of
    rotation: int = 1  # The stored matrix is `rotate(weight, rotation)`.

    def recognise(self, header: WeightHeader) -> "Format | None":
        """This format with the weight's own settings, or None if the weight is in another."""
        raise NotImplementedError

    def decode(self, parts: Parts, shape: Shape, blocks: Iterable[slice]) -> Iterator[Decoded]:
        """Each of these blocks of rows, of the matrix with this shape."""
        raise NotImplementedError

    def write(self, total: Sum, old: Parts | None) -> Parts:
        """The parts that hold a weight plus a change. `old` are those that held the weight."""
        raise NotImplementedError

    def outline(self, shape: Shape) -> Outline:
        """The types and shapes of the parts of a new weight."""
        raise NotImplementedError

    def for_shape(self, shape: Shape) -> "Format | None":
        """The format for a new matrix of this shape, or None if it cannot have this one."""
        return self

    def settings(self) -> Mapping[str, Any]:
        """What ComfyUI must be told about a new weight."""
        return {}

    def weight_shape(self, stored: Shape) -> Shape:
        """The true shape of a weight, from that of its stored tensor."""
        return stored

    def matrix_shape(self, shape: Shape) -> Shape:
        """The weight as a matrix whose rows hold whole groups."""
        return shape[0], math.prod(shape[1:])

    @property
    def is_writable(self) -> bool:
        return True

    def read(self, parts: Parts, shape: Shape) -> Tensor:
        """The stored matrix in float32. It is still rotated."""
        matrix, blocks = self._empty(parts, shape)
        for rows, decoded in zip(blocks, self.decode(parts, matrix.shape, blocks), strict=True):
            values_of(*decoded[:3], out=matrix[rows].view_as(decoded.levels))
        return matrix

    def steps(self, parts: Parts, shape: Shape) -> Tensor:
        """For each value of the weight, the distance between those that it could have had."""
        matrix, blocks = self._empty(parts, shape)
        for rows, decoded in zip(blocks, self.decode(parts, matrix.shape, blocks), strict=True):
            gaps = self.grid.steps(decoded.levels) if decoded.gaps is None else decoded.gaps
            steps = (gaps * decoded.unit.abs()).expand_as(decoded.levels)
            if self.rotation > 1:  # Rotating shares the noise out evenly.
                groups = steps.reshape(-1, self.rotation)
                steps = groups.square().mean(1, keepdim=True).sqrt().expand_as(groups)
            matrix[rows] = steps.reshape(-1, matrix.shape[1])
        return matrix.view(shape)

    def _empty(self, parts: Parts, shape: Shape) -> tuple[Tensor, list[slice]]:
        matrix = empty_matrix(parts["weight"], self.matrix_shape(shape), torch.float32)
        return matrix, [*row_blocks(matrix)]


def settings_tensor(settings: Mapping[str, Any]) -> Tensor:
    return torch.tensor([*json.dumps(settings).encode()], dtype=torch.uint8)


def stated_rotation(header: WeightHeader, width: int) -> int:
    """The size of the groups in which ComfyUI says that a matrix of this width is rotated."""
    group = header.settings.get("convrot_groupsize", 256)
    if group not in [4**n for n in range(7)] or len(header.shape) != 2 or width % group:
        raise LoraError(f"it cannot have been rotated in groups of {group}")
    return int(group)


def rotate(matrix: Tensor, group: int) -> Tensor:
    """In place, each `group` of columns times a regular Hadamard matrix, which is its own inverse.

    ComfyUI's integers may be stored so (ConvRot, arXiv 2512.03673), which spreads outliers out.
    """
    if group == 1:
        return matrix
    four = 0.5 - torch.eye(4, dtype=torch.float32, device=matrix.device).flip(0).contiguous()
    hadamard = reduce(torch.kron, [four] * round(math.log(group, 4)))
    for rows in row_blocks(groups := matrix.view(-1, group)):
        groups[rows] = product(groups[rows], hadamard)
    return matrix
