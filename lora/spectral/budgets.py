"""Sharing one size or one error among all layers of a file."""

import math
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch

from ..core.errors import LoraError
from ..core.layers import Layer, LowRank, Outline, factors, is_stored_as
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import RankPoint, SizePoint
from ..core.value import Lora
from ..families.companions import companions
from ..families.stems import family_of
from ..files import size_model
from . import knapsack

# In place of a rank: the layer keeps its own kind, which loses nothing and is smaller than plain
# factors would be. It also indexes that choice in a budget's tables.
AS_IT_IS = -1

# Rounding both factors costs about this many of a dtype's eps, in relative error.
_EXPECTED_ROUNDING = 0.31
# A second plan keeps other components, whose rounding may cost this much more energy.
_ROUNDING_SPARE = 1.04
# The error of a plan is known to float32 precision, so it aims this much below its limit.
_MARGIN = 1e-5
_CURVE_POINTS = 200
_EACH_RANK = 256


def expected_rounding(dtype: torch.dtype) -> float:
    """The relative error of saving plain factors as this."""
    return 0.0 if dtype.itemsize >= 4 else _EXPECTED_ROUNDING * torch.finfo(dtype).eps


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
        return np.isfinite(self.break_even) & (cap is None or self.ranks <= cap)

    def prefer(self, ranks: Ints, cap: int | Ints | None) -> Ints:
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
    # (layers, 2): the energy that rounding costs a layer as plain factors, and as it is.
    expected_rounding: Floats
    measured_rounding: Floats  # the most in any cut so far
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
        share = expected_rounding(dtype) ** 2
        own_kind_rounds = [
            not (isinstance(x, LowRank | Outline) or is_stored_as(x, dtype))
            for x in layers.values()
        ]
        return cls(
            template.name,
            dtype,
            Kinds.of(layers.values()),
            np.array(required, bool),
            np.array([[rows[x] for x in pair] for pair in needs], np.int64).reshape(-1, 2),
            model.fixed,
            np.column_stack([sizes, [model.as_it_is.get(name, 0) for name in layers]]),
            np.column_stack([lost, np.zeros(len(layers))]),
            share * np.column_stack([lost[:, 0], lost[:, 0] * own_kind_rounds]),
            np.zeros((len(layers), 2)),
            None if effects is None else np.column_stack([losses(effects), np.zeros(len(layers))]),
        )

    def having_measured(self, plan: Plan, rounding: Floats) -> "Budget":
        """The budget that knows the rounding that each layer had under this plan."""
        as_it_is = plan.ranks == AS_IT_IS
        measured = rounding[:, None] * np.column_stack([~as_it_is, as_it_is])
        return replace(self, measured_rounding=np.maximum(self.measured_rounding, measured))

    def plan(self, limits: Limits) -> Plan:
        """The ranks under any limits. Given room, a layer is kept only with those it needs."""
        if self.effect is not None and limits.max_error is None:
            as_error = replace(limits, max_error=limits.max_effect_error, max_effect_error=None)
            plan = self._by_effect().plan(as_error)
            return self.priced(plan.ranks)._replace(feasible=plan.feasible)
        plan = self._plan(limits)
        kept, needed = self.companions.T
        missed = needed[(plan.ranks[kept] != 0) & (plan.ranks[needed] == 0)]
        missed = missed[~self.required[missed] & (self.lost[missed, 0] > 0)]
        if len(missed) and limits.shared:
            required = self.required.copy()
            required[missed] = True
            with suppress(LoraError):  # there is no room
                return replace(self, required=required).plan(limits)
        return plan

    def _by_effect(self) -> "Budget":
        """The budget that ranks are chosen by: under a calibration, its energies are effects."""
        if self.effect is None:
            return self
        gain = relative(self.effect[:, :1], self.lost[:, :1]) ** 2
        return replace(
            self,
            lost=self.effect,
            expected_rounding=gain * self.expected_rounding,
            measured_rounding=gain * self.measured_rounding,
            effect=None,
        )

    def _plan(self, limits: Limits) -> Plan:
        if limits.size_mb is not None:
            size = min(limits.size_mb * 1e6, sys.maxsize)
            return self._for_size(math.floor(round(size, 3)), limits.rank)
        if limits.max_error is not None:
            return self._for_error(limits.max_error, limits.rank)
        return self.priced(self.kinds.prefer(limits.ranks(self._losses), limits.rank))

    def uncut_bytes(self) -> int:
        return self.priced(np.where(self.kinds.within(None), AS_IT_IS, self.kinds.ranks)).bytes

    def uniform(self, limits: Limits) -> RankPoint | None:
        """What one rank for all layers does under this limit on the size or on an error."""
        points = self.rank_curve(limits.rank)
        if limits.size_mb is not None:
            return next((p for p in points[::-1] if p["bytes"] <= limits.size_mb * 1e6), None)
        if (most := limits.max_effect_error) is not None:
            return next((p for p in points if p["effect_error"] <= most), None)
        return next((p for p in points if p["error"] <= (limits.max_error or 0)), None)

    def rank_curve(self, cap: int | None = None) -> list[RankPoint]:
        """The result of each rank to `_EACH_RANK`, and of some beyond."""
        full = Limits(cap).ranks(self._losses)
        top = int(full.max(initial=1))
        beyond = np.geomspace(1, top, 64).round().astype(int).tolist() if top > _EACH_RANK else []
        ranks = sorted({*range(1, min(top, _EACH_RANK) + 1), *beyond})
        caps = np.array(ranks)[:, None]
        points = self._points(self.kinds.prefer(np.minimum(full, caps), caps))
        return [{"rank": rank, **point} for rank, point in zip(ranks, points, strict=True)]

    def size_curve(self) -> list[SizePoint]:
        """Sizes from the least to the lossless, each with the least error that it allows."""
        guide = self._by_effect()
        goal = guide.lost + guide._barred(None)
        gains = -np.diff(guide._losses) / np.diff(self.bytes[:, :-1])
        if not gains.any():
            return []
        # Even steps in the number of components, and finer ones among the first.
        shares = np.linspace(0, 1, _CURVE_POINTS // 2)
        prices = np.quantile(gains[gains > 0], 1 - np.r_[shares, shares**3]) * (1 - 1e-4)
        plans = knapsack.choose_at([*set(prices), prices.min() / 2], goal, self.bytes)
        by_size = {point["bytes"]: point for point in self._points(plans[plans.any(1)])}
        return [by_size[size] for size in sorted(by_size)]

    def _points(self, plans: Ints) -> list[SizePoint]:
        """The size and the errors of each row of ranks."""
        chosen = np.arange(plans.shape[1]), plans
        columns = {
            "bytes": self.fixed_bytes + self.bytes[chosen].sum(1).astype(np.int64),
            "error": relative(self.lost[chosen].sum(1), self._energy),
        }
        if self.effect is not None:
            columns["effect_error"] = relative(self.effect[chosen].sum(1), self.effect[:, 0].sum())
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [cast(SizePoint, dict(zip(columns, row, strict=True))) for row in rows]

    def _for_size(self, size: int, cap: int | None) -> Plan:
        goal, room = self.lost + self._barred(cap), size - self.fixed_bytes
        firsts = np.minimum(self.bytes[:, 1], self.bytes[:, -1] + goal[:, -1])
        least = knapsack.least(goal, self.bytes) or min(firsts, default=0)
        if room < least:
            raise LoraError(
                f"cannot fit in {size / 1e6:g} MB: the least possible is "
                f"{math.ceil((self.fixed_bytes + least) / 1e3) / 1e3:g} MB",
                file=self.name,
            )
        return self.priced(self._not_empty(knapsack.solve(goal, self.bytes, room), room, goal))

    def _for_error(self, error: float, cap: int | None) -> Plan:
        goal, allowed = self.bytes + self._barred(cap), (error * (1 - _MARGIN)) ** 2 * self._energy
        rounding = np.maximum(self.expected_rounding, _ROUNDING_SPARE * self.measured_rounding)
        spent = self._lost_with(rounding)
        feasible = allowed >= knapsack.least(goal, spent)
        if feasible:
            ranks = knapsack.solve(goal, spent, allowed)
        else:  # a rounding that was never measured counts as none, so that it is tried
            ranks = (self._lost_with(self.measured_rounding) + self._barred(cap)).argmin(1)
        return self.priced(self._not_empty(ranks, math.inf, goal))._replace(feasible=feasible)

    def _lost_with(self, rounding: Floats) -> Floats:
        lost = self.lost.copy()
        lost[:, 1:AS_IT_IS] += rounding[:, :1]
        lost[:, AS_IT_IS] += rounding[:, 1]
        return lost

    def _not_empty(self, ranks: Ints, room: float, goal: Floats) -> Ints:
        """A file needs a layer: where the plan has none, it gets the best single one that fits."""
        if len(ranks) and not ranks.any():
            fits = np.isfinite(goal) & (self.bytes <= room) & (self.bytes > 0)
            gain = np.where(fits, self.lost[:, :1] - self.lost, -1)
            row, column = np.unravel_index(gain.argmax(), gain.shape)
            ranks[row] = column
        return ranks

    def _barred(self, cap: int | None) -> Floats:
        """Infinite for the choices that are not open, else zero."""
        open_ = np.arange(self.lost.shape[1]) <= Limits(cap).ranks(self._losses)[:, None]
        open_[:, 0], open_[:, -1] = ~self.required, self.kinds.within(cap)
        return np.where(open_, 0, np.inf)

    def priced(self, ranks: Ints) -> Plan:
        [point] = self._points(ranks[None])
        return Plan(np.where(ranks == self.lost.shape[1] - 1, AS_IT_IS, ranks), **point)

    @property
    def _losses(self) -> Floats:
        return self.lost[:, :AS_IT_IS]

    @property
    def _energy(self) -> float:
        return float(self.lost[:, 0].sum())
