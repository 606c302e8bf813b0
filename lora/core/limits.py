"""The limits that say how much of each layer to keep, and what its result is rounded to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .errors import LoraError

if TYPE_CHECKING:
    import torch

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Singular values are float32, so an `energy` that is met exactly may seem missed by this much.
_SLACK = 1e-5
_NAMES = "rank", "energy", "max_error", "size_mb", "max_effect_error"


@dataclass(frozen=True)
class Limits:
    """At most one limit other than `rank`, which is then a cap."""

    rank: int | None = None
    energy: float | None = None
    max_error: float | None = None
    size_mb: float | None = None
    max_effect_error: float | None = None  # for a calibrated LoRA
    dtype: torch.dtype | None = None  # The result is rounded to this, and the error includes that.
    # Whether the result is rounded even without a `dtype`, to the one that it will be saved as.
    always_round: bool = False

    def __post_init__(self) -> None:
        if len(others := [name for name in self.given() if name != "rank"]) > 1:
            raise LoraError(f"give only one of {' and '.join(others)}; rank may stand beside it")
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise LoraError(f"rank must be a whole number from 1 up, not {self.rank}")
        if self.energy is not None and not 0 < self.energy <= 1:
            raise LoraError(f"energy must be above 0 and at most 1, not {self.energy}")
        if self.error_limit is not None and not 0 <= self.error_limit < 1:
            raise LoraError(f"{others[0]} must be from 0 to below 1, not {self.error_limit}")
        if self.size_mb is not None and not 0 < self.size_mb < math.inf:
            raise LoraError(f"size_mb must be a finite number above 0, not {self.size_mb}")

    def given(self) -> dict[str, float]:
        """The limits that are set, as plain numbers for a recipe."""
        values = {name: getattr(self, name) for name in _NAMES}
        return {name: np.asarray(x).item() for name, x in values.items() if x is not None}

    def for_file(self, dtype: torch.dtype | None = None) -> Limits:
        """These limits for a result that will be saved, as `dtype` or else in its own dtype.

        The result is rounded at once, so its reported error is the error of the file.
        """
        return replace(self, dtype=dtype, always_round=True)

    @property
    def rounds(self) -> bool:
        """Whether the result is rounded. If not, it stays in float32."""
        return self.always_round or self.dtype is not None

    def required(self) -> Limits:
        """These limits, for a job that cannot do without one."""
        if not self.given():
            raise LoraError("give a limit: rank, energy, max_error or size_mb")
        return self

    @property
    def shares_budget(self) -> bool:
        """Whether all layers share one budget, so that `allocate` must choose their ranks."""
        return self.error_limit is not None or self.size_mb is not None

    @property
    def error_limit(self) -> float | None:
        """The limit on the error or the effect error, which must hold for the saved file."""
        return self.max_error if self.max_effect_error is None else self.max_effect_error

    def ranks(self, lost: Floats) -> Ints:
        """Each layer's rank under the limits `rank` and `energy`, given the table from `losses`.

        Components of zero are dropped, but a layer that is all zero keeps a rank of 1.
        """
        share = 0.0 if self.energy is None else (1 - self.energy) * (1 + _SLACK)
        allowed = np.maximum(share * lost[:, :1], lost[:, -1:])
        return np.maximum((lost[:, : self.rank] > allowed).sum(1), 1)


def padded_spectra(spectra: Sequence[Sequence[float] | Floats]) -> Floats:
    """A row of singular values for each layer, padded with zeros."""
    rows = np.zeros((len(spectra), max(map(len, spectra), default=1)))
    for row, values in zip(rows, spectra, strict=True):
        row[: len(values)] = values
    return rows


def losses(spectra: Floats, rest: Floats | None = None) -> Floats:
    """A table whose entry [i, k] is the Σs² that layer i loses at rank k. Column 0 has all of it.

    `spectra` is (layers, width), padded with zeros. `rest` is the energy of any further components.
    """
    lost = np.zeros((len(spectra), spectra.shape[1] + 1))
    np.square(spectra)[:, ::-1].cumsum(1, out=lost[:, -2::-1])
    return lost if rest is None else lost + rest[:, None]


def relative(lost: Floats | float, whole: Floats | float) -> Floats:
    """The error √(lost / whole) of two energies; 0 where there was nothing to lose."""
    return np.sqrt(lost / np.where(np.greater(whole, 0), whole, np.inf))
