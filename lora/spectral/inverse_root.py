"""A matrix's inverse square root as a short sum of inverses: A^-½ ≈ Σ weight · (A + shift)⁻¹.

A^-½ is (2/π) ∫ (A + t²)⁻¹ dt over all positive t. With t a Jacobi elliptic function, the midpoint
rule needs only about ten points (Hale, Higham and Trefethen, SIAM J. Numer. Anal. 46, 2008).
"""

import math

import numpy as np

_ERROR = 1e-7
_MEANS = 12  # the arithmetic-geometric mean doubles its digits with each


def inverse_root_terms(least: float, most: float) -> list[tuple[float, float]]:
    """Each (shift, weight), for a symmetric matrix with eigenvalues from `least` to `most`."""
    ratio = least / most
    count = math.ceil(math.log(4 / _ERROR) * math.log(16 / ratio) / (2 * math.pi**2))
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
