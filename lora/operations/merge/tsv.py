"""Task Singular Vectors (Gargiulo et al., arXiv 2412.00081), weighted by strength.

It makes the inputs' singular vectors orthogonal to each other, so that they interfere less. With X
those of one side, the paper takes the polar factor of X. Here it is X·W·(W·G·W)^-½, with W = √S so
that weak components give way most, and G = XᵀX with a floor under its eigenvalues.
"""

from ...spectral import Ragged
from ...spectral.forms import Factors
from ...spectral.rotation import polar
from .inputs import Inputs, Merged

# Directions that inputs share give small eigenvalues, whose inverse would inflate their noise.
_FLOOR = 0.3


def merge(inputs: Inputs) -> Merged:
    backend, (u, s, v) = inputs.backend, inputs.stacked()

    def orthogonal(x: Ragged) -> Ragged:
        p, eigenvalues, _ = backend.svd(backend.cross(x, x))
        root = eigenvalues.clamp(min=_FLOOR).sqrt()[:, None, :]
        rotation = polar(backend, s.sqrt()[:, :, None] * p * root)
        return backend.multiply(x, backend.matmul(p / root, rotation.mT), x.widths)

    return Merged(Factors(backend, orthogonal(u), orthogonal(v), s))
