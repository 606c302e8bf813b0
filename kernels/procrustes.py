"""Aligning one set of points to another by an orthogonal map."""

from typing import Any

import torch
from torch import Tensor

from .arguments import check_alike, check_count, check_floats, restored, working
from .matmul import matmul
from .newton_schulz import roots
from .polar import polar
from .svd import decompose

_ALWAYS_FULL = 32  # up to this many dimensions, a subspace saves nothing


def _check_points(source: Tensor, target: Tensor) -> None:
    check_floats("source", source, "(..., points, N)", 2)
    check_floats("target", target, "(..., points, N)", 2)
    check_alike(source, target)
    if 0 in source.shape[-2:]:
        raise ValueError(f"at least one point of one dimension is needed, not {tuple(source.shape)}")


def _centred(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The points about their mean in units that keep their squares in range; the mean; the unit."""
    peak = torch.linalg.vector_norm(points.detach(), torch.inf, (-2, -1), keepdim=True)
    unit = torch.where(peak > 0, peak, 1)
    mean = points.mean(-2, keepdim=True)
    return (points - mean) / unit, mean, unit


def _trace(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2))


def batched_procrustes(
    source: Tensor, target: Tensor, rank: int = 24, whiten: bool = True, schulz_iters: int = 10
) -> tuple[Tensor, dict[str, Any]]:
    """Rotate `source` onto `target`, both (..., samples, N), and move it to the target's mean.

    With `whiten`, the rotation is fitted between the whitened sets, and the result has the
    target's covariance. For N > 32 and rank < N it acts only in the `rank` directions in which
    the two differ most. Returns (aligned, info); `info` has `method`, `N`, `rank`, `cos_after`,
    and `rotation`, or `rotation_k` and `projection`. Rotations act on rows, from the right.
    """
    _check_points(source, target)
    check_count("rank", rank, 1)
    check_count("schulz_iters", schulz_iters, 1)
    n = source.shape[-1]
    (x, _, x_unit), (y, y_mean, y_unit) = _centred(working(source)), _centred(working(target))
    xx, xy, yy = matmul(x.mT, x), matmul(x.mT, y), matmul(y.mT, y)
    cross = xy
    if whiten:
        ridge = 8 * torch.finfo(x.dtype).eps  # keeps a singular covariance positive
        root, inverse_root = roots(torch.cat([xx, yy]), schulz_iters, ridge)
        white_x, white_y = inverse_root.unflatten(0, (2, len(x)))
        cross = matmul(matmul(white_x, xy), white_y)

    info: dict[str, Any] = {"method": "full", "N": n, "rank": n}
    if n <= _ALWAYS_FULL or rank >= n:
        mapping = polar(cross)
        info["rotation"] = restored(mapping, source)
    else:
        if whiten:
            spread = matmul(matmul(white_x, xx), white_x) + matmul(matmul(white_y, yy), white_y)
        else:
            spread = xx * (x_unit / y_unit) + yy * (y_unit / x_unit)
        basis = decompose(spread - cross - cross.mT)[2][:, :rank].mT
        small = polar(matmul(matmul(basis.mT, cross), basis))
        eye = torch.eye(n, dtype=x.dtype, device=x.device)
        mapping = eye + matmul(matmul(basis, small - eye[:rank, :rank]), basis.mT)
        info.update(method="subspace", rank=rank, rotation_k=restored(small, source))
        info["projection"] = restored(basis, source)

    if whiten:
        mapping = matmul(matmul(white_x, mapping), root[len(x) :])
    aligned = matmul(x, mapping * (y_unit if whiten else x_unit)) + y_mean
    lengths = _trace(matmul(xx, mapping), mapping).sqrt() * yy.diagonal(0, 1, 2).sum(1).sqrt()
    info["cos_after"] = (_trace(mapping, xy) / lengths.clamp_min(1e-30)).mean().item()
    return restored(aligned, source), info


def kabsch(source: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rotation R (..., N, N) and shift t (..., N) that minimise ‖source·Rᵀ + t − target‖.

    Points are the rows of (..., points, N). `weights`, (..., points) or (points,), are not
    negative. The determinant of R is +1, for mirrored points too.
    """
    _check_points(source, target)
    x, y = working(source), working(target)
    if weights is None:
        x_mean, y_mean = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
        x, y = x - x_mean, y - y_mean
    else:
        check_floats("weights", weights, "(..., points)", 1)
        if weights.shape not in (source.shape[:-1], source.shape[-2:-1]):
            expected = tuple(source.shape[:-1])
            raise ValueError(f"weights must have the shape {expected}, not {tuple(weights.shape)}")
        shares = working(weights.to(x).expand(source.shape[:-1])[..., None])
        shares = shares / shares.sum(1, keepdim=True)
        x_mean, y_mean = (shares * x).sum(1, keepdim=True), (shares * y).sum(1, keepdim=True)
        x, y = (x - x_mean) * shares, y - y_mean
    rotation = polar(matmul(y.mT, x), proper=True)
    shift = y_mean[:, 0] - (rotation * x_mean).sum(2)
    return restored(rotation, source), restored(shift, source)
