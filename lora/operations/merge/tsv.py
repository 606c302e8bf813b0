"""Task Singular Vectors (Gargiulo et al., arXiv 2412.00081), weighted by strength.

It makes the inputs' singular vectors orthogonal to each other, so that they interfere less. With X
those of one side, the paper takes the polar factor of X. Here it is X·W·(W·G·W)^-½, with W = √S so
that weak components give way most, and G = XᵀX with a floor under its eigenvalues.
"""

import torch
from torch import Tensor

from ...core.layers import LowRank
from ...spectral import Ragged
from ...spectral.forms import Factors
from ...spectral.inverse_root import inverse_root_terms
from ...spectral.rotation import polar
from .inputs import BatchInputs, LayerInputs

# Directions that inputs share give small eigenvalues, whose inverse would inflate their noise.
_FLOOR = 0.3


def merge_batch(inputs: BatchInputs) -> Factors:
    backend, (u, s, v) = inputs.backend, inputs.joined_svds()

    def orthogonal(x: Ragged) -> Ragged:
        p, eigenvalues, _ = backend.svd(backend.cross(x, x))
        root = eigenvalues.clamp(min=_FLOOR).sqrt()[:, None, :]
        rotation = polar(backend, s.sqrt()[:, :, None] * p * root)
        return backend.multiply(x, backend.matmul(p / root, rotation.mT), x.widths)

    return Factors(backend, orthogonal(u), orthogonal(v), s)


def merge_layer(inputs: LayerInputs) -> LowRank:
    svds, scale = inputs.svds()
    if not svds:
        return inputs.weighted_sum()
    u, s, v = (torch.cat(parts, -1) for parts in zip(*svds, strict=True))
    return inputs.as_layer(_orthogonal(u, s) * s, _orthogonal(v, s), scale)


def _orthogonal(x: Tensor, s: Tensor) -> Tensor:
    """X·W·(W·G·W)^-½, with no matrix larger than X.

    With X·W = Q·B, W·G·W is the diagonal matrix floor·S plus Bᵀ·diag(excess)·B. Its inverse root
    is a sum of shifted inverses, and Woodbury's identity gives each at the size of B's rows.
    """
    q, lengths, rows = torch.linalg.svd(x, full_matrices=False)
    b, excess = lengths[:, None] * rows * s.sqrt(), (1 - _FLOOR / lengths**2).clamp(min=0)
    least, most = _FLOOR * float(s.min()), max(_FLOOR, float(lengths[0]) ** 2) * float(s.max())
    identity, total = torch.eye(len(b), dtype=b.dtype, device=b.device), torch.zeros_like(b)
    for shift, weight in inverse_root_terms(least, most):
        divided = b / (_FLOOR * s + shift)
        total.addmm_(torch.linalg.inv(identity + divided @ b.T * excess), divided, alpha=weight)
    return q @ total
