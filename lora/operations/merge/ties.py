"""TIES (Yadav et al., arXiv 2306.01708) in one basis: KnOTS (Stoica et al., arXiv 2410.19735).

Each input is written in a basis of all inputs' outputs. It keeps the largest `density` of these
coordinates. Each coordinate then takes the sign of their sum, and the mean of those with that sign.
"""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ...core.layers import LowRank
from ...spectral import NULL, Ragged, to_device
from ...spectral.forms import Factors
from .inputs import BatchInputs, LayerInputs


def merge_batch(inputs: BatchInputs) -> Factors:
    """All layers of the batch must have one input size."""
    backend, width, (u, s, v) = inputs.backend, inputs.width, inputs.joined_svds()
    batch, size = len(v), int(v.heights[0])
    # The shared basis Q is the left singular vectors of [ΔW₁ … ΔWₙ]. We get it from the smaller
    # matrix U·diag(s), whose SVD is Q·σ·Rᵀ.
    identity = Ragged([torch.eye(width, dtype=s.dtype, device=s.device)] * batch, width=width)
    sigma, to_q, r, _ = backend.product_svd(u, identity, s)
    masks = [inputs.comes_from(part) for part in range(len(inputs.parts))]
    # A layer that only one input changes has no conflict, so all of its entries are kept.
    changing = reduce(torch.add, [(mask[:, :, 0] & (s > 0)).any(1).int() for mask in masks])
    counts = (sigma > 0).sum(1).cpu().numpy() * size
    kept = np.where(changing.cpu().numpy() > 1, np.round(inputs.density * counts), counts)

    # Each input in the shared basis: Qᵀ·ΔWᵢ, with all of its entries in one row for each layer.
    sides = [backend.multiply(v, r * sigma[:, None, :] * mask) for mask in masks]
    entries = [side.buffer.view(batch, -1)[:, : width * size] for side in sides]
    for x in entries:
        _trim(x, np.maximum(kept, 1).astype(np.int64))
    sign = reduce(torch.add, entries).sign()
    agreeing = reduce(torch.add, [(x * sign > 0).float() for x in entries])
    mean = reduce(torch.add, [x * (x * sign > 0) for x in entries]) / agreeing.clamp(min=1)
    entries[0].copy_(mean)  # This is a view of `sides[0]`, which becomes the result's `down`.
    return Factors(backend, backend.multiply(u, to_q), sides[0], torch.ones_like(s))


def merge_layer(inputs: LayerInputs) -> LowRank:
    svds, scale = inputs.svds()
    if len(svds) < 2:
        return inputs.weighted_sum()
    basis, sigma, _ = torch.linalg.svd(torch.cat([u * s for u, s, _ in svds], 1), False)
    basis = basis[:, sigma > NULL * sigma.norm()]
    # For each coordinate, the sum and the count of the positive entries, and of the negative.
    sums, counts = basis.new_zeros(2, 2, basis.shape[1], len(svds[0][2]))
    for u, s, v in svds:
        x = basis.T @ (u * s) @ v.T
        _trim(x.view(1, -1), np.array([max(1, round(inputs.density * x.numel()))]))
        for side, part in enumerate((x.clamp(min=0), x.clamp(max=0))):
            sums[side] += part
            counts[side] += part != 0
    means, sign = sums / counts.clamp(min=1), sums.sum(0)
    return inputs.as_layer(basis, (means[0] * (sign > 0) + means[1] * (sign < 0)).T, scale)


def _trim(x: Tensor, kept: np.ndarray) -> None:
    """Keeps the `kept[i]` largest entries of row i, and sets the others to zero."""
    size, least = x.abs(), x.new_empty(len(x))
    for count in np.unique(kept).tolist():
        rows = to_device(np.flatnonzero(kept == count), x.device)
        least[rows] = size[rows].kthvalue(x.shape[1] - count + 1, dim=1).values
    x.masked_fill_(size < least[:, None], 0)
