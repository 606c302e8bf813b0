"""Task Singular Vectors (Gargiulo et al., arXiv 2412.00081), weighted by strength.

It makes the inputs' singular vectors orthogonal to each other, so that they interfere less. With X
those of one side, the paper takes the polar factor of X. Here it is X·W·(W·G·W)^-½, with W = √S so
that weak components give way most, and G = XᵀX with a floor under its eigenvalues.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.layers import LowRank
from ...spectral import Ragged
from ...spectral.forms import Factors
from ...spectral.rotation import polar
from .inputs import BatchInputs, LayerInputs

# Directions that inputs share give small eigenvalues, whose inverse would inflate their noise.
_FLOOR = 0.3
_ROOT_ERROR = 1e-7  # of the approximation in `_inverse_root_terms`
_MEANS = 12  # steps of the arithmetic-geometric mean, each of which doubles its correct digits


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
    for shift, weight in _inverse_root_terms(least, most):
        divided = b / (_FLOOR * s + shift)
        total.addmm_(torch.linalg.inv(identity + divided @ b.T * excess), divided, alpha=weight)
    return q @ total


def _inverse_root_terms(least: float, most: float) -> list[tuple[float, float]]:
    """Pairs (shift, weight) with A^-½ ≈ Σ weight · (A + shift)⁻¹, for eigenvalues in this range.

    A^-½ is (2/π) ∫ (A + t²)⁻¹ dt over all positive t. With t a Jacobi elliptic function, the
    midpoint rule needs ten points or so (Hale, Higham, Trefethen, SIAM J. Numer. Anal. 46, 2008).
    """
    ratio = least / most
    count = math.ceil(math.log(4 / _ROOT_ERROR) * math.log(16 / ratio) / (2 * math.pi**2))
    arithmetic, geometric, steps = 1.0, math.sqrt(ratio), []
    for _ in range(_MEANS):
        steps.append((arithmetic - geometric) / (arithmetic + geometric))
        arithmetic, geometric = (arithmetic + geometric) / 2, math.sqrt(arithmetic * geometric)
    # The amplitude at each midpoint of a quarter period, by Landen's transformation.
    angles = 2**_MEANS * math.pi / 2 * (np.arange(count) + 0.5) / count
    for step in reversed(steps):
        angles = (angles + np.arcsin(step * np.sin(angles))) / 2
    sn, cn = np.sin(angles), np.cos(angles)
    weights = np.sqrt(least * (cn**2 + ratio * sn**2)) / (cn**2 * arithmetic * count)
    return list(zip((least * (sn / cn) ** 2).tolist(), weights.tolist(), strict=True))
