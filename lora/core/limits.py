"""How much of a spectrum to keep."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from .errors import LoraError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Singular values are float32, so a share that is met on paper may be missed by this much.
_SLACK = 1e-5


@dataclass(frozen=True)
class Limits:
    """At most one limit other than `rank`, which is then a cap."""

    rank: int | None = None
    energy: float | None = None
    max_error: float | None = None
    size_mb: float | None = None
    max_effect_error: float | None = None  # for a calibrated LoRA

    def __post_init__(self) -> None:
        if self.max_effect_error is not None:
            if len(self.given().keys() - {"rank"}) > 1:
                raise LoraError("beside max_effect_error, give no other limit than rank")
            if not 0 <= self.max_effect_error < 1:
                raise LoraError(
                    f"max_effect_error must be from 0 to below 1, not {self.max_effect_error}"
                )
        if len(self.given().keys() - {"rank"}) > 1:
            raise LoraError("give only one of energy, max_error and size_mb")
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise LoraError(f"rank must be a whole number from 1 up, not {self.rank}")
        if self.energy is not None and not 0 < self.energy <= 1:
            raise LoraError(f"energy must be above 0 and at most 1, not {self.energy}")
        if self.max_error is not None and not 0 <= self.max_error < 1:
            raise LoraError(f"max_error must be from 0 to below 1, not {self.max_error}")
        if self.size_mb is not None and not 0 < self.size_mb < math.inf:
            raise LoraError(f"size_mb must be a finite number above 0, not {self.size_mb}")

    def given(self) -> dict[str, float]:
        """The limits that are set, as plain numbers for a recipe."""
        return {name: np.asarray(x).item() for name, x in vars(self).items() if x is not None}

    def required(self) -> "Limits":
        """These limits, for a job that cannot do without one."""
        if not self.given():
            raise LoraError("give a limit: rank, energy, max_error or size_mb")
        return self

    @property
    def shared(self) -> bool:
        """Whether all layers draw on one budget, which `allocation.allocate` shares out."""
        return self.promised is not None or self.size_mb is not None

    @property
    def promised(self) -> float | None:
        """The most error of either kind, which must hold for the saved file."""
        return self.max_error if self.max_effect_error is None else self.max_effect_error

    def ranks(self, lost: Floats) -> Ints:
        """Each layer's rank under `rank` and `energy`, from its `losses`.

        Null components go, but no layer does: one that is all zero keeps a rank of 1.
        """
        share = 0.0 if self.energy is None else (1 - self.energy) * (1 + _SLACK)
        allowed = np.maximum(share * lost[:, :1], lost[:, -1:])
        return np.maximum((lost[:, : self.rank] > allowed).sum(1), 1)


def losses(spectra: Floats, rest: Floats | None = None) -> Floats:
    """[i, k] is the Σs² that layer i loses at rank k, so [i, 0] is all that it has.

    `spectra` is (layers, width), padded with zeros. `rest` is energy that lies beyond it.
    """
    lost = np.zeros((len(spectra), spectra.shape[1] + 1))
    np.square(spectra)[:, ::-1].cumsum(1, out=lost[:, -2::-1])
    return lost if rest is None else lost + rest[:, None]


def relative(lost: Floats | float, whole: Floats | float) -> Floats:
    """The error √(lost / whole) of two energies; 0 where there was nothing to lose."""
    return np.sqrt(lost / np.where(np.greater(whole, 0), whole, np.inf))
