"""What a cut kept and lost, and its report."""

import math
from dataclasses import dataclass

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
    energy: Floats  # before the cut
    truncation: Floats  # the energy of the components that are left out
    rounding: Floats  # the energy of what the dtype changes in the rest

    @classmethod
    def empty(cls, table: Table) -> "Ledger":
        ranks, energies = np.zeros(len(table.names), np.int64), np.zeros((3, len(table.names)))
        return cls(table, Blocks(table.names), dict(table.layers), ranks, *energies)

    def error(self) -> float:
        # fsum: the order of the layers must not show in the recipe.
        lost = math.fsum((self.truncation + self.rounding).tolist())
        return float(relative(lost, math.fsum(self.energy.tolist())))

    def report(self, common: Report) -> CutReport:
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
