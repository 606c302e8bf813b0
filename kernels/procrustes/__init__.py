"""Aligning one set of points to another by an orthogonal map."""

from typing import Any

import torch
from torch import Tensor

from ..matmul import matmul
from ..newton_schulz import roots
from ..runtime.arguments import check_count, check_floats, restored, wants_gradient, working
from ..runtime.dispatch import or_torch, triton_code, uses_triton
from ..svd import right_vectors
from . import reference
from .polar import polar

_ALWAYS_FULL = 32  # up to this many dimensions, a subspace saves nothing


def _check_points(source: Tensor, target: Tensor) -> None:
    check_floats("source", source, "(..., points, N)", 2)
    check_floats("target", target, "(..., points, N)", 2)
    for what in ("shape", "dtype", "device"):
        if (a := getattr(source, what)) != (b := getattr(target, what)):
            raise ValueError(f"source and target must have the same {what}, not {a} and {b}")
    if 0 in source.shape[-2:]:
        shape = tuple(source.shape)
        raise ValueError(f"at least one point of one dimension is needed, not {shape}")


def _fusable(x: Tensor, y: Tensor) -> bool:
    usable = uses_triton(x.device) and not wants_gradient(x, y)
    return usable and triton_code("procrustes.fused").fits(x)


def _moments(x: Tensor, y: Tensor, weights: Tensor | None = None) -> reference.Moments:
    if weights is None and _fusable(x, y):
        return triton_code("procrustes.fused").moments(x, y)
    return reference.moments(x, y, weights)


def _between(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return matmul(matmul(a, b), c)


@or_torch
def batched_procrustes(
    source: Tensor, target: Tensor, rank: int = 24, whiten: bool = True, schulz_iters: int = 10
) -> tuple[Tensor, dict[str, Any]]:
    """Rotate `source` onto `target`, both (..., samples, N), and move it to the target's mean.

    With `whiten`, the rotation is fitted between the whitened sets, and the result has the
    target's covariance; the whitening takes `schulz_iters` steps. For N > 32 and rank < N the
    rotation acts only in the `rank` directions in which the two differ most.

    Returns (aligned, info); `info` has `method`, `N`, `rank`, `cos_after`, and `rotation`, or
    `rotation_k` and `projection`. Rotations act on rows, from the right.
    """
    _check_points(source, target)
    check_count("rank", rank, 1)
    check_count("schulz_iters", schulz_iters, 1)
    x, y = working(source), working(target)
    batch, _, n = x.shape
    _, (x_unit, y_unit), products = found = _moments(x, y)
    own, cross = products[:2].flatten(0, 1), products[2]
    if whiten:
        ridge = 8 * torch.finfo(x.dtype).eps  # keeps a singular covariance positive
        root, white = roots(own, schulz_iters, ridge)
        cross = _between(white[:batch], cross, white[batch:])

    info: dict[str, Any] = {"method": "full", "N": n, "rank": n}
    if n <= _ALWAYS_FULL or rank >= n:
        mapping = polar(cross)
        info["rotation"] = restored(mapping, source)
    else:
        # The leading eigenvectors of (X − Y)ᵀ(X − Y).
        if whiten:
            squares = torch.add(*_between(white, own, white).unflatten(0, (2, batch)))
        else:
            squares = own[:batch] * (x_unit / y_unit) + own[batch:] * (y_unit / x_unit)
        basis = right_vectors(squares - cross - cross.mT)[:, :, :rank]
        rotation = polar(_between(basis.mT, cross, basis))
        eye = torch.eye(n, dtype=x.dtype, device=x.device)
        mapping = eye + _between(basis, rotation - eye[:rank, :rank], basis.mT)
        info.update(method="subspace", rank=rank, rotation_k=restored(rotation, source))
        info["projection"] = restored(basis, source)

    if whiten:
        mapping = _between(white[:batch], mapping, root[batch:]) * (y_unit / x_unit)
    code = triton_code("procrustes.fused") if _fusable(x, y) else reference
    aligned, cosines = code.moved(x, found, mapping)
    return restored(aligned, source), {**info, "cos_after": cosines.mean().item()}


@or_torch
def kabsch(source: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rotation R (..., N, N) and shift t (..., N) that minimise ‖source·Rᵀ + t − target‖.

    Points are the rows of (..., points, N). `weights`, (..., points) or (points,), are not
    negative. The determinant of R is +1, for mirrored points too.
    """
    _check_points(source, target)
    x, y = working(source), working(target)
    if weights is not None:
        check_floats("weights", weights, "(..., points)", 1)
        if weights.shape not in (source.shape[:-1], source.shape[-2:-1]):
            expected = tuple(source.shape[:-1])
            raise ValueError(f"weights must have the shape {expected}, not {tuple(weights.shape)}")
        weights = working(weights.to(x).expand(source.shape[:-1])[..., None])
        weights = weights / weights.sum(1, keepdim=True)
    means, _, products = _moments(x, y, weights)
    rotation = polar(products[2].mT, proper=True)
    shift = means[1, :, 0] - (rotation * means[0]).sum(2)
    return restored(rotation, source), restored(shift, source)
