"""The rounding noise of a weight in fp8, which a difference from its unrounded twin contains.

The largest singular value of a matrix of independent noise is close to the length of its longest
row plus that of its longest column (Bandeira and van Handel, arXiv 1408.6185).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.limits import Floats

_SPARE = 1.02  # the largest singular value varies a little from one matrix to the next


class Noise(NamedTuple):
    floor: float  # no singular value of the noise is above this
    energy: float  # its expected squared norm

    @classmethod
    def of(cls, weight: Tensor) -> "Noise":
        """Of a weight in fp8, or of one that was in e4m3 before its scale was applied."""
        scaled = weight.dtype.itemsize > 1
        kind = torch.finfo(torch.float8_e4m3fn if scaled else weight.dtype)
        size = weight.float().abs().reshape(len(weight) if weight.ndim else 1, -1)
        # The step between neighbours is eps times the power of two below, which a scale hides.
        below = size.mul_(0.735) if scaled else size.clamp_(min=kind.tiny).log2_().floor_().exp2_()
        variance = below.mul_(kind.eps).square_().div_(12)
        rows, columns = variance.sum(1), variance.sum(0)
        return cls(_SPARE * float(rows.max().sqrt() + columns.max().sqrt()), float(rows.sum()))

    def explains(self, energy: float) -> bool:
        """Whether a difference with this squared norm looks like the noise alone."""
        return self.energy / 3 < energy < 2 * self.energy

    def above(self, s: Floats, rest: float) -> tuple[int, float] | None:
        """How many of a difference's leading components are no noise, and the energy of any more.

        None if it has too little under the floor for the noise to be in it, as when the tuned
        model was made from the rounded one.
        """
        count = int((s > self.floor).sum())
        if rest + float((s[count:] ** 2).sum()) < self.energy / 2:
            return None
        return count, 0.0 if count < len(s) else max(rest - self.energy, self.floor**2)
