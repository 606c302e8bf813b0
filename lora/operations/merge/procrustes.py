"""The mean of the inputs' balanced factors, after all are rotated to match one reference input.

It is for several runs of one concept, and keeps their rank. The rotation solves the orthogonal
Procrustes problem (Schönemann, Psychometrika 31, 1966). The reference is the input of the highest
rank that contributes most to the exact mean, so the order of the inputs does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.layers import LowRank
from ...core.limits import Floats, relative
from ...core.notes import Note, warning
from ...core.reports import ResizeReport
from ...core.value import Lora
from ...spectral.forms import Factors, crosses, entry_sum
from ...spectral.relations import RELATED
from ...spectral.rotation import best_rotation
from ...spectral.sums import for_exact_products, sum_in_float64
from .inputs import BatchInputs, LayerInputs

_NAMED_PAIRS = 3


def merge_batch(inputs: BatchInputs) -> Factors:
    """Each layer of the batch has its own reference. The tensors here are (inputs, batch, …)."""
    backend, count = inputs.backend, len(inputs.parts)
    forms = [part.decompose() for part in inputs.parts]
    sides = [form.balanced(form.up.widths) for form in forms]
    ranks = torch.stack([(form.s > 0).sum(1) for form in forms])
    largest = torch.stack([form.s[:, 0].sqrt() for form in forms])
    # All-zero layers are skipped, because they would shrink both factors of the mean.
    shares = [w * (rank > 0).float() for w, rank in zip(inputs.weights, ranks, strict=True)]
    total = reduce(torch.add, shares)
    shares = [torch.where(total > 0, share / total, 0) for share in shares]

    # For each pair of inputs: the cross product of their factors, and ⟨ΔWᵢ, ΔWⱼ⟩.
    cross = largest.new_empty(count, count, *forms[0].to_u.shape)
    inner = largest.new_empty(count, count, largest.shape[1])
    for i, j in combinations_with_replacement(range(count), 2):
        ups, downs = crosses(backend, sides[i], sides[j])
        cross[i, j] = ups + downs
        cross[j, i] = (ups + downs).mT
        inner[i, j] = inner[j, i] = entry_sum(backend, ups * downs)
    # An input's contribution is its share times its inner product with the exact mean.
    with_mean = reduce(torch.add, [inner[j] * shares[j] for j in range(count)])
    contributions, rank = torch.stack(shares) * with_mean, ranks.amax(0)
    reference = torch.where(ranks == rank, contributions, -torch.inf).argmax(0)
    rows = torch.arange(len(reference), device=reference.device)
    rotations = [
        best_rotation(
            backend, cross[i, reference, rows], largest[i] * largest[reference, rows], rank
        )
        * shares[i][:, None, None]
        for i in range(count)
    ]

    # One product of the joined factors rotates, weights and adds all inputs.
    (up, down), mix = inputs.join_factors(sides), inputs.join_rows(rotations)
    widths = np.max([part.up.widths for part in inputs.parts], axis=0)
    mean_up, mean_down = (backend.multiply(side, mix, widths) for side in (up, down))

    # The exact mean is up · diag(shares) · downᵀ, and the result is up · mix · mixᵀ · downᵀ.
    exact = torch.diag_embed(inputs.join_values([share[:, None] for share in shares]))
    difference = backend.multiply(up, exact - backend.matmul(mix, mix.mT), up.widths), down
    missed = entry_sum(backend, torch.mul(*crosses(backend, difference, difference)))
    inputs.record(inner.permute(2, 0, 1), torch.stack([missed, contributions.sum(0)], 1))
    return Factors(backend, mean_up, mean_down, torch.ones_like(largest[0])[:, None])


def merge_layer(inputs: LayerInputs) -> LowRank:
    """As `merge_batch`, but inputs are compared only with the mean, reference and first input."""
    form = inputs.decompose()
    ranks, largest, width = (form.s > 0).sum(1), form.s[:, 0].sqrt(), form.s.shape[1]
    if not ranks.any():
        return inputs.weighted_sum()
    up, down = (  # Both are (inputs, height, width).
        for_exact_products(torch.stack([pad(x, (0, width - x.shape[1])) for x in side.tall()]))
        for side in form.balanced(form.up.widths)
    )
    shares = up.new_tensor([w / max(inputs.weights) for w in inputs.weights]) * (ranks > 0).to(up)
    shares /= shares.sum()
    ups, downs = (x.transpose(0, 1).flatten(1) for x in (up * shares[:, None, None], down))
    mean = inputs.as_layer(ups, downs)

    def inner_products(other_up: Tensor, other_down: Tensor) -> Tensor:
        """⟨ΔWᵢ, other⟩ for each input."""
        return (up.mT @ other_up.to(up) * (down.mT @ other_down.to(down))).sum((1, 2))

    contributions = shares * inner_products(mean.up, mean.down.T) * mean.scale
    has_highest_rank = ranks.to(up) == int(ranks.max())
    reference = int(torch.where(has_highest_rank, contributions, -torch.inf).argmax())
    cross = (up.mT @ up[reference] + down.mT @ down[reference]).to(largest)
    rank = ranks.max().expand_as(ranks)
    rotations = best_rotation(form.backend, cross, largest * largest[reference], rank)
    mix = rotations.to(up) * shares[:, None, None]
    merged = inputs.as_layer((up @ mix).sum(0), (down @ mix).sum(0))

    inner = up.new_full((len(up), len(up)), torch.nan)
    inner[0] = inner[:, 0] = inner_products(up[0], down[0])
    inner.diagonal().copy_(form.s.square().sum(1))
    missed = sum_in_float64([mean, merged], [1, -1]).scale ** 2
    inputs.record(inner[None], up.new_tensor([[missed, float(contributions.sum())]]))
    return merged


@dataclass
class Distances:
    """How far the inputs are from each other, and the result from their mean, over all layers."""

    products: Floats  # (inputs, inputs): ⟨ΔWᵢ, ΔWⱼ⟩
    energies: Floats  # (inputs, inputs): ‖ΔWᵢ‖², over the layers in which i and j were compared
    squares: Floats  # ‖result − mean‖² and ‖mean‖²
    names: set[str] = field(default_factory=set)  # of the layers so far

    @classmethod
    def empty(cls, count: int) -> "Distances":
        return cls(np.zeros((count, count)), np.zeros((count, count)), np.zeros(2))

    def add(self, names: list[str], inputs: Sequence[int], inner: Tensor, squares: Tensor) -> None:
        """Adds a batch of layers that these `inputs` have. A batch that comes again is skipped.

        `inner` is (batch, inputs, inputs), with NaN for pairs that were not compared. `squares` is
        (batch, 2).
        """
        if names[0] in self.names:
            return
        self.names.update(names)
        products, pairs = inner.cpu().double().sum(0).numpy(), np.ix_(inputs, inputs)
        self.products[pairs] += np.nan_to_num(products)
        self.energies[pairs] += products.diagonal()[:, None] * np.isfinite(products)
        self.squares += squares.cpu().double().sum(0).numpy()

    def from_mean(self, report: ResizeReport) -> float:
        """The result's relative distance from the exact mean. A layer of one input adds none."""
        alone = sum(x["norm"] ** 2 for x in report["layers"] if x["name"] not in self.names)
        return float(relative(max(self.squares[0], 0), self.squares[1] + alone))

    def warnings(self, loras: Sequence[Lora]) -> list[Note]:
        """Names the pairs of inputs that are not runs of one concept."""
        norms = np.sqrt(self.energies * self.energies.T)
        pairs = np.argwhere(np.triu((norms > 0) & (self.products < RELATED * norms), 1))
        lines = [
            f"{loras[i].name} and {loras[j].name} look unrelated "
            f"(cosine {self.products[i, j] / norms[i, j]:.3f}). "
            "procrustes is for runs of one concept: use sum or tsv for different ones."
            for i, j in pairs[:_NAMED_PAIRS]
        ]
        if len(pairs) > _NAMED_PAIRS:
            lines.append(f"So do {len(pairs) - _NAMED_PAIRS} more of the pairs that were compared.")
        return [warning("unrelated_inputs", line) for line in lines]
