"""The weighted mean of the changes: a model soup (Wortsman et al., arXiv 2203.05482).

For plain factors, that is just `sum` with weights that add up to 1, so it needs no code here.

But the sum of several LoKr or LoHa layers is not a LoKr or LoHa layer, and as plain factors it is
many times larger. So if the user gives no limit, this file approximates the mean by one layer of
the inputs' own kind and size. That is accurate for the checkpoints of one training run.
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
from ...runtime.dtypes import precise
from ...runtime.job import Job
from ...spectral.source import LayerSource
from ...spectral.sums import side_by_side
from ..resize import resize

_Part = Dense | LowRank | Tucker

_GOOD_ERROR = 0.02  # If a LoHa layer misses by more, plain factors of its size are tried too.
_WARNING_ERROR = 0.1


def in_own_kinds(job: Job, source: LayerSource, shares: Sequence[float]) -> LayerSource:
    """Averages the rows in which all inputs have a LoKr layer, or all have a LoHa layer.

    Returns a source with those layers. Its `rest` is the energy by which each misses the true mean.
    """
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
    """A warning if the result of `in_own_kinds` is far from the true mean."""
    text = (
        f"At the size of its LoKr or LoHa inputs, it is {error:.0%} off their mean. A limit such "
        "as max_error gives plain factors, which are nearer and larger."
    )
    return [warning("inexact_mean", text)] if error > _WARNING_ERROR else []


def _kronecker(layers: Sequence[Kronecker], shares: Sequence[float]) -> tuple[Layer, float]:
    """The nearest Kronecker product (Van Loan and Pitsianis, 1993), and the energy that it misses.

    If each part is flattened to a vector, Σ w · A ⊗ B has the same entries as the matrix
    M = Σ w · a · bᵀ. So the nearest single product is the first singular component of M. Its outer
    part is a weighted sum of the A, and its inner part is a weighted sum of the B.
    """
    outers, inners = [x.outer for x in layers], [x.inner for x in layers]
    a, b = (
        precise(torch.stack([x.dense().flatten() for x in parts])) for parts in (outers, inners)
    )
    w = a.new_tensor([share * x.scale for share, x in zip(shares, layers, strict=True)])
    inner_products = (b @ b.T) * w * w[:, None]
    # M is too large to build. Its first left singular vector is `basis @ first`.
    basis, coordinates = torch.linalg.qr(a.T)
    first = torch.linalg.eigh(coordinates @ inner_products @ coordinates.T).eigenvectors[:, -1]
    inner_mix = w * (a @ (basis @ first))
    inner_mix *= 1 if inner_mix[0] >= 0 else -1  # An eigenvector's sign is arbitrary.
    inner = _weighted_sum(inners, inner_mix)
    # The inner part may have been truncated, so we fit the outer part to what it really is.
    along_inner = w * (b @ precise(inner.dense().flatten()))
    outer = _weighted_sum(outers, along_inner / along_inner.norm().clamp(min=1e-300))
    own_a, own_b = (precise(part.dense().flatten()) for part in (outer, inner))
    product = float(along_inner @ (a @ own_a))
    energy = float(own_a.square().sum() * own_b.square().sum())
    total = float((inner_products * (a @ a.T)).sum())
    return _rescaled(Kronecker(outer, inner), product, energy, total)


def _hadamard(layers: Sequence[Hadamard], shares: Sequence[float]) -> tuple[Layer, float]:
    """A layer near to the mean of LoHa layers, and the energy by which it misses the mean.

    It is the product of the means of their two parts, or plain factors if those are nearer.
    """
    exact = reduce(torch.add, (x.dense().mul_(w) for x, w in zip(layers, shares, strict=True)))
    total = _dot(exact, exact)

    def rescaled(layer: Layer) -> tuple[Layer, float]:
        change = layer.dense()
        return _rescaled(layer, _dot(change, exact), _dot(change, change), total)

    mix = torch.tensor(shares)
    first = _weighted_sum([x.first for x in layers], mix * torch.tensor([x.scale for x in layers]))
    second = _weighted_sum([x.second for x in layers], mix)
    candidates = [rescaled(Hadamard(first.low_rank(), second.low_rank()))]
    if candidates[0][1] > _GOOD_ERROR**2 * total:
        factors = Dense(exact, kernel=first.kernel).low_rank()
        if sum(x.rank for x in layers) < factors.rank:
            factors = side_by_side(_in_float32(layers), shares)
        candidates.append(rescaled(_truncated(factors, first.rank + second.rank)))
    return min(candidates, key=lambda candidate: candidate[1])


def _rescaled(layer: Layer, product: float, energy: float, total: float) -> tuple[Layer, float]:
    """Scales a layer to be as near to the mean as possible. Also returns the energy it misses by.

    `product` is its inner product with the mean, `energy` its own energy, and `total` the mean's.
    """
    scale = product / energy if energy else 0.0
    return replace(layer, scale=layer.scale * scale), max(total - scale * product, 0.0)


def _weighted_sum(parts: Sequence[_Part], mix: Tensor) -> Dense | LowRank:
    """The weighted sum of some parts. It is dense if one is, and else keeps their top rank."""
    weights = mix.tolist()
    if any(isinstance(part, Dense) for part in parts):
        terms = (part.dense() * weight for part, weight in zip(parts, weights, strict=True))
        return Dense(reduce(torch.add, terms), kernel=parts[0].kernel)
    return _truncated(side_by_side(_in_float32(parts), weights), max(part.rank for part in parts))


def _in_float32(layers: Sequence[Layer]) -> list[LowRank]:
    return [map_factors(layer.low_rank(), Tensor.float) for layer in layers]


def _truncated(layer: LowRank, rank: int) -> LowRank:
    resized, _ = resize(Lora({"part": layer}), rank=rank, device=layer.up.device)
    return resized.layers["part"].low_rank()


def _dot(a: Tensor, b: Tensor) -> float:
    return float(precise(a * b).sum())
