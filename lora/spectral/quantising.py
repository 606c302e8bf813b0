"""A weight plus a change, as a checkpoint stores it: as floats, with scales, or in GGUF's blocks.

Each function also returns the kernels' three sums: ‖change‖², ⟨miss, change⟩ and ‖miss‖².
A new scale is as near to the old as the new values allow. Another one would move every value off
its grid, and add the noise of a whole new rounding to the smallest change.
"""

import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ...kernels.bake import add_product
from ...kernels.bake.reference import Dither, Grid, add, rounded, row_blocks, sums
from ..core.layers import LowRank
from ..files.checkpoints import gguf_container
from ..files.checkpoints.quantised import Scales
from ..runtime.job import Job


class BlockType(NamedTuple):
    """32 values, each a whole number of steps from zero or from the block's least value."""

    bits: int
    from_least: bool


BLOCK_TYPES = {
    "Q4_0": BlockType(4, from_least=False),
    "Q4_1": BlockType(4, from_least=True),
    "Q5_0": BlockType(5, from_least=False),
    "Q5_1": BlockType(5, from_least=True),
    "Q8_0": BlockType(8, from_least=False),
}
# The gguf package writes these too, but only to the nearest value.
NEAREST_TYPES = ("TQ1_0", "TQ2_0", "MXFP4")
_BLOCK = 32


class Seed(NamedTuple):
    number: int
    key: str  # of the tensor

    def dither(self, matrix: Tensor, spread: float = 1.0) -> Dither:
        random = np.random.RandomState([self.number % 2**32, zlib.crc32(ascii(self.key).encode())])
        odd = (random.randint(-(2**31), 2**31, size, np.int32) | 1 for size in matrix.shape)
        rows, columns = (torch.from_numpy(x).to(matrix.device) for x in odd)
        return Dither(rows, columns, spread)


def as_floats(
    job: Job, weight: Tensor, change: Tensor | LowRank, dtype: torch.dtype, seed: Seed, exact: bool
) -> tuple[Tensor, Tensor]:
    """With `exact`, the weight is as it was stored, and its dtype tells how fine its grid is."""
    finer = torch.finfo(weight.dtype).eps / torch.finfo(dtype).eps
    dither = seed.dither(weight, min(1.0, finer) if exact else 1.0)
    if isinstance(change, Tensor):
        return add(weight, change.__getitem__, dtype, dither)
    fused = job.backend(1).name == "triton"
    return add_product(weight, change.up, change.down, dtype, dither, fused=fused)


def with_scales(
    weight: Tensor, change: Tensor, scale: Tensor, dtype: torch.dtype, seed: Seed
) -> tuple[Tensor, Tensor, Tensor]:
    """The stored values, the new `scale` and the sums. A scale grows only where it has to."""
    grid, dither, scales = Grid.of(dtype), seed.dither(weight), Scales.of(scale, weight, seed.key)
    height, width = scales.block
    peaks = torch.cat([_peaks((weight[x] + change[x]).abs_(), width) for x in row_blocks(weight)])
    needed = _peaks(peaks.T, height).T / grid.highest
    renewed = torch.maximum(scales.grid, needed).to(scale.dtype)
    scales = replace(scales, grid=renewed.float())

    out, total = torch.empty_like(weight, dtype=dtype), torch.zeros(3, dtype=torch.float64)
    for rows in row_blocks(weight):
        before, own, unit = weight[rows], change[rows], scales.at(rows)
        out[rows] = steps = _in_units(before + own, own, unit, grid, dither.part(rows))
        total += sums(before, steps * unit, own)
    return out, renewed.view(scale.shape), total


def in_blocks(weight: Tensor, change: Tensor, kind: str, seed: Seed) -> tuple[Tensor, Tensor]:
    """The bytes of a GGUF tensor of this type, and the sums."""
    if kind in NEAREST_TYPES:
        data = gguf_container.packed((weight + change).cpu(), kind)
        after = gguf_container.unpacked(data, kind).to(weight).view(weight.shape)
        parts = [sums(weight[x], after[x], change[x]) for x in row_blocks(weight)]
        return data, torch.stack(parts).sum(0)
    weight, change = weight.reshape(-1, _BLOCK), change.reshape(-1, _BLOCK)
    dither, parts, total = seed.dither(weight), [], torch.zeros(3, dtype=torch.float64)
    for rows in row_blocks(weight):
        data, after = _blocks(weight[rows], change[rows], BLOCK_TYPES[kind], dither.part(rows))
        parts.append(data)
        total += sums(weight[rows], after, change[rows])
    return torch.cat(parts), total


def _blocks(
    weight: Tensor, change: Tensor, kind: BlockType, dither: Dither
) -> tuple[Tensor, Tensor]:
    """The bytes of each row's block, and the values that they stand for."""
    exact, half = weight + change, 2 ** (kind.bits - 1)
    least, most = exact.aminmax(dim=1, keepdim=True)
    if kind.from_least:
        grid, fields = Grid.integers(0, 2 * half - 1), [(most - least) / (2 * half - 1), least]
    elif kind.bits == 8:
        grid, fields = Grid.of(torch.int8), [torch.maximum(most, -least) / (half - 1)]
    else:  # there is one more step below zero than above, and the step's sign turns it to use
        far, near = torch.maximum(most, -least), torch.minimum(most, -least)
        step = torch.maximum(far / half, near / (half - 1))
        grid, fields = Grid.integers(-half, half - 1), [torch.where(most > -least, -step, step)]
    head = torch.cat(fields, 1).half()
    unit, origin = head[:, :1].float(), head[:, 1:].float() if kind.from_least else 0.0
    steps = _in_units(exact - origin, change, unit, grid, dither)
    if kind.bits == 8:
        body = [steps.to(torch.int8).view(torch.uint8)]
    else:  # a byte has the low bits of values j and j + 16; any fifth bits come before them all
        codes = (steps - grid.lowest).to(torch.uint8)
        body = [codes[:, :16] & 15 | codes[:, 16:] << 4]
        if kind.bits == 5:
            places = torch.arange(8, dtype=torch.uint8, device=codes.device)
            body.insert(0, ((codes >> 4).view(-1, 4, 8) << places).sum(2, dtype=torch.uint8))
    return torch.cat([head.view(torch.uint8), *body], 1), steps * unit + origin


def _in_units(exact: Tensor, change: Tensor, unit: Tensor, grid: Grid, dither: Dither) -> Tensor:
    unit = torch.where(unit == 0, 1, unit)  # the scale of values that are all zero
    return rounded(exact / unit, change / unit, grid, dither)


def _peaks(matrix: Tensor, count: int) -> Tensor:
    """The largest of each `count` columns."""
    if count >= matrix.shape[1]:
        return matrix.amax(1, keepdim=True)
    return max_pool1d(matrix, count, ceil_mode=True)
