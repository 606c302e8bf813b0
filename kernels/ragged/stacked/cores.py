"""SVDs of a batch of small matrices, in one call of a solver.

These are in float64, as the only solver that CUDA batches at any width is on the inside. Their
cost grows with the rank alone, and not with the size of a layer.
"""

import torch
from torch import Tensor

from ...svd.reference import Factors

# Before torch 2.12, CUDA's `eigh` takes matrices past 32 one at a time, which pays only past 512.
_GESVDA_WIDTHS = range(33, 513)
# Both are shares of a matrix's norm. Its float64 Gram matrix resolves no value under the first.
_NOISE, _LIFT = 1e-7, 2.0**-10


def first_components(a: Tensor, count: int) -> Factors:
    """All singular values of tall matrices, and `count` pairs of vectors.

    A value that is only noise is 0, and has a zero column in U.
    """
    unit, norms = _normalised(a)
    u, s, v = _components(unit, count)
    return _rescaled(u, s, v, norms)


def svd(a: Tensor) -> Factors:
    """Of tall matrices. U is orthonormal whatever the rank."""
    unit, norms = _normalised(a)
    u, s, v = _components(unit, a.shape[2])
    generator = torch.Generator(a.device).manual_seed(0)
    filler = torch.randn(a.shape[1:], generator=generator, dtype=u.dtype, device=a.device)
    return _rescaled(_orthonormal(torch.where(s[:, None] > 0, u, filler)), s, v, norms)


def _normalised(a: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices over their norms, and those as (batch, 1, 1), all in float64.

    A matrix that is not finite becomes zero, with a norm of NaN.
    """
    norms = torch.linalg.vector_norm(a, dim=(1, 2), keepdim=True, dtype=torch.float64)
    norms += 0 * norms
    return (a / norms).nan_to_num_(0, 0, 0), norms


def _components(unit: Tensor, count: int) -> Factors:
    """U, S and V, of matrices whose norms are 1 or 0."""
    v = _right_vectors(unit)
    columns = torch.bmm(unit, v)
    s = torch.linalg.vector_norm(columns, dim=1).cummin(1).values  # in order despite rounding
    first = s.masked_fill_(s <= _NOISE, 0)[:, None, :count]
    return torch.where(first > 0, columns[:, :, :count] / first, 0), s, v[:, :, :count]


def _right_vectors(unit: Tensor) -> Tensor:
    """V, the strongest first."""
    count, _, width = unit.shape
    if width in _GESVDA_WIDTHS:
        # `gesvda` refuses a matrix of low rank. These rows give it full rank, and leave V as it is.
        lift = _LIFT * torch.eye(width, dtype=unit.dtype, device=unit.device)
        lifted = torch.cat([unit, lift.expand(count, -1, -1)], 1)
        driver = "gesvda" if unit.is_cuda else None
        try:
            return torch.linalg.svd(lifted, full_matrices=False, driver=driver).Vh.mT
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:  # it did not converge, or this build of torch has no such driver
            pass
    return torch.linalg.eigh(torch.bmm(unit.mT, unit)).eigenvectors.flip(2)


def _orthonormal(u: Tensor) -> Tensor:
    """Q of a QR decomposition, by Cholesky QR twice: CUDA's own takes one matrix at a time."""
    q, failed = u, torch.zeros(len(u), dtype=torch.bool, device=u.device)
    for _ in range(2):
        lower, info = torch.linalg.cholesky_ex(torch.bmm(q.mT, q))
        q = torch.linalg.solve_triangular(lower.mT, q, upper=True, left=False)
        failed |= info != 0
    for i in failed.nonzero()[:, 0].tolist():
        basis, r = torch.linalg.qr(u[i])
        q[i] = basis * torch.where(r.diagonal() < 0, -1, 1)
    return q


def _rescaled(u: Tensor, s: Tensor, v: Tensor, norms: Tensor) -> Factors:
    """U, S and Vh in float32, all NaN where the norm is."""
    poison = (0 * norms).float()
    return u.float().add_(poison), (s * norms[:, 0]).float(), v.mT.float().add_(poison)
