"""Sharing one size or one error among all layers of a file."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..core.errors import LoraError
from ..core.layers import Layer, LowRank, factors
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import RankPoint, SizePoint
from ..core.value import Lora
from ..files import dtype_name, size_model
from . import knapsack

# In place of a rank: the layer keeps its own kind, which loses nothing and is smaller than plain
# factors would be. It also indexes that choice in a budget's tables.
AS_IT_IS = -1

# Rounding both factors costs about this many of a dtype's eps, in relative error.
_ROUNDING = 0.31
# The error of a plan is known to float32 precision, so it aims this much below its limit.
_MARGIN = 1e-5
_CURVE_POINTS = 200


class Plan(NamedTuple):
    ranks: Ints  # 0 drops a layer
    bytes: int
    error: float  # without rounding

    def point(self) -> SizePoint:
        return {"bytes": self.bytes, "error": self.error}


class Kinds:
    """Which layers may stay a LoHa, LoKr, LoCon or dense change, and from what rank that pays."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.numbers = np.array([_numbers(layer) for layer in layers], float)
        self.break_even = self.numbers / [sum(layer.shape) for layer in layers]
        self.ranks = np.array([layer.rank for layer in layers], np.int64)

    def within(self, cap: int | None) -> np.ndarray:
        return np.isfinite(self.numbers) & (cap is None or self.ranks <= cap)

    def prefer(self, ranks: Ints, cap: int | None) -> Ints:
        return np.where(self.within(cap) & (ranks >= self.break_even), AS_IT_IS, ranks)


def _numbers(layer: Layer) -> float:
    return math.inf if isinstance(layer, LowRank) else sum(t.numel() for t in factors(layer))


