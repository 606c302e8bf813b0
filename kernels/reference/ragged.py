"""The operations of `Backend`, one matrix at a time: on a CPU, batching them gains nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ragged import Ragged


def bucket(width):
    return width


def cross(x: Ragged, y: Ragged) -> Tensor:
    out = torch.zeros(len(x), x.width, y.width, device=x.device)
    for slot, a, b in zip(out, x.tall(), y.tall(), strict=True):
        slot[: a.shape[1], : b.shape[1]] = a.float().T @ b.float()
    return out


def multiply(x: Ragged, maps: Tensor, out: Ragged) -> None:
    for a, w, slot in zip(x.tall(), maps, out.tall(), strict=True):
        slot.copy_(a.float() @ w[: a.shape[1], : slot.shape[1]].contiguous())


def join(parts: Sequence[Ragged], out: Ragged) -> None:
    for slot, *pieces in zip(out.tensors, *(part.tensors for part in parts), strict=True):
        torch.cat(pieces, 0 if out.transposed else 1, out=slot)


def matmul(a, b):
    return (a.double() @ b.double()).float()


def svd(a):
    bad = ~a.isfinite().all(-1).all(-1)
    u, s, vh = torch.linalg.svd(a.double().nan_to_num(0, 0, 0), full_matrices=False)
    s[bad] = torch.nan
    return u.float(), s.float(), vh.float()


def svdvals(a):
    return svd(a)[1]


def column_norms(a):
    return a.double().norm(dim=1).float()


def probe(x):
    out = torch.zeros(len(x), 1, x.width)
    for slot, a in zip(out, x.tall(), strict=True):
        slot[0, : a.shape[1]] = torch.arange(1, len(a) + 1).double().square().sin().float() @ a.float()
    return out


def root(x):
    g = torch.zeros(len(x), x.width, x.width, dtype=torch.float64)
    for slot, a in zip(g, x.tall(), strict=True):
        a = a.double()
        slot[: a.shape[1], : a.shape[1]] = a.T @ a
    d = g.diagonal(dim1=1, dim2=2).sqrt()
    inv = torch.where(d > 0, 1 / d, 0)
    g = g * inv[:, None] * inv[:, :, None]
    g.diagonal(dim1=1, dim2=2).fill_(1 + 1e-13)
    return (d[:, :, None] * torch.linalg.cholesky_ex(g)[0]).float(), d.float()
