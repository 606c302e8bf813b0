"""The batched SVD on Triton, by one of three methods: `narrow`, `short`, or that of `steps`."""

from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.layout import followable
from ..reference import Factors
from . import narrow, short
from .plan import Plan, Run, Wanted, cached_plan


def _planned(
    a: Tensor, wanted: Wanted, invariant: bool, block_m: int | None
) -> tuple[Tensor, Plan]:
    a, layout = followable(a)
    card = card_of(a.device)
    return a, cached_plan(*a.shape, layout, a.dtype, a.device, card, wanted, invariant, block_m)


def svd(
    a: Tensor,
    block_m: int | None = None,
    sweeps: int = 6,
    *,
    wanted: Wanted = "everything",
    batch_invariant: bool = False,
) -> Factors:
    """(U, S, Vh) of a batch of tall matrices. `sweeps` bounds the work on 2 or 3 columns."""
    batch, m, n = shape = a.shape
    writes_u = True
    if narrow.fits(a, block_m):
        run: Run = narrow.launch(shape, a.stride(), a.dtype, a.device, sweeps)
    elif m <= short.MOST_ROWS:
        run = short.launch(shape, a.stride(), a.dtype, a.device)
    else:
        a, plan = _planned(a, wanted, batch_invariant, block_m)
        run, writes_u = plan.run, len(plan.steps) > 1
    s, vh = a.new_empty(batch, n), a.new_empty(batch, n, n)
    u = a.new_empty(batch, m, n) if writes_u else s
    run(a, u, s, vh)
    return u, s, vh


def svdvals(a: Tensor) -> Tensor:
    return svd(a, wanted="values")[1]


def batch_invariant_svd(a: Tensor, wanted: Wanted = "everything") -> Factors:
    """`svd` with the same bits for a matrix in any batch."""
    return svd(a.contiguous(), wanted=wanted, batch_invariant=True)


def orthonormalise(a: Tensor) -> Tensor:
    """One pass of Cholesky QR over a contiguous batch, in place. It keeps the span of the first
    columns, and is exact only as far as they are independent."""
    a, plan = _planned(a, "span", True, None)
    plan.run(a, a, a, a)
    return a
