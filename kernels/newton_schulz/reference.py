"""The coupled Newton-Schulz iteration for G^½ and G^-½, with each step scaled to gain the most."""

import math
from functools import cache

import torch
from torch import Tensor

from ..matmul import matmul

# A step with more gain sends the largest eigenvalues near zero, where rounding would grow.
_MOST_GAIN = 1.6


def _climb(low: float, iters: int) -> tuple[list[float], float]:
    """The best gains for square roots of eigenvalues in [low, 1], and where `low` ends up."""
    schedule = []
    for _ in range(iters):
        gain = min(_MOST_GAIN, math.sqrt(3 / (1 + low + low * low)))
        low = gain * low * (3 - (gain * low) ** 2) / 2
        schedule.append(gain)
    return schedule, low


@cache
def gains(iters: int, dtype: torch.dtype) -> list[float]:
    """The schedule that converges in `iters` steps over the widest range of eigenvalues."""
    eps = torch.finfo(dtype).eps
    low = math.sqrt(eps) / 4
    while low < 0.5 and 1 - _climb(low, iters)[1] > 4 * eps:
        low *= 1.1
    return _climb(low, iters)[0]


def roots(g: Tensor, iters: int, ridge: float) -> tuple[Tensor, Tensor]:
    """(G^½, G^-½), after adding `ridge` times a bound on G's largest eigenvalue to its diagonal."""
    if not g.numel():
        return g.clone(), g.clone()
    bound = g.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)
    bound = torch.where(bound > 0, bound, 1)
    eye = torch.eye(g.shape[-1], dtype=g.dtype, device=g.device).expand_as(g)
    y, z = g / bound + ridge * eye, eye
    for gain in gains(iters, g.dtype):
        t = gain * (1.5 * eye - 0.5 * gain**2 * matmul(z, y))
        y, z = matmul(y, t), matmul(t, z)
    return y * bound.sqrt(), z / bound.sqrt()
