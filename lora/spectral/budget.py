"""What each possible rank would cost each layer of a file, in bytes and in lost energy.

Energy is the squared Frobenius norm, Σs². `rank_allocation.py` chooses ranks from these tables.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from ..core.layers import Layer, LayerOutline, LowRank, factors, is_stored_as
from ..core.limits import Floats, Ints, Limits, losses, relative
from ..core.reports import SizePoint
from ..core.value import Lora
from ..families.family import family_of
from ..files.sizes import SizeModel, size_model

# This stands in place of a rank for a LoHa, LoKr, LoCon or dense layer that stays as it is. It is
# also the index of that choice in a budget's tables.
UNCHANGED = -1

# Rounding both factors costs about this many times a dtype's epsilon, as a relative error.
_EXPECTED_ROUNDING = 0.31


def break_even_ranks(layers: Collection[Layer | LayerOutline]) -> Floats:
    """For each layer, the rank from which plain factors are no smaller than the layer as it is.

    From that rank on, the layer stays `UNCHANGED`. For plain factors themselves, it is infinite.
    """
    return np.array(
        [
            math.inf
            if isinstance(layer, LowRank | LayerOutline)
            else sum(map(torch.numel, factors(layer))) / sum(layer.shape)
            for layer in layers
        ]
    )


def expected_rounding(dtype: torch.dtype) -> float:
    """The typical relative error of saving plain factors in this dtype."""
    return 0.0 if dtype.itemsize >= 4 else _EXPECTED_ROUNDING * torch.finfo(dtype).eps


@dataclass(frozen=True)
class Budget:
    """All that choosing the ranks needs to know about a LoRA. Each array has a row for each layer.

    The tables have a column for each rank from 0, and a last column for `UNCHANGED`.
    """

    name: str  # of the LoRA, for messages
    dtype: torch.dtype
    fixed_bytes: int  # The file takes these whatever the ranks are.
    full_ranks: Ints
    break_even: Floats  # from `break_even_ranks`
    required: Ints  # 1 for the layers that may never be dropped
    least_ranks: Ints  # Loaders need these. They are given up only if a size has no room for them.
    bytes: Floats  # the table of sizes
    lost: Floats  # the table of the energy that truncation loses
    # (layers, 2): the energy that rounding costs a layer as plain factors, and `UNCHANGED`.
    expected_rounding: Floats  # from the dtype alone
    measured_rounding: Floats  # the most in any attempt so far
    effect: Floats | None = None  # For a calibrated LoRA, the table of the squared effect lost.

    @classmethod
    def of(
        cls,
        template: Lora,
        step: Mapping[str, object],
        layers: Mapping[str, Layer | LayerOutline],
        spectra: Floats,
        rest: Floats | None = None,
        dtype: torch.dtype | None = None,
        effects: Floats | None = None,
        model: SizeModel | None = None,
    ) -> "Budget":
        """For the file of `template` with these layers, and with `step` added to its recipe.

        `spectra` and `rest` are as for `losses`, in the order of `layers`. Under a calibration,
        `effects` has the effect of each component of `spectra`. `model` is the file's sizes, for a
        caller who has them already.
        """
        model = model or size_model(template, layers=layers, step=step, dtype=dtype)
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
        is_exact = [
            not isinstance(x, LowRank | LayerOutline) and is_stored_as(x, dtype)
            for x in layers.values()
        ]
        rounded = np.column_stack([lost[:, 0], np.where(is_exact, 0, lost[:, 0])])
        nothing = np.zeros(len(layers))
        return cls(
            template.name,
            dtype,
            model.fixed,
            full_ranks=np.array([layer.rank for layer in layers.values()], np.int64),
            break_even=break_even_ranks(layers.values()),
            required=np.array(required, np.int64),
            least_ranks=np.maximum(required, [name in needed for name in layers]).astype(np.int64),
            bytes=np.column_stack([sizes, [model.as_it_is.get(name, 0) for name in layers]]),
            lost=np.column_stack([lost, nothing]),
            expected_rounding=expected_rounding(dtype) ** 2 * rounded,
            measured_rounding=np.zeros_like(rounded),
            effect=None if effects is None else np.column_stack([losses(effects), nothing]),
        )

    @property
    def lost_by_rank(self) -> Floats:
        """`lost` without its last column, as `losses` gives it."""
        return self.lost[:, :UNCHANGED]

    @property
    def energy(self) -> float:
        return float(self.lost[:, 0].sum())

    def penalties(self, cap: int | None) -> Floats:
        """A table that is infinite for each choice that this cap rules out, and otherwise zero."""
        ranks, most = np.arange(self.lost.shape[1]), Limits(cap).ranks(self.lost_by_rank)
        allowed = (self.least_ranks[:, None] <= ranks) & (ranks <= most[:, None])
        # Another kind of layer may stay if it is within the cap, or no larger than factors at it.
        may_stay = np.minimum(self.full_ranks, self.break_even) <= (cap or math.inf)
        allowed[:, UNCHANGED] = may_stay & np.isfinite(self.break_even)
        return np.where(allowed, 0, np.inf)

    def unchanged_where_smaller(self, ranks: Ints) -> Ints:
        return np.where(ranks >= self.break_even, UNCHANGED, ranks)

    def by_effect(self) -> "Budget":
        """For a calibrated LoRA, the budget whose energies are squared effects."""
        if self.effect is None:
            return self
        gains = relative(self.effect[:, :1], self.lost[:, :1]) ** 2
        return replace(
            self,
            lost=self.effect,
            expected_rounding=gains * self.expected_rounding,
            measured_rounding=gains * self.measured_rounding,
            effect=None,
        )

    def points(self, allocations: Ints) -> list[SizePoint]:
        """The size and the errors of each row of ranks. The errors leave out the rounding."""
        chosen = np.arange(allocations.shape[1]), allocations
        columns = {
            "bytes": self.fixed_bytes + self.bytes[chosen].sum(1).astype(np.int64),
            "error": relative(self.lost[chosen].sum(1), self.energy),
        }
        if self.effect is not None:
            columns["effect_error"] = relative(self.effect[chosen].sum(1), self.effect[:, 0].sum())
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [cast(SizePoint, dict(zip(columns, row, strict=True))) for row in rows]

    def size(self, ranks: Ints) -> int:
        """The bytes of the file in which each layer has this rank."""
        return self.points(ranks[None])[0]["bytes"]

    def full_size(self) -> int:
        """The bytes of the file with every layer as it is."""
        return self.size(np.where(np.isfinite(self.break_even), UNCHANGED, self.full_ranks))
