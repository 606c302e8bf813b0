"""Aligning one set of points to another by an orthogonal map."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..matmul import matmul
from ..newton_schulz import roots
from ..runtime.arguments import check_count, check_floats, restored, working
from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import is_traced, operator
from ..svd import decompose
from . import reference
from .polar import polar

# The moved points, their cosines with the targets, the rotation, and the basis of its subspace.
Alignment = tuple[Tensor, Tensor, Tensor, Tensor]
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


def _between(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return matmul(matmul(a, b), c)


def _code(x: Tensor) -> Any:
    """What makes the passes over the points."""
    is_fused = uses_triton(x.device) and triton_code("procrustes.fused").fits(x)
    return triton_code("procrustes.fused") if is_fused else reference


def _align(code: Any, x: Tensor, y: Tensor, rank: int, whiten: bool, iters: int) -> Alignment:
    batch, _, n = x.shape
    _, (x_unit, y_unit), products = found = code.moments(x, y)
    own, cross = products[:2].flatten(0, 1), products[2]
    if whiten:
        ridge = 8 * torch.finfo(x.dtype).eps  # keeps a singular covariance positive
        root, white = roots(own, iters, ridge)
        cross = _between(white[:batch], cross, white[batch:])

    if rank == n:
        mapping = rotation = polar(cross)
        basis = x.new_empty(batch, n, 0)
    else:
        # The leading eigenvectors of (X − Y)ᵀ(X − Y).
        if whiten:
            squares = torch.add(*_between(white, own, white).unflatten(0, (2, batch)))
        else:
            squares = own[:batch] * (x_unit / y_unit) + own[batch:] * (y_unit / x_unit)
        basis = decompose(squares - cross - cross.mT)[2][:, :rank].mT.clone()
        rotation = polar(_between(basis.mT, cross, basis))
        eye = torch.eye(n, dtype=x.dtype, device=x.device)
        mapping = eye + _between(basis, rotation - eye[:rank, :rank], basis.mT)

    if whiten:
        mapping = _between(white[:batch], mapping, root[batch:]) * (y_unit / x_unit)
    aligned, cosines = code.moved(x, found, mapping)
    return aligned, cosines, rotation, basis


def _empty_alignment(x: Tensor, y: Tensor, rank: int, *_: object) -> Alignment:
    batch, _points, n = x.shape
    basis = x.new_empty(batch, n, 0 if rank == n else rank)
    return x.new_empty(x.shape), x.new_empty(batch), x.new_empty(batch, rank, rank), basis


@operator(
    "procrustes(Tensor x, Tensor y, SymInt rank, bool whiten, int iters)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _empty_alignment,
    partial(_align, reference),
)
def _procrustes(x: Tensor, y: Tensor, rank: int, whiten: bool, iters: int) -> Alignment:
    return _align(_code(x), x, y, rank, whiten, iters)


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
    n = source.shape[-1]
    rank = n if n <= _ALWAYS_FULL else min(rank, n)
    found = _procrustes(working(source), working(target), rank, bool(whiten), schulz_iters)
    aligned, cosine, rotation = (
        restored(found[0], source),
        found[1].mean(),
        restored(found[2], source),
    )
    info = {"N": n, "rank": rank, "cos_after": cosine if is_traced() else cosine.item()}
    if rank == n:
        return aligned, {"method": "full", **info, "rotation": rotation}
    projection = restored(found[3], source)
    return aligned, {"method": "subspace", **info, "rotation_k": rotation, "projection": projection}


def _fit(found: reference.Moments) -> tuple[Tensor, Tensor]:
    rotation = polar(found.products[2].mT, proper=True)
    return rotation, found.means[1, :, 0] - (rotation * found.means[0]).sum(2)


@operator(
    "kabsch(Tensor x, Tensor y, Tensor? weights) -> (Tensor, Tensor)",
    lambda x, *_: (
        x.new_empty(x.shape[0], x.shape[2], x.shape[2]),
        x.new_empty(x.shape[0], x.shape[2]),
    ),
    lambda *arguments: _fit(reference.moments(*arguments)),
)
def _kabsch(x: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    return _fit(_code(x).moments(x, y) if weights is None else reference.moments(x, y, weights))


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
    rotation, shift = _kabsch(x, y, weights)
    return restored(rotation, source), restored(shift, source)
