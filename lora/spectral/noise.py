"""The rounding noise that the difference of two stored weights contains.

The largest singular value of a matrix of independent noise is close to the length of its longest
row plus that of its longest column (Bandeira and van Handel, arXiv 1408.6185).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.bake.reference import Grid, as_float32
from ..core.limits import Floats

_SAMPLE_SIDE = 64  # about this many rows and columns of a weight make a sample
_HALF_BITS = 11  # The rounding of anything finer than fp16 does not count.
_SPARE = 1.02  # the largest singular value varies a little from one matrix to the next


class Noise(NamedTuple):
    """Of one quantised weight, against its unrounded twin."""

    floor: float  # no singular value of the noise is above this
    energy: float  # its expected squared norm

    @classmethod
    def of(cls, steps: Tensor) -> "Noise":
        """From the step of the grid at each value. It overwrites them."""
        variance = steps.reshape(len(steps) if steps.ndim else 1, -1).square_().div_(12)
        rows, columns = variance.sum(1), variance.sum(0)
        return cls(_SPARE * float(rows.max().sqrt() + columns.max().sqrt()), float(rows.sum()))

    def plus(self, other: "Noise") -> "Noise":
        return Noise(math.hypot(self.floor, other.floor), self.energy + other.energy)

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


class RoundingSample(NamedTuple):
    """The same few entries of two weights. They stay on their device, so nothing waits for it."""

    old: Tensor
    new: Tensor
    bits: tuple[int, int]  # the significant bits of the two
    steps: Tensor | None  # of the grid at each new entry, if that weight is quantised

    @classmethod
    def of(
        cls, old: Tensor, new: Tensor, bits: tuple[int, int], steps: Tensor | None
    ) -> "RoundingSample":
        strides = (slice(None, None, max(size // _SAMPLE_SIDE, 1) | 1) for size in old.shape[:2])
        index = tuple(strides)
        steps = None if steps is None else steps.reshape(new.shape)[index].clone()
        return cls(old[index].clone(), new[index].clone(), bits, steps)

    def share_of_energy(self) -> float:
        """An estimate of the share of the difference's squared norm that is rounding."""
        # Only the tuned weight's rounding is certain. It may have been made from the rounded base.
        if self.bits[1] > min(self.bits[0], _HALF_BITS):
            return 0.0
        new = self.new.cpu()
        change = (new.double() - self.old.cpu().double()).flatten().numpy()
        if not (energy := float((change**2).sum())):
            return 0.0
        at_each = float_steps(new) if self.steps is None else self.steps.cpu().float()
        steps, counts = np.unique(at_each.numpy(), return_counts=True)  # Floats have only a few.
        squares = counts * steps.astype(np.float64) ** 2
        if self.bits[0] != self.bits[1]:  # The base's grid is much finer, so one rounding counts.
            return min(float(squares.sum()) / 12 / energy, 1.0)
        # On one grid, a change of the fraction f of a step moves an entry by a whole step with the
        # probability f, which adds f · (1 − f) squared steps. Its mean is at most 1/6. We take the
        # changes to be normal, and find the spread at which change and noise add up to the energy.
        # The mean size of such a change is √(2/π) spreads, and the noise peaks at 0.4 steps.
        spreads = math.sqrt(energy / len(change)) * np.linspace(0, 1, 17)
        fractions = np.minimum(spreads[:, None] / np.maximum(steps, 1e-30), 0.4)
        noise = (fractions * (math.sqrt(2 / math.pi) - fractions) * squares).sum(1)
        return float(np.interp(energy, noise + len(change) * spreads**2, noise)) / energy


def float_steps(weight: Tensor) -> Tensor:
    """The distance from each value to its neighbour in the weight's own dtype."""
    return Grid.of(torch.float32 if weight.itemsize > 4 else weight.dtype).steps(as_float32(weight))
