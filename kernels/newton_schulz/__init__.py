"""Square roots of symmetric positive matrices by matrix products alone."""

from torch import Tensor

from ..runtime.arguments import check_count, check_floats, restored, working
from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import operator
from . import reference


@operator(
    "square_roots(Tensor g, int iters, float ridge) -> (Tensor, Tensor)",
    lambda g, *_: (g.new_empty(g.shape), g.new_empty(g.shape)),
    reference.roots,
)
def roots(g: Tensor, iters: int, ridge: float) -> tuple[Tensor, Tensor]:
    """(G^½, G^-½) of a batch in the `working` form.

    The derivative is that of the products themselves, so repeated eigenvalues are harmless.
    """
    if g.numel() and uses_triton(g.device):
        kernel = triton_code("newton_schulz.fused")
        if g.shape[1] * g.dtype.itemsize <= kernel.MOST_ROW_BYTES:
            return kernel.roots(g, iters, ridge)
    return reference.roots(g, iters, ridge)


def newton_schulz_invsqrt(G: Tensor, iters: int = 10) -> Tensor:
    """G^-½ of symmetric positive definite matrices G, (..., n, n), in `iters` steps.

    Ten steps converge up to a condition of about 1e4; each further step multiplies that by 5.
    """
    check_floats("G", G, "(..., n, n)", 2)
    if G.shape[-1] != G.shape[-2]:
        raise ValueError(f"G must have the shape (..., n, n), not {tuple(G.shape)}")
    check_count("iters", iters, 1)
    return restored(roots(working(G), iters, 0.0)[1], G)
