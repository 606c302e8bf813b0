"""How far apart the inputs of a mean are, over the layers that they share."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ...core.limits import relative
from ...core.reports import CutReport
from ...core.value import Lora
from ...runtime.batching import Batch
from ...spectral.relations import RELATED
from .methods import Merged


class Spread:
    """Adds up what a method measures. A batch counts once, however often it is merged."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.clear()

    def clear(self) -> None:
        self._rows: set[int] = set()
        self._inner, self._energy = np.zeros((2, self._count, self._count))
        self._miss = np.zeros(2)

    def add(self, batch: Batch, merged: Merged) -> None:
        if merged.inner is None or merged.miss is None or batch.rows[0] in self._rows:
            return
        self._rows.update(batch.rows.tolist())
        inner, pairs = (
            merged.inner.cpu().double().sum(0).numpy(),
            np.ix_(batch.inputs, batch.inputs),
        )
        self._inner[pairs] += inner
        self._energy[pairs] += inner.diagonal()[:, None]
        self._miss += merged.miss.cpu().double().sum(0).numpy()

    def distance(self, report: CutReport) -> float:
        passed = (x["norm"] ** 2 for row, x in enumerate(report["layers"]) if row not in self._rows)
        return float(relative(max(self._miss[0], 0), self._miss[1] + sum(passed)))

    def warnings(self, loras: Sequence[Lora]) -> list[str]:
        lengths = np.sqrt(self._energy * self._energy.T)
        return [
            f"{loras[i].name} and {loras[j].name} look unrelated (cosine {cosine:.3f}). "
            "procrustes is for runs of one concept: use sum or tsv for different ones."
            for i, j in combinations(range(self._count), 2)
            if lengths[i, j] and (cosine := self._inner[i, j] / lengths[i, j]) < RELATED
        ]
