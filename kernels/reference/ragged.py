"""The operations of `Backend`, one matrix at a time, so that no result depends on the batch.

On a CPU, batching would gain nothing. On any device the small matrices are decomposed on the CPU,
where that takes a fraction of the time.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ragged import Ragged
from .matmul import precise, with_float64

_EPSILON = torch.finfo(torch.float64).eps
# The columns in a band of a Gram matrix: a multiple of the tiles that CPU libraries multiply.
_BAND = 24
# A CPU multiplies by fewer columns than this several times faster when they are rows.
_NARROW = 16


def bucket(width: int) -> int:
    return width


def _product(a: Tensor, b: Tensor) -> Tensor:
    plain = a.is_cpu and torch.get_float32_matmul_precision() == "highest"
    if plain and not torch.is_autocast_enabled("cpu"):
        return a.float() @ b.to(torch.float32, copy=True)  # a copy is aligned in any batch
    return (precise(a) @ precise(b)).float()


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.zeros(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
    for slot, a, b in zip(out, x.tall(), y.tall(), strict=True):
        slot[: a.shape[1], : b.shape[1]] = _product(a.T, b)
    return out


def multiply(x: Ragged, maps: Tensor, out: Ragged) -> None:
    for a, right, slot in zip(x.tall(), maps, out.tall(), strict=True):
        b = right[: a.shape[1], : slot.shape[1]]
        by_rows = out.transposed or b.shape[1] < _NARROW
        slot.copy_(_product(b.T.clone(), a.T).T if by_rows else _product(a, b))


def join(parts: Sequence[Ragged], out: Ragged) -> None:
    for slot, *pieces in zip(out.tensors, *(part.tensors for part in parts), strict=True):
        torch.cat([piece.to(out.dtype) for piece in pieces], 0 if out.transposed else 1, out=slot)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    pairs = zip(a.cpu(), b.cpu(), strict=True)
    return torch.stack([_product(x.clone(), y) for x, y in pairs]).to(a.device)


def _each(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """`function` of each matrix in float64; NaN for a matrix that is not finite."""
    matrices = batch.cpu()
    poison = (0 * matrices).sum((1, 2), keepdim=True)
    results = [
        function(a.to(torch.float64, copy=True)).float() for a in matrices.nan_to_num(0, 0, 0)
    ]
    return torch.stack(results).add_(poison)


def _packed_svd(a: Tensor) -> Tensor:
    """U, S and Vh one above the other; in float64, a Gram matrix keeps float32's accuracy."""
    squares, v = torch.linalg.eigh(a.T @ a)
    s, v = squares.flip(0).clamp_min(0).sqrt(), v.flip(1)
    if s[-1] > 1e-4 * s[0]:
        u = a @ v / s
    else:  # QR corrects the short columns and completes a null space
        q, r = torch.linalg.qr(a @ v)
        u = q * torch.where(r.diagonal() < 0, -1, 1)
    return torch.cat([u, s[None], v.T])


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    u, s, vh = _each(_packed_svd, a).to(a.device).split([a.shape[1], 1, a.shape[2]], 1)
    return u, s[:, 0], vh


def svdvals(a: Tensor) -> Tensor:
    def values(a: Tensor) -> Tensor:
        return torch.linalg.eigvalsh(a.T @ a).flip(0).clamp_min(0).sqrt()[None]

    return _each(values, a)[:, 0].to(a.device)


def _cholesky(gram: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(gram)
    lift = 16 * _EPSILON
    while failed:  # singular, or indefinite by rounding: lift the diagonal by rounding errors
        empty = gram.diagonal() == 0
        lifted = gram + torch.diag(lift * gram.diagonal() + empty)
        factor, failed = torch.linalg.cholesky_ex(lifted)
        factor[empty] = 0
        lift *= 8
    return factor


def _lower_gram(a: Tensor, out: Tensor) -> None:
    """The lower triangle of AᵀA, all that a Cholesky factor needs, and little of the rest."""
    a = precise(a.float())  # a CPU widens half precision faster in two steps
    width = a.shape[1]
    step = _BAND if a.is_cpu else max(1, width)
    for start in range(0, width, step):
        stop = min(start + step, width)
        out[start:width, start:stop] = a[:, start:].T @ a[:, start:stop]


def root(x: Ragged) -> Tensor:
    """F with F Fᵀ = XᵀX, as accurate as a QR decomposition."""
    device = with_float64(torch.empty(0, device=x.device)).device
    grams = torch.zeros(len(x), x.width, x.width, dtype=torch.float64, device=device)
    for slot, a in zip(grams, x.tall(), strict=True):
        _lower_gram(a, slot)
    # A matrix that is not finite has no factor: zero stands in for it.
    grams = grams.cpu()
    poison = (0 * grams.diagonal(dim1=1, dim2=2)).sum(1).float()[:, None, None]
    grams[poison.flatten().isnan()] = 0
    return torch.stack([_cholesky(gram).float() for gram in grams]).add_(poison).to(x.device)
