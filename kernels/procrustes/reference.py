"""The means and covariances of two sets of points, and moving a set by a linear map."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..matmul import matmul


class Moments(NamedTuple):
    """Of X and Y, (batch, points, n). Products are of the centred points, each set divided by its
    unit, which keeps them in range."""

    means: Tensor  # (2, batch, 1, n)
    units: Tensor  # (2, batch, 1, 1)
    products: Tensor  # (3, batch, n, n): XᵀX, YᵀY, XᵀY


def moments(x: Tensor, y: Tensor, weights: Tensor | None = None) -> Moments:
    """`weights`, (batch, points, 1), sum to 1."""
    both = torch.stack([x, y])
    peaks = torch.linalg.vector_norm(both.detach(), torch.inf, (2, 3), keepdim=True)
    units = torch.where(peaks > 0, peaks, 1)
    means = both.mean(2, keepdim=True) if weights is None else (both * weights).sum(2, keepdim=True)
    centred = (both - means) / units
    left = centred if weights is None else centred * weights
    products = [matmul(left[i].mT, centred[j]) for i, j in ((0, 0), (1, 1), (0, 1))]
    return Moments(means, units, torch.stack(products))


def moved(x: Tensor, found: Moments, mapping: Tensor) -> tuple[Tensor, Tensor]:
    """X about its mean, times `mapping`, about Y's mean; and the cosine of that and Y, centred."""
    aligned = matmul(x - found.means[0], mapping) + found.means[1]
    (xx, yy, xy), mapping = found.products.detach(), mapping.detach()
    mapping = mapping / mapping.abs().amax((1, 2), keepdim=True).clamp_min(1e-37)
    squares = (matmul(xx, mapping) * mapping).sum((1, 2)) * yy.diagonal(0, 1, 2).sum(1)
    return aligned, (mapping * xy).sum((1, 2)) * squares.clamp_min(1e-37).rsqrt()
