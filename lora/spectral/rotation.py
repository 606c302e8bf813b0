"""The orthogonal Procrustes problem: the rotation that brings some factors nearest to others."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import to_device

# A singular value of XᵀY is rounding noise if it is below this share of the largest possible.
_NOISE = 1e-6


def polar(backend: Backend, a: Tensor) -> Tensor:
    """The orthogonal matrix that is nearest to each matrix of a batch."""
    u, _, vh = backend.svd(a)
    return backend.matmul(u, vh)


def best_rotation(backend: Backend, cross: Tensor, size: Tensor, ranks: Tensor) -> Tensor:
    """For each layer, the orthogonal R that brings X · R nearest to Y.

    If X and Y differ in rank or share no direction, many rotations are equally good, and the SVD
    would pick one by its rounding errors. So that part of R is taken from a fixed matrix.

    Args:
        backend: Computes the products and the SVDs.
        cross: XᵀY, as (batch, width, width).
        size: About the largest that each XᵀY could be, as (batch,).
        ranks: How many columns are not padding, as (batch,). R does not mix them with the padding.
    """
    matmul, width = backend.matmul, cross.shape[-1]
    u, s, vh = backend.svd(cross)
    determined = matmul(u * (s > _NOISE * size[:, None]).float()[:, None, :], vh)
    identity = torch.eye(width, dtype=cross.dtype, device=cross.device)
    used = torch.arange(width, device=cross.device) < ranks[:, None]
    # This matrix has no structure, and its entries do not depend on the width.
    i, j = np.ogrid[1 : width + 1, 1 : width + 1]
    fixed = to_device(np.sin(i**2 * j + np.sqrt(2) * j**2).astype(np.float32), cross.device)
    fixed = torch.where(used[:, :, None] & used[:, None, :], fixed, identity)
    free_left = identity - matmul(determined, determined.mT)
    free_right = identity - matmul(determined.mT, determined)
    return polar(backend, determined + matmul(matmul(free_left, fixed), free_right))
