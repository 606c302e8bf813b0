"""How far apart the inputs of a mean are, over the layers that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from ...core.limits import Floats, relative
from ...core.reports import CutReport
from ...core.value import Lora
from ...runtime.batching import Batch
from ...spectral.relations import RELATED
from .inputs import Merged


@dataclass
class Distances:
    """What a method measured, by each batch's first row: a batch may be merged more than once."""

    measured: dict[int, tuple[Batch, Floats, Floats]] = field(default_factory=dict)

    def add(self, batch: Batch, merged: Merged) -> None:
        if merged.inner is not None and merged.miss is not None:
            inner, miss = (x.cpu().double().sum(0).numpy() for x in (merged.inner, merged.miss))
            self.measured[int(batch.rows[0])] = batch, inner, miss

    def from_mean(self, report: CutReport) -> float:
        """Of the method's result from the exact mean. A layer of one input alone has none."""
        merged = {name for batch, _, _ in self.measured.values() for name in batch.names}
        alone = sum(x["norm"] ** 2 for x in report["layers"] if x["name"] not in merged)
        miss, mean = sum((miss for _, _, miss in self.measured.values()), np.zeros(2))
        return float(relative(max(miss, 0), mean + alone))

    def warnings(self, loras: Sequence[Lora]) -> list[str]:
        products, energies = np.zeros((2, len(loras), len(loras)))
        for batch, inner, _ in self.measured.values():
            products[np.ix_(batch.inputs, batch.inputs)] += inner
            energies[np.ix_(batch.inputs, batch.inputs)] += inner.diagonal()[:, None]
        lengths = np.sqrt(energies * energies.T)
        return [
            f"{loras[i].name} and {loras[j].name} look unrelated (cosine {cosine:.3f}). "
            "procrustes is for runs of one concept: use sum or tsv for different ones."
            for i, j in combinations(range(len(loras)), 2)
            if lengths[i, j] and (cosine := products[i, j] / lengths[i, j]) < RELATED
        ]
