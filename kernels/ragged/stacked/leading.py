"""The first singular components of square matrices, by subspace iteration in float32.

A matrix is done when the residuals of its components are down to rounding. One whose spectrum is
too flat or too steep for that gets the whole SVD, so the result never rests on a guess.
"""

import torch
from torch import Tensor

from ...runtime.precision import product_dtype
from ...svd.reference import Factors
from . import cores
from .roots import shifted_cholesky

_WARM_UP = 4  # plain steps, before the least singular value in the block is worth measuring
_ROUNDS, _STEPS = 3, 12
# The residual that a component may have: shares of the largest singular value, and of its own.
_OF_LARGEST, _OF_OWN = 1e-6, 3e-6
# Under this share of the matrix's norm, what the components leave may be only their own rounding.
_LEAST_REST = 1e-4


def leading_svd(a: Tensor, count: int, block: int) -> Factors:
    """`count` components, from a basis of `block`. One more column of s is the norm of the rest."""
    c, norms = cores.normalised(a, product_dtype(a.device))
    generator = torch.Generator(a.device).manual_seed(0)
    start = torch.randn(c.shape[2], block, generator=generator, dtype=c.dtype, device=a.device)
    x = _iterate(c, start.expand(len(c), -1, -1), c.new_zeros(1), _WARM_UP)
    least = torch.linalg.vector_norm(torch.bmm(c, x), dim=1).amin(1)
    u, s, vh = _converge(c, x, least, count, _ROUNDS)
    return u, (s * norms[:, 0]).float(), vh


def _converge(c: Tensor, x: Tensor, least: Tensor, count: int, rounds: int) -> Factors:
    """From the basis x, whose weakest singular value is about `least`."""
    if not rounds:
        u, s, vh = cores.first_components(c, count)
        return u, torch.cat([s[:, :count], s[:, count:].norm(dim=1, keepdim=True)], 1), vh
    # The unwanted eigenvalues of CᵀC lie between 0 and about least². The shift centres them on 0.
    x = _iterate(c, x, least.square()[:, None, None] / 2, _STEPS)
    x = _orthonormalise(x)  # once more, for the last digits
    u, values, turn = cores.first_components(torch.bmm(c, x), x.shape[2])
    x = torch.bmm(x, turn.mT.to(c.dtype))
    u, s, v = u[:, :, :count].to(c.dtype), values[:, None, :count], x[:, :, :count]

    # C v = s u holds by construction. NaN does not pass.
    residuals = torch.linalg.vector_norm(torch.bmm(c.mT, u) - v * s, dim=1, keepdim=True)
    passed = (residuals <= _OF_LARGEST * s[:, :, :1] + _OF_OWN * s).all(2)[:, 0]
    rest = torch.linalg.matrix_norm(torch.baddbmm(c, u * s, v.mT, alpha=-1))
    passed &= ((rest > _LEAST_REST) & (values[:, -1] > 0)) | (rest == 0)
    u, s, vh = u.float(), torch.cat([s[:, 0], rest[:, None].float()], 1), v.mT.float()
    late = (~passed).nonzero()[:, 0]
    if len(late):
        u[late], s[late], vh[late] = _converge(
            c[late], x[late], values[late, -1], count, rounds - 1
        )
    return u, s, vh


def _iterate(c: Tensor, x: Tensor, shift: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        x = _orthonormalise(torch.bmm(c.mT, torch.bmm(c, x)).addcmul_(x, shift, value=-1))
    return x


def _orthonormalise(x: Tensor) -> Tensor:
    found = shifted_cholesky(torch.bmm(x.mT, x))
    return torch.bmm(x, (found.inverse().mT / found.lengths).nan_to_num_(0, 0, 0))
