"""Orthogonal Procrustes on balanced factors: the rotation that brings one LoRA nearest another."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import to_device

# Below this share of the largest possible, a singular value of the cross product is noise.
_UNDECIDED = 1e-6


def polar(backend: Backend, a: Tensor) -> Tensor:
    u, _, vh = backend.svd(a)
    return backend.matmul(u, vh)


def best_rotation(backend: Backend, cross: Tensor, size: Tensor, ranks: Tensor) -> Tensor:
    """The orthogonal R with the greatest tr(Rᵀ · cross). It keeps the first `ranks` columns apart
    from the padding, and `size` (batch,) is about the largest that `cross` could be.

    At unequal ranks, or where the two share nothing, part of R is free. It is then taken from a
    fixed matrix, because the SVD's own choice would depend on rounding errors.
    """
    matmul, width = backend.matmul, cross.shape[-1]
    u, s, vh = backend.svd(cross)
    decided = (s > _UNDECIDED * size[:, None]).float()
    known = matmul(u * decided[:, None, :], vh)
    identity = torch.eye(width, dtype=cross.dtype, device=cross.device)
    live = torch.arange(width, device=cross.device) < ranks[:, None]
    fixed = torch.where(
        live[:, :, None] & live[:, None, :], _generic(width, cross.device), identity
    )
    free_left, free_right = identity - matmul(known, known.mT), identity - matmul(known.mT, known)
    return polar(backend, known + matmul(matmul(free_left, fixed), free_right))


def _generic(width: int, device: torch.device) -> Tensor:
    """A matrix with no structure, whose corner does not depend on `width`."""
    rows, columns = np.ogrid[1 : width + 1, 1 : width + 1]
    return to_device(np.sin(rows**2 * columns + np.sqrt(2) * columns**2).astype(np.float32), device)
