"""What each possible rank would cost each layer of a file, in bytes and in lost energy.

Energy is the squared Frobenius norm, Σs². `rank_allocation.py` chooses ranks from these tables.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from ..core.layers import Layer, LowRank, Outline, factors, is_stored_as
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import SizePoint
from ..core.value import Lora
from ..families.family import family_of
from ..files.encoding import size_model

# This stands in place of a rank for a LoHa, LoKr, LoCon or dense layer that stays as it is. It is
# also the index of that choice in a budget's tables.
UNCHANGED = -1

# Rounding both factors costs about this many times a dtype's epsilon, as a relative error.
_EXPECTED_ROUNDING = 0.31
# A second attempt keeps other components, whose rounding may cost this many times as much energy.
_ROUNDING_MARGIN = 1.04


class Allocation(NamedTuple):
    """A rank for each layer, and the file that those ranks give."""

    ranks: Ints  # 0 drops a layer
    bytes: int
    error: float  # without rounding
    feasible: bool = True  # False if `max_error` seems out of reach; this is then the nearest
    effect_error: float | None = None  # under a calibration

    def point(self) -> SizePoint:
        point: SizePoint = {"bytes": self.bytes, "error": self.error}
        if self.effect_error is not None:
            point["effect_error"] = self.effect_error
        return point


class Kinds(NamedTuple):
    """For each layer, its rank, and the rank from which its own kind is smaller than factors."""

    ranks: Ints
    break_even: Floats  # infinite for a layer that already is plain factors

    @classmethod
    def of(cls, layers: Collection[Layer | Outline]) -> "Kinds":
        break_even = [
            math.inf
            if isinstance(layer, LowRank | Outline)
            else sum(map(torch.numel, factors(layer))) / sum(layer.shape)
            for layer in layers
        ]
        return cls(np.array([layer.rank for layer in layers], np.int64), np.array(break_even))

    def may_stay(self, cap: int | None) -> np.ndarray:
        """The layers that may stay unchanged: within the cap, or no larger than factors at it."""
        within = cap is None or np.minimum(self.ranks, self.break_even) <= cap
        return np.isfinite(self.break_even) & within

    def unchanged_where_smaller(self, ranks: Ints) -> Ints:
        """These ranks, with `UNCHANGED` where plain factors would be no smaller than the layer."""
        return np.where(ranks >= self.break_even, UNCHANGED, ranks)


def expected_rounding(dtype: torch.dtype) -> float:
    """The typical relative error of saving plain factors in this dtype."""
    return 0.0 if dtype.itemsize >= 4 else _EXPECTED_ROUNDING * torch.finfo(dtype).eps


class RoundingCosts(NamedTuple):
    """The energy that rounding costs, as (layers, 2): for plain factors, and for `UNCHANGED`."""

    expected: Floats  # from the dtype alone
    measured: Floats  # the most in any attempt so far

    @classmethod
    def of(
        cls, layers: Collection[Layer | Outline], energies: Floats, dtype: torch.dtype
    ) -> "RoundingCosts":
        needs_rounding = [
            not (isinstance(x, LowRank | Outline) or is_stored_as(x, dtype)) for x in layers
        ]
        rounded = np.column_stack([energies, energies * needs_rounding])
        return cls(expected_rounding(dtype) ** 2 * rounded, np.zeros((len(layers), 2)))

    def having_measured(self, costs: Floats, unchanged: np.ndarray) -> "RoundingCosts":
        """With the costs of one more attempt, in which the `unchanged` layers kept their kind."""
        measured = costs[:, None] * np.column_stack([~unchanged, unchanged])
        return self._replace(measured=np.maximum(self.measured, measured))

    def cautious(self) -> Floats:
        """The costs that the next attempt should leave room for."""
        return np.maximum(self.expected, _ROUNDING_MARGIN * self.measured)


@dataclass(frozen=True)
class Budget:
    """Tables with a row for each layer, a column for each rank, and a last one for `UNCHANGED`."""

    name: str  # of the LoRA, for messages
    dtype: torch.dtype
    kinds: Kinds
    required: Ints  # 1 for the layers that may never be dropped
    least_ranks: Ints  # what loaders need, which is given up only if a size leaves no room for it
    fixed_bytes: int  # of the file, whatever the ranks
    bytes: Floats
    lost: Floats  # the energy that truncation loses
    rounding: RoundingCosts
    effect: Floats | None = None  # under a calibration: like `lost`, the squared effect

    @classmethod
    def of(
        cls,
        template: Lora,
        step: Mapping[str, object],
        layers: Mapping[str, Layer | Outline],
        spectra: Floats,
        rest: Floats | None = None,
        dtype: torch.dtype | None = None,
        effects: Floats | None = None,
    ) -> "Budget":
        """For the file of `template` with these layers, and with `step` added to its recipe.

        `spectra` and `rest` are as for `losses`, in the order of `layers`. Under a calibration,
        `effects` has the effect of each component of `spectra`.
        """
        model = size_model(template, layers=layers, step=step, dtype=dtype)
        dtype, lost = dtype or template.dtype, losses(spectra, rest)
        # A DoRA's magnitude acts even where its factors are zero, and a carried tensor such as
        # `reshape_weight` acts only with its layer.
        carrying = {name.rpartition(".")[0] for name in template.carried}
        required = [x.magnitude is not None or name in carrying for name, x in layers.items()]

        needed = family_of(template).needed_by_nunchaku(layers)
        if not needed.keys() <= layers.keys():
            needed = {}  # Nunchaku cannot load the input either.

        overhead = np.array([model.overhead[name] for name in layers], float)
        component = np.array([model.per_component[name] for name in layers], float)
        sizes = overhead[:, None] + component[:, None] * np.arange(lost.shape[1])
        sizes[:, 0] = 0
        return cls(
            template.name,
            dtype,
            Kinds.of(layers.values()),
            np.array(required, np.int64),
            np.maximum(required, [name in needed for name in layers]).astype(np.int64),
            model.fixed,
            np.column_stack([sizes, [model.as_it_is.get(name, 0) for name in layers]]),
            np.column_stack([lost, np.zeros(len(layers))]),
            RoundingCosts.of(layers.values(), lost[:, 0], dtype),
            None if effects is None else np.column_stack([losses(effects), np.zeros(len(layers))]),
        )

    @property
    def lost_by_rank(self) -> Floats:
        """`lost` without its last column, as `losses` gives it."""
        return self.lost[:, :UNCHANGED]

    @property
    def energy(self) -> float:
        return float(self.lost[:, 0].sum())

    def barred(self, cap: int | None) -> Floats:
        """A table that is infinite for each choice that this cap rules out, and otherwise zero."""
        ranks, most = np.arange(self.lost.shape[1]), Limits(cap).ranks(self.lost_by_rank)
        allowed = (self.least_ranks[:, None] <= ranks) & (ranks <= most[:, None])
        allowed[:, UNCHANGED] = self.kinds.may_stay(cap)
        return np.where(allowed, 0, np.inf)

    def by_effect(self) -> "Budget":
        """The budget that ranks are chosen by: under a calibration, its energies are effects."""
        if self.effect is None:
            return self
        gains = relative(self.effect[:, :1], self.lost[:, :1]) ** 2
        rounding = RoundingCosts(*(gains * costs for costs in self.rounding))
        return replace(self, lost=self.effect, rounding=rounding, effect=None)

    def points(self, allocations: Ints) -> list[SizePoint]:
        """The size and the errors of each row of ranks."""
        chosen = np.arange(allocations.shape[1]), allocations
        columns = {
            "bytes": self.fixed_bytes + self.bytes[chosen].sum(1).astype(np.int64),
            "error": relative(self.lost[chosen].sum(1), self.energy),
        }
        if self.effect is not None:
            columns["effect_error"] = relative(self.effect[chosen].sum(1), self.effect[:, 0].sum())
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [cast(SizePoint, dict(zip(columns, row, strict=True))) for row in rows]

    def priced(self, ranks: Ints) -> Allocation:
        """The allocation that gives each layer this rank, or this column of the tables."""
        [point] = self.points(ranks[None])
        return Allocation(np.where(ranks == self.lost.shape[1] - 1, UNCHANGED, ranks), **point)

    def full_bytes(self) -> int:
        """The size of the file with every layer as it is."""
        return self.priced(np.where(self.kinds.may_stay(None), UNCHANGED, self.kinds.ranks)).bytes
