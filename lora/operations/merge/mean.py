"""The weighted mean of the changes: a model soup (Wortsman et al., arXiv 2203.05482).

It is `sum` with weights that add up to 1, and as exact. But a sum of LoKr or LoHa layers is of
neither kind, and as plain factors many times their size. So where no limit says otherwise, such
layers become one layer of their own size that is near to the mean.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ...core.errors import LoraError
from ...core.layers import Dense, Hadamard, Kronecker, Layer, LowRank, Tucker, map_factors
from ...core.notes import Note, warning
from ...core.value import Lora
from ...runtime.job import Job
from ...spectral.source import Source
from ...spectral.sums import side_by_side
from ..resize import resize

Part = Dense | LowRank | Tucker

# Beyond this error of a LoHa layer, plain factors of the same size are tried too.
_CLOSE = 0.02
_FAR = 0.1


def in_own_kinds(job: Job, source: Source, shares: Sequence[float]) -> Source:
    """The source with one layer for each row of LoKr or LoHa layers, and what that leaves out."""
    table, means = source.table, {}
    rest = np.zeros(len(table.names))
    for row in table.shared_rows():
        inputs = table.row(row)
        layers = list(inputs.values())
        kind = type(layers[0])
        if kind not in (Kronecker, Hadamard) or any(type(x) is not kind for x in layers):
            continue
        if kind is Kronecker and len({layer.outer.shape for layer in layers}) > 1:
            continue
        job.advance(0, len(table.names))  # This gives the user a chance to cancel.
        average = _kronecker if kind is Kronecker else _hadamard
        try:
            means[table.names[row]], rest[row] = average(layers, [shares[i] for i in inputs])
        except (LoraError, torch.linalg.LinAlgError) as error:
            raise table.not_finite(row) from error
    return replace(source.replacing(means), rest=rest) if means else source


def kind_warnings(error: float) -> list[Note]:
    """For a mean without a limit, whose error is that of `in_own_kinds` and of the rounding."""
    text = (
        f"At the size of its LoKr or LoHa inputs, it is {error:.0%} off their mean. A limit such "
        "as max_error gives plain factors, which are nearer and larger."
    )
    return [warning("inexact_mean", text)] if error > _FAR else []


def _kronecker(layers: Sequence[Kronecker], shares: Sequence[float]) -> tuple[Layer, float]:
    """The nearest Kronecker product (Van Loan and Pitsianis, 1993), and the energy that it misses.

    With each part flattened to a vector, Σ w · A ⊗ B has the entries of Σ w · a · bᵀ. The nearest
    single product is that matrix's first singular component, a mix of the A with a mix of the B.
    """
    outers, inners = [x.outer for x in layers], [x.inner for x in layers]
    a, b = (
        torch.stack([x.dense().flatten() for x in parts]).double() for parts in (outers, inners)
    )
    w = a.new_tensor([share * x.scale for share, x in zip(shares, layers, strict=True)])
    inner_products = (b @ b.T) * w * w[:, None]
    basis, coordinates = torch.linalg.qr(a.T)
    first = torch.linalg.eigh(coordinates @ inner_products @ coordinates.T).eigenvectors[:, -1]
    inner_mix = w * (a @ (basis @ first))
    inner_mix *= 1 if inner_mix[0] >= 0 else -1  # so that the sign follows a rule
    inner = _mixed(inners, inner_mix)
    along_inner = w * (b @ inner.dense().flatten().double())
    outer = _mixed(outers, along_inner / along_inner.norm().clamp(min=1e-300))
    own_a, own_b = (part.dense().flatten().double() for part in (outer, inner))
    product = float(along_inner @ (a @ own_a))
    energy = float(own_a.square().sum() * own_b.square().sum())
    total = float((inner_products * (a @ a.T)).sum())
    return _fitted(Kronecker(outer, inner), product, energy, total)


def _hadamard(layers: Sequence[Hadamard], shares: Sequence[float]) -> tuple[Layer, float]:
    """The product of the two parts' means, and the energy that it misses.

    That is near for the checkpoints of one run. For others, plain factors may be nearer.
    """
    exact = reduce(torch.add, (x.dense().mul_(w) for x, w in zip(layers, shares, strict=True)))
    total = _dot(exact, exact)

    def fitted(layer: Layer) -> tuple[Layer, float]:
        change = layer.dense()
        return _fitted(layer, _dot(change, exact), _dot(change, change), total)

    mix = torch.tensor(shares)
    first = _mixed([x.first for x in layers], mix * torch.tensor([x.scale for x in layers]))
    second = _mixed([x.second for x in layers], mix)
    candidates = [fitted(Hadamard(first.low_rank(), second.low_rank()))]
    if candidates[0][1] > _CLOSE**2 * total:
        factors = Dense(exact, kernel=first.kernel).low_rank()
        if sum(x.rank for x in layers) < factors.rank:
            factors = side_by_side(_in_float32(layers), shares)
        candidates.append(fitted(_truncated(factors, first.rank + second.rank)))
    return min(candidates, key=lambda candidate: candidate[1])


def _fitted(layer: Layer, product: float, energy: float, total: float) -> tuple[Layer, float]:
    """The layer at the scale that is nearest to the mean, and the energy that it then misses.

    `product` is its inner product with the mean, `energy` its own energy, and `total` the mean's.
    """
    scale = product / energy if energy else 0.0
    return replace(layer, scale=layer.scale * scale), max(total - scale * product, 0.0)


def _mixed(parts: Sequence[Part], mix: Tensor) -> Dense | LowRank:
    """Their weighted sum at a scale of 1: dense if one of them is, else at their highest rank."""
    weights = mix.tolist()
    if any(isinstance(part, Dense) for part in parts):
        terms = (part.dense() * weight for part, weight in zip(parts, weights, strict=True))
        return Dense(reduce(torch.add, terms), kernel=parts[0].kernel)
    return _truncated(side_by_side(_in_float32(parts), weights), max(part.rank for part in parts))


def _in_float32(layers: Sequence[Layer]) -> list[LowRank]:
    return [map_factors(layer.low_rank(), Tensor.float) for layer in layers]


def _truncated(layer: LowRank, rank: int) -> LowRank:
    cut, _ = resize(Lora({"part": layer}), rank=rank, device=layer.up.device)
    return cut.layers["part"].low_rank()


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum(1, dtype=torch.float64).sum())
