"""A weight plus a change, as a checkpoint stores it: as floats, or in a quantised format.

Each function also returns four sums. They are the kernels' ‖change‖², ⟨miss, change⟩ and ‖miss‖²,
and the energy of the noise that one rounding to this format gives to any weight like this one.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.bake import add_product
from ...kernels.bake.reference import Dither, Grid, add, empty_matrix, product_rows, total_of
from ...kernels.runtime.precision import precise
from ..core.layers import LowRank
from ..files.checkpoints.formats.format import Format, Parts, rotate
from ..files.checkpoints.formats.rounding import Sum
from ..runtime.job import Job

_SAMPLE_STRIDE = 251  # A prime, so that a sample meets all columns.
_MOST_UNSAMPLED = 2**18  # values


class Seed(NamedTuple):
    number: int
    key: str  # of the tensor

    def dither(self, matrix: Tensor, spread: float = 1.0) -> Dither:
        random = np.random.RandomState([self.number % 2**32, zlib.crc32(ascii(self.key).encode())])
        odd = (random.randint(-(2**31), 2**31, size, np.int32) | 1 for size in matrix.shape)
        rows, columns = (torch.from_numpy(x).to(matrix.device) for x in odd)
        return Dither(rows, columns, spread)


def as_floats(
    job: Job,
    weight: Tensor,
    change: Tensor | LowRank,
    dtype: torch.dtype,
    seed: Seed,
    as_stored: bool,
) -> tuple[Tensor, Tensor]:
    """The result takes the weight's memory, if it has the same dtype.

    With `as_stored`, the weight's dtype tells how fine its grid is. Otherwise that is not known.
    """
    finer = torch.finfo(weight.dtype).eps / torch.finfo(dtype).eps
    dither = seed.dither(weight, min(1.0, finer) if as_stored else 1.0)
    out = weight if weight.dtype == dtype else empty_matrix(weight, weight.shape, dtype)
    if isinstance(change, Tensor):
        sums = add(weight, change.__getitem__, out, dither)
    else:
        fused = change.rank > 0 and job.backend(1).name == "triton"
        sums = add_product(weight, change.up, change.down, out, dither, fused=fused)
    sample = out.flatten()[:: _SAMPLE_STRIDE if out.numel() > _MOST_UNSAMPLED else 1]
    variance = precise(Grid.of(dtype).steps(sample.float())).square().mean().cpu() / 12
    return out, torch.cat([sums, variance[None] * out.numel()])


def in_format(
    weight: Tensor,
    change: Tensor | LowRank,
    kind: Format,
    seed: Seed,
    old: Parts | None,
    old_kind: Format | torch.dtype,
) -> tuple[Parts, Tensor]:
    """The weight has the format's matrix shape and rotation. The change gets them, in place.

    `old` are the parts from which the weight was read, if it is in this format already.
    """
    if isinstance(change, LowRank) and change.shape == weight.shape:
        change_of = product_rows(change.up, rotate(change.down, kind.rotation))
    else:
        dense = change.dense() if isinstance(change, LowRank) else change
        change_of = rotate(dense.reshape(weight.shape), kind.rotation).__getitem__
    second = seed._replace(key=f"scales of {seed.key}").dither(weight)
    total = Sum(weight, change_of, seed.dither(weight, _spread(old_kind, kind)), second)
    parts, sums = kind.write(total, old), total_of(total.totals)
    sums[3] *= kind.noise**2
    return parts, sums


def significant_bits(kind: Format | torch.dtype) -> int:
    return kind.bits if isinstance(kind, Format) else 1 - round(math.log2(torch.finfo(kind).eps))


def _spread(old: Format | torch.dtype, new: Format) -> float:
    """How far the rounding thresholds must vary at random, in steps of the new format.

    Rounding to nearest loses a small change only if the old values lie on the new grid. That can
    happen when the old format is no finer than the new one, so it needs a whole step. A finer float
    divides each step of a coarser float evenly, and needs one of its own steps. All else needs 0.
    """
    finer = significant_bits(old) - new.bits
    if finer <= 0 and (isinstance(old, Format) or old.itemsize == 1):
        return 1.0
    return 2.0**-finer if new.grid.epsilon else 0.0