class Budget:
    """The bytes and the loss of each layer at each rank.

    `spectra` and `rest` are as for `losses`, in the order of `lora.layers`. The layers give names
    and shapes, and the highest rank; one that is no `LowRank` may be kept as it is.
    """

    def __init__(
        self,
        lora: Lora,
        spectra: Floats,
        *,
        rest: Floats | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._name, self._dtype = lora.name, dtype or lora.dtype
        layers, model = list(lora.layers.values()), size_model(lora, dtype=dtype)
        self._fixed, self._kinds = model.fixed, Kinds(layers)
        # A DoRA's magnitude acts even where its factors are zero, and a carried tensor such as
        # `reshape_weight` acts only with its layer.
        carrying = {name.rpartition(".")[0] for name in lora.carried}
        required = [x.magnitude is not None or name in carrying for name, x in lora.layers.items()]
        self._required = np.array(required, bool)
        self._losses = losses(spectra, rest)
        self._energy = float(self._losses[:, 0].sum())

        overhead = np.array([model.overhead[name] for name in lora.layers], float)
        step = np.array([model.per_component[name] for name in lora.layers], float)
        cut = overhead[:, None] + step[:, None] * np.arange(self._losses.shape[1])
        cut[:, 0] = 0
        whole = [model.as_it_is.get(name, 0) for name in lora.layers]
        self._bytes = np.column_stack([cut, whole])
        self._lost = np.column_stack([self._losses, np.zeros(len(layers))])

    def plan(self, limits: Limits, rounding: float | None = None) -> Plan:
        """The ranks under any limits. `rounding` is the dtype's error, where it was measured."""
        if limits.size_mb is not None:
            size = min(limits.size_mb * 1e6, sys.maxsize)
            return self._for_size(math.floor(round(size, 3)), limits.rank)
        if limits.max_error is not None:
            return self._for_error(limits.max_error, limits.rank, rounding)
        return self._priced(self._kinds.prefer(limits.ranks(self._losses), limits.rank))

    def uncut_bytes(self) -> int:
        return self._priced(np.where(self._kinds.within(None), AS_IT_IS, self._kinds.ranks)).bytes

    def uniform(self, limits: Limits) -> RankPoint | None:
        """What one rank for all layers does under this `size_mb` or `max_error`."""
        points = self.rank_curve(limits.rank)
        if limits.size_mb is not None:
            return next((p for p in points[::-1] if p["bytes"] <= limits.size_mb * 1e6), None)
        return next((p for p in points if p["error"] <= (limits.max_error or 0)), None)

    def rank_curve(self, cap: int | None = None) -> list[RankPoint]:
        """The result of each rank to 256, and of some beyond."""
        full = Limits(cap).ranks(self._losses)
        top = int(full.max(initial=1))
        ranks = {
            *range(1, min(top, 256) + 1),
            *np.geomspace(1, top, 64).round().astype(int).tolist(),
        }
        plans = {k: self._priced(self._kinds.prefer(np.minimum(full, k), k)) for k in sorted(ranks)}
        return [{"rank": k, "bytes": p.bytes, "error": p.error} for k, p in plans.items()]

    def size_curve(self) -> list[SizePoint]:
        """Sizes from the least to the lossless, each with the least error that it allows."""
        goal = self._lost + self._barred(None)
        gains = -np.diff(self._losses) / np.diff(self._bytes[:, :-1])
        if not gains.any():
            return []
        # Even steps in the number of components, and finer ones among the first.
        shares = np.linspace(0, 1, _CURVE_POINTS // 2)
        prices = np.quantile(gains[gains > 0], 1 - np.r_[shares, shares**3]) * (1 - 1e-4)
        choices = [
            knapsack.choose_at(p, goal, self._bytes) for p in [*set(prices), prices.min() / 2]
        ]
        plans = {plan.bytes: plan for plan in map(self._priced, choices) if plan.ranks.any()}
        return [plans[size].point() for size in sorted(plans)]

    def _for_size(self, size: int, cap: int | None) -> Plan:
        goal, room = self._lost + self._barred(cap), size - self._fixed
        firsts = np.minimum(self._bytes[:, 1], self._bytes[:, -1] + goal[:, -1])
        least = knapsack.least(goal, self._bytes) or min(firsts, default=0)
        if room < least:
            raise LoraError(
                f"cannot fit in {size / 1e6:g} MB: the least possible is "
                f"{math.ceil((self._fixed + least) / 1e3) / 1e3:g} MB",
                file=self._name,
            )
        return self._priced(self._not_empty(knapsack.solve(goal, self._bytes, room), room, goal))

    def _for_error(self, error: float, cap: int | None, rounding: float | None) -> Plan:
        if rounding is None:
            exact = self._dtype.itemsize >= 4 or not self._energy
            rounding = 0.0 if exact else _ROUNDING * torch.finfo(self._dtype).eps
        goal = self._bytes + self._barred(cap)
        allowed = ((error * (1 - _MARGIN)) ** 2 - rounding**2) * self._energy
        unavoidable = knapsack.least(goal, self._lost)
        if allowed < unavoidable:
            least = math.hypot(relative(unavoidable, self._energy), rounding)
            raise LoraError(
                f"cannot keep the error within {error:g} in "
                f"{dtype_name(self._dtype)}{f' at rank {cap}' if cap else ''}: "
                f"the least possible is {least * 1.01:.3g}",
                file=self._name,
            )
        return self._priced(
            self._not_empty(knapsack.solve(goal, self._lost, allowed), math.inf, goal)
        )

    def _not_empty(self, ranks: Ints, room: float, goal: Floats) -> Ints:
        """A file needs a layer: where the plan has none, it gets the best single one that fits."""
        if len(ranks) and not ranks.any():
            fits = np.isfinite(goal) & (self._bytes <= room) & (self._bytes > 0)
            gain = np.where(fits, self._lost[:, :1] - self._lost, -1)
            row, column = np.unravel_index(gain.argmax(), gain.shape)
            ranks[row] = column
        return ranks

    def _barred(self, cap: int | None) -> Floats:
        """Infinite for the choices that are not open, else zero."""
        open_ = np.arange(self._lost.shape[1]) <= Limits(cap).ranks(self._losses)[:, None]
        open_[:, 0], open_[:, -1] = ~self._required, self._kinds.within(cap)
        return np.where(open_, 0, np.inf)

    def _priced(self, ranks: Ints) -> Plan:
        size = self._fixed + int(knapsack.total(self._bytes, ranks))
        error = float(relative(knapsack.total(self._lost, ranks), self._energy))
        return Plan(np.where(ranks == self._lost.shape[1] - 1, AS_IT_IS, ranks), size, error)
