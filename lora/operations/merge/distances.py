"""How far apart the inputs of a mean are, over the layers that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...core.limits import Floats, relative
from ...core.notes import Note, warning
from ...core.reports import CutReport
from ...core.value import Lora
from ...spectral.relations import RELATED

_NAMED_PAIRS = 3


@dataclass
class Distances:
    """What a method measured, as `inner` and `miss` of `Merged`, summed over layers."""

    products: Floats  # (inputs, inputs): ⟨ΔWᵢ, ΔWⱼ⟩
    energies: Floats  # (inputs, inputs): ‖ΔWᵢ‖², over the layers in which i and j were compared
    miss: Floats
    names: set[str] = field(default_factory=set)  # of the layers so far

    @classmethod
    def empty(cls, count: int) -> "Distances":
        return cls(np.zeros((count, count)), np.zeros((count, count)), np.zeros(2))

    def add(
        self, names: list[str], inputs: Sequence[int], inner: Tensor | None, miss: Tensor | None
    ) -> None:
        """A batch counts once, however often it is merged."""
        if inner is None or miss is None or names[0] in self.names:
            return
        self.names.update(names)
        products, pairs = inner.cpu().double().sum(0).numpy(), np.ix_(inputs, inputs)
        self.products[pairs] += np.nan_to_num(products)
        self.energies[pairs] += products.diagonal()[:, None] * np.isfinite(products)
        self.miss += miss.cpu().double().sum(0).numpy()

    def from_mean(self, report: CutReport) -> float:
        """Of the method's result from the exact mean. A layer of one input alone has none."""
        alone = sum(x["norm"] ** 2 for x in report["layers"] if x["name"] not in self.names)
        return float(relative(max(self.miss[0], 0), self.miss[1] + alone))

    def warnings(self, loras: Sequence[Lora]) -> list[Note]:
        lengths = np.sqrt(self.energies * self.energies.T)
        pairs = np.argwhere(np.triu((lengths > 0) & (self.products < RELATED * lengths), 1))
        lines = [
            f"{loras[i].name} and {loras[j].name} look unrelated "
            f"(cosine {self.products[i, j] / lengths[i, j]:.3f}). "
            "procrustes is for runs of one concept: use sum or tsv for different ones."
            for i, j in pairs[:_NAMED_PAIRS]
        ]
        if len(pairs) > _NAMED_PAIRS:
            lines.append(f"So do {len(pairs) - _NAMED_PAIRS} more of the pairs that were compared.")
        return [warning("unrelated_inputs", line) for line in lines]
