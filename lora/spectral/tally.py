"""What a cut kept and lost, and its report."""

import math

import numpy as np

from ..core.limits import Floats, relative
from ..core.reports import CutReport, RankPoint
from ..families.blocks import Blocks
from ..runtime.engine import Job


class Tally:
    """For each row of a job: its rank, its Σs², and how much of that the cut and the dtype cost."""

    def __init__(self, job: Job) -> None:
        self._job, self._blocks, self._shapes = job, Blocks(job.names), job.shapes.tolist()
        self.ranks = np.zeros(len(job.names), np.int64)
        self.energy, self.lost, self.rounding = np.zeros((3, len(job.names)))
        self.bytes: int | None = None
        self.uniform: RankPoint | None = None

    def error(self) -> float:
        # fsum: the order of the layers must not show in the recipe.
        lost = math.fsum((self.lost + self.rounding).tolist())
        return float(relative(lost, math.fsum(self.energy.tolist())))

    def report(self, command: str) -> CutReport:
        names, blocks, lost = self._job.names, self._blocks, self.lost + self.rounding
        by_layer = names, self._shapes, self.ranks.tolist(), *_figures(lost, self.energy)
        by_block = blocks.names, *_figures(blocks.sum(lost), blocks.sum(self.energy))
        return {
            **self._job.report(command),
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
            "bytes": self.bytes,
            "uniform": self.uniform,
        }


def _figures(lost: Floats, energy: Floats) -> tuple[list[float], list[float]]:
    return np.sqrt(energy).tolist(), relative(lost, energy).tolist()
