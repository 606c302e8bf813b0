"""What a truncation kept and lost in each layer, and the report of that."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.layers import Layer
from ..core.limits import Floats, Ints, relative
from ..core.reports import CutReport, Report
from ..families.blocks import Blocks
from ..runtime.table import Table


@dataclass
class Ledger:
    """An entry for each row of a table. An energy is a squared Frobenius norm."""

    table: Table
    blocks: Blocks
    layers: dict[str, Layer]  # in the table's order
    ranks: Ints  # 0 for a layer that is dropped
    energy: Floats  # before truncation
    truncation: Floats  # the energy of the components that are left out
    rounding: Floats  # the energy of what the dtype changes in the rest
    # Under a calibration, (2, rows): the squared effect before truncation, and what it lost.
    effect: Floats | None = None

    @classmethod
    def empty(cls, table: Table, *, calibrated: bool) -> "Ledger":
        effect = np.zeros((2, len(table.names))) if calibrated else None
        ranks, (energy, lost, rounding) = (
            np.zeros(len(table.names), np.int64),
            np.zeros((3, len(table.names))),
        )
        return cls(
            table, Blocks(table.names), dict(table.layers), ranks, energy, lost, rounding, effect
        )

    def error(self) -> float:
        # `fsum` gives the same sum in any order, so the order of layers does not change the recipe.
        lost = math.fsum((self.truncation + self.rounding).tolist())
        return float(relative(lost, math.fsum(self.energy.tolist())))

    def of_effect(self) -> "Ledger":
        """The ledger whose energies are squared effects. Rounding costs the same share of both."""
        assert self.effect is not None
        effect, lost = self.effect
        rounding = effect * relative(self.rounding, self.energy) ** 2
        return replace(self, energy=effect, truncation=lost, rounding=rounding, effect=None)

    def report(self, common: Report) -> CutReport:
        report = self._report(common)
        if self.effect is not None:
            other = self.of_effect()._report(common)
            entries: list[Any] = [[x, *x["layers"], *x["blocks"]] for x in (report, other)]
            for entry, by_effect in zip(*entries, strict=True):
                entry["effect_error"] = by_effect["error"]
        return report

    def _report(self, common: Report) -> CutReport:
        names, blocks, lost = self.table.names, self.blocks, self.truncation + self.rounding
        shapes, ranks = self.table.shapes.tolist(), self.ranks.tolist()
        by_layer = names, shapes, ranks, *_norms_and_errors(lost, self.energy)
        by_block = blocks.names, *_norms_and_errors(blocks.sum(lost), blocks.sum(self.energy))
        return {
            **common,
            "error": self.error(),
            "layers": [
                {"name": name, "shape": shape, "rank": rank, "norm": norm, "error": error}
                for name, shape, rank, norm, error in zip(*by_layer, strict=True)
            ],
            "blocks": [
                {"name": name, "norm": norm, "error": error}
                for name, norm, error in zip(*by_block, strict=True)
            ],
            "dropped": [names[row] for row in (self.ranks == 0).nonzero()[0]],
            "bytes": None,
            "uniform": None,
        }


def _norms_and_errors(lost: Floats, energy: Floats) -> tuple[list[float], list[float]]:
    return np.sqrt(energy).tolist(), relative(lost, energy).tolist()
