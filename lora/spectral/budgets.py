"""What each choice of rank costs each layer of a file, in bytes and in energy.

`allocation.py` chooses from these tables, and `curves.py` draws on them for reports.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from ..core.layers import Layer, LowRank, Outline, factors
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import SizePoint
from ..core.value import Lora
from ..families.companions import companions
from ..families.stems import family_of
from ..files import size_model
from .rounding_costs import RoundingCosts

# In place of a rank: the layer keeps its own kind, which loses nothing and is smaller than plain
# factors would be. It also indexes that choice in a budget's tables.
AS_IT_IS = -1


class Plan(NamedTuple):
    ranks: Ints  # 0 drops a layer
    bytes: int
    error: float  # without rounding
    feasible: bool = True  # False if `max_error` seems out of reach: this is then the nearest
    effect_error: float | None = None  # under a calibration

    def point(self) -> SizePoint:
        point: SizePoint = {"bytes": self.bytes, "error": self.error}
        if self.effect_error is not None:
            point["effect_error"] = self.effect_error
        return point


class Kinds(NamedTuple):
    """Which layers may stay a LoHa, LoKr, LoCon or dense change, and from what rank that pays."""

    ranks: Ints
    break_even: Floats  # the rank at which plain factors are as large; infinite for plain factors

    @classmethod
    def of(cls, layers: Collection[Layer | Outline]) -> "Kinds":
        break_even = [
            math.inf
            if isinstance(layer, LowRank | Outline)
            else sum(map(torch.numel, factors(layer))) / sum(layer.shape)
            for layer in layers
        ]
        return cls(np.array([layer.rank for layer in layers], np.int64), np.array(break_even))

    def within(self, cap: int | Ints | None) -> np.ndarray:
        """The layers that have a kind of their own, and may keep it under this cap."""
        return np.isfinite(self.break_even) & (cap is None or self.ranks <= cap)

    def prefer(self, ranks: Ints, cap: int | Ints | None) -> Ints:
        """The ranks, with `AS_IT_IS` where a layer's own kind is no larger than they are."""
        return np.where(self.within(cap) & (ranks >= self.break_even), AS_IT_IS, ranks)


@dataclass(frozen=True)
class Budget:
    """Tables with a row for each layer, a column for each rank, and a last one for `AS_IT_IS`."""

    name: str  # of the LoRA, for messages
    dtype: torch.dtype
    kinds: Kinds
    required: np.ndarray  # the layers that may not be dropped
    companions: Ints  # (pairs, 2): a loader that gets the first layer needs the second too
    fixed_bytes: int  # of the file, whatever the ranks
    bytes: Floats
    lost: Floats  # the energy that is cut off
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

        rows = {name: row for row, name in enumerate(layers)}
        needs = companions(layers, family_of(template.spelling))

        overhead = np.array([model.overhead[name] for name in layers], float)
        component = np.array([model.per_component[name] for name in layers], float)
        sizes = overhead[:, None] + component[:, None] * np.arange(lost.shape[1])
        sizes[:, 0] = 0
        return cls(
            template.name,
            dtype,
            Kinds.of(layers.values()),
            np.array(required, bool),
            np.array([[rows[x] for x in pair] for pair in needs], np.int64).reshape(-1, 2),
            model.fixed,
            np.column_stack([sizes, [model.as_it_is.get(name, 0) for name in layers]]),
            np.column_stack([lost, np.zeros(len(layers))]),
            RoundingCosts.of(layers.values(), lost[:, 0], dtype),
            None if effects is None else np.column_stack([losses(effects), np.zeros(len(layers))]),
        )

    @property
    def lost_by_rank(self) -> Floats:
        """`lost` without its last column, as `losses` gives it."""
        return self.lost[:, :AS_IT_IS]

    @property
    def energy(self) -> float:
        return float(self.lost[:, 0].sum())

    def barred(self, cap: int | None) -> Floats:
        """A table that is infinite for the choices that are not open under this cap, else zero."""
        open_ = np.arange(self.lost.shape[1]) <= Limits(cap).ranks(self.lost_by_rank)[:, None]
        open_[:, 0], open_[:, AS_IT_IS] = ~self.required, self.kinds.within(cap)
        return np.where(open_, 0, np.inf)

    def by_effect(self) -> "Budget":
        """The budget that ranks are chosen by: under a calibration, its energies are effects."""
        if self.effect is None:
            return self
        gains = relative(self.effect[:, :1], self.lost[:, :1]) ** 2
        return replace(self, lost=self.effect, rounding=self.rounding.scaled(gains), effect=None)

    def points(self, plans: Ints) -> list[SizePoint]:
        """The size and the errors of each row of ranks."""
        chosen = np.arange(plans.shape[1]), plans
        columns = {
            "bytes": self.fixed_bytes + self.bytes[chosen].sum(1).astype(np.int64),
            "error": relative(self.lost[chosen].sum(1), self.energy),
        }
        if self.effect is not None:
            columns["effect_error"] = relative(self.effect[chosen].sum(1), self.effect[:, 0].sum())
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [cast(SizePoint, dict(zip(columns, row, strict=True))) for row in rows]

    def priced(self, ranks: Ints) -> Plan:
        """The plan that gives each layer this rank, or this column of the tables."""
        [point] = self.points(ranks[None])
        return Plan(np.where(ranks == self.lost.shape[1] - 1, AS_IT_IS, ranks), **point)

    def uncut_bytes(self) -> int:
        return self.priced(np.where(self.kinds.within(None), AS_IT_IS, self.kinds.ranks)).bytes
