"""The batched SVD on Triton.

`narrow` and `short` take the smallest matrices in one launch. Of the others, `square` takes those
that are square, and `tall` brings the rest down to square ones.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.launch import compiled_together
from ...runtime.layout import followable
from ...runtime.replay import Replayed
from ..reference import Factors
from . import narrow, short
from .square import Problem, Square
from .tall import Tall

_MOST_SCRATCH = 1 << 32  # bytes. A larger batch goes in parts.
Run = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # given A, it writes U, S and Vh
Method = Callable[[Problem], Square | Tall]


def svd(
    a: Tensor,
    block_m: int | None = None,
    sweeps: int = 6,
    *,
    count: int | None = None,
    batch_invariant: bool = False,
) -> Factors:
    """(U, S, Vh) of a batch with m ≥ n. `sweeps` bounds the work on 2 or 3 columns.

    With a `count`, U and Vh may have only that many vectors. With `batch_invariant`, a matrix has
    the same bits in any batch.
    """
    batch, m, n = shape = a.shape
    if narrow.fits(a, block_m):
        run: Run = narrow.launch(shape, a.stride(), a.dtype, a.device, sweeps)
        count = n
    elif m <= short.MOST_ROWS:
        run, count = short.launch(shape, a.stride(), a.dtype, a.device), n
    else:
        if count is None or (count and m > n):  # `Tall` finds all vectors, or none.
            count = n
        a, problem = _problem(a, count, batch_invariant, block_m)
        run = _prepared(problem, Square if m == n else Tall)
    u, s, vh = a.new_empty(batch, m, count), a.new_empty(batch, n), a.new_empty(batch, count, n)
    run(a, u, s, vh)
    return u, s, vh


def svdvals(a: Tensor) -> Tensor:
    return svd(a, count=0)[1]


def batch_invariant_svd(a: Tensor, count: int | None = None) -> Factors:
    return svd(a.contiguous(), count=count, batch_invariant=True)


def orthonormalise(a: Tensor) -> Tensor:
    """One pass of Cholesky QR over a contiguous batch, in place. It keeps the span of the first
    columns, and is exact only as far as they are independent."""
    a, problem = _problem(a, 0, True, None)
    run = _prepared(replace(problem, only_span=True), Tall)
    run(a, a, a, a)  # Y goes to U; S and Vh are not used
    return a


def _problem(a: Tensor, count: int, invariant: bool, block_m: int | None) -> tuple[Tensor, Problem]:
    a, layout = followable(a)
    (batch, m, n), card = a.shape, card_of(a.device)
    return a, Problem(batch, m, n, layout, a.dtype, a.device, card, count, invariant, block_m)


@lru_cache(maxsize=256)
def _prepared(problem: Problem, method: Method) -> Run:
    launches = method(problem)
    # A part has a multiple of four matrices, so that it is aligned like the whole.
    most = max(4, problem.batch * _MOST_SCRATCH // launches.scratch_bytes // 4 * 4)
    if problem.batch > most:
        return partial(_in_parts, problem, method, most)

    def launch_all(*tensors: Tensor) -> None:
        compiled_together(partial(launches, *tensors))

    # The invariant batches are a LoRA's. They are seldom in the same place twice.
    start = launch_all if problem.batch_invariant else Replayed(launch_all)

    def run(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
        peaks = s  # Any tensor will do where none is read.
        if launches.needs_peaks:
            peaks = torch.linalg.vector_norm(a, torch.inf, (1, 2))
        start(a, u, s, vh, peaks, a.new_empty(launches.scratch_bytes, dtype=torch.uint8))

    return run


def _in_parts(problem: Problem, method: Method, most: int, *tensors: Tensor) -> None:
    for part in zip(*(x.split(most) for x in tensors), strict=True):
        _prepared(replace(problem, batch=len(part[0])), method)(*part)
