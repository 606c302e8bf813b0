"""The energy that rounding will cost each layer, which a limit on the error must leave room for."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from ..core.layers import Layer, LowRank, Outline, is_stored_as
from ..core.limits import Floats

# Rounding both factors costs about this many of a dtype's eps, in relative error.
_EXPECTED_ROUNDING = 0.31
# A second plan keeps other components, whose rounding may cost this much more energy.
_SPARE = 1.04


def expected_rounding(dtype: torch.dtype) -> float:
    """The relative error of saving plain factors as this."""
    return 0.0 if dtype.itemsize >= 4 else _EXPECTED_ROUNDING * torch.finfo(dtype).eps


class RoundingCosts(NamedTuple):
    """Both tables are (layers, 2): for a layer as plain factors, and in its own kind."""

    expected: Floats  # from the dtype alone
    measured: Floats  # the most in any cut so far

    @classmethod
    def of(
        cls, layers: Collection[Layer | Outline], energies: Floats, dtype: torch.dtype
    ) -> "RoundingCosts":
        """Before any cut, for layers with these energies that are to be saved as `dtype`."""
        own_kind_rounds = [
            not (isinstance(x, LowRank | Outline) or is_stored_as(x, dtype)) for x in layers
        ]
        rounded = np.column_stack([energies, energies * own_kind_rounds])
        return cls(expected_rounding(dtype) ** 2 * rounded, np.zeros((len(layers), 2)))

    def having_measured(self, costs: Floats, in_own_kind: np.ndarray) -> "RoundingCosts":
        """With each layer's cost in a cut, which left some of them in their own kind."""
        measured = costs[:, None] * np.column_stack([~in_own_kind, in_own_kind])
        return self._replace(measured=np.maximum(self.measured, measured))

    def scaled(self, gains: Floats) -> "RoundingCosts":
        """With each layer's costs times its gain, which is (layers, 1)."""
        return RoundingCosts(gains * self.expected, gains * self.measured)

    def cautious(self) -> Floats:
        """What the next plan should count on."""
        return np.maximum(self.expected, _SPARE * self.measured)
