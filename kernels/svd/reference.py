"""SVDs of batches of tall matrices that take any scale, and keep a NaN to its own matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.precision import precise

Factors = tuple[Tensor, Tensor, Tensor]


def _tamed(a: Tensor) -> tuple[Tensor, Tensor]:
    """The batch with entries of at most 1, and each matrix's scale: NaN if it is not finite."""
    peak = torch.linalg.vector_norm(a, torch.inf, (-2, -1), keepdim=True)
    scale = torch.where(peak == 0, 1, peak + 0 * peak)
    return (a / scale).nan_to_num_(0), scale


def _guarded(decompose: Callable[[Tensor], Factors], a: Tensor, like: Tensor) -> Factors:
    tame, scale = _tamed(a)
    u, s, vh = decompose(tame)
    u, s, vh = (x.to(like.dtype).to(like.device) for x in (u, s * scale[..., 0], vh))
    poison = (0 * scale).to(like.dtype).to(like.device)
    return u.add_(poison), s, vh.add_(poison)


def _accurate(a: Tensor) -> Tensor:
    # LAPACK is accurate in float32; the Jacobi method that torch runs on a GPU is not.
    return a if a.device.type == "cpu" else precise(a)


def svd(a: Tensor) -> Factors:
    return _guarded(lambda x: torch.linalg.svd(x, full_matrices=False), _accurate(a), a)


def svdvals(a: Tensor) -> Tensor:
    tame, scale = _tamed(_accurate(a))
    return (torch.linalg.svdvals(tame) * scale[..., 0]).to(a.dtype).to(a.device)


def _through_gram(a: Tensor) -> Factors:
    v = torch.linalg.eigh(a.mT @ a).eigenvectors.flip(-1)
    # A V / S is not orthonormal where S is small. QR mends that and completes a null space.
    q, r = torch.linalg.qr(a @ v)
    diagonal = r.diagonal(dim1=-2, dim2=-1)
    s, order = diagonal.abs().sort(descending=True, stable=True)
    u = q * torch.where(diagonal < 0, -1, 1)[..., None, :]
    return u.take_along_dim(order[..., None, :], -1), s, v.mT.take_along_dim(order[..., None], -2)


def gram_eigh_svd(a: Tensor) -> Factors:
    return _guarded(_through_gram, precise(a), a)
