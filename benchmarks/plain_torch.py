"""The kernels' peers: what a skilled torch user would write for the same jobs."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

Factors = tuple[Tensor, Tensor, Tensor]
Eigh = Callable[[Tensor], tuple[Tensor, Tensor]]


def cupy_eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    import cupy

    values, vectors = cupy.linalg.eigh(cupy.from_dlpack(gram))
    return torch.from_dlpack(values), torch.from_dlpack(vectors)


def batched_eighs(width: int) -> dict[str, Eigh]:
    """Those that are installed. Before 2.12, torch takes matrices wider than 32 one at a time."""
    found: dict[str, Eigh] = {"CuPy": cupy_eigh} if find_spec("cupy") else {}
    if width <= 32 or torch.__version__ >= "2.12":
        found["torch"] = torch.linalg.eigh
    if not found:
        raise SystemExit(
            "Install CuPy, or torch 2.12 or later: the Gram peer needs a batched eigh."
        )
    return found


def gram_svd(a: Tensor, eigh: Eigh) -> Factors:
    if a.shape[1] < a.shape[2]:
        v, s, uh = gram_svd(a.mT, eigh)
        return uh.mT, s, v.mT
    values, vectors = eigh(a.mT @ a)
    s, v = values.flip(-1).clamp_min(1e-30).sqrt(), vectors.flip(-1)
    return a @ (v / s[:, None]), s, v.mT


def svd_peers(m: int, n: int) -> dict[str, Callable[[Tensor], Factors]]:
    """Every batched SVD for this shape. Torch's default is batched only up to 32 × 32."""
    peers = {"gesvda": partial(torch.linalg.svd, full_matrices=False, driver="gesvda")}
    for name, eigh in batched_eighs(min(m, n)).items():
        peers[f"Gram, {name}"] = partial(gram_svd, eigh=eigh)
    if max(m, n) <= 32:
        peers["default"] = partial(torch.linalg.svd, full_matrices=False)
    return peers


def _roots(g: Tensor) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.matrix_norm(g, keepdim=True)
    z = torch.eye(g.shape[-1], device=g.device).expand_as(g)
    y, three_halves = g / norm, 1.5 * z
    for _ in range(10):
        t = torch.baddbmm(three_halves, z, y, alpha=-0.5)
        y, z = y @ t, t @ z
    return y * norm.sqrt(), z * norm.rsqrt()


def plain_procrustes(source: Tensor, target: Tensor, svd: Callable[[Tensor], Factors]) -> Tensor:
    """`batched_procrustes` at its defaults, with all but three passes on N × N matrices."""
    batch, _, n = source.shape
    mean = target.mean(1, keepdim=True)
    x, y = source - source.mean(1, keepdim=True), target - mean
    root, inverse_root = _roots(torch.cat([x.mT @ x, y.mT @ y]))
    cross = inverse_root[:batch] @ (x.mT @ y) @ inverse_root[batch:]
    if n <= 32:
        u, _, vh = svd(cross)
        rotation = u @ vh
    else:
        eye = torch.eye(n, device=source.device)
        basis = next(iter(batched_eighs(n).values()))(cross + cross.mT)[1][:, :, :24]
        u, _, vh = svd(basis.mT @ cross @ basis)
        rotation = eye + basis @ (u @ vh - eye[:24, :24]) @ basis.mT
    return torch.baddbmm(mean, x, inverse_root[:batch] @ rotation @ root[batch:])


def plain_kabsch(
    source: Tensor, target: Tensor, svd: Callable[[Tensor], Factors]
) -> tuple[Tensor, Tensor]:
    x_mean, y_mean = source.mean(1, keepdim=True), target.mean(1, keepdim=True)
    covariance = (target - y_mean).mT @ (source - x_mean)
    halves = map(svd, covariance.chunk(2))  # gesvda fails on 65536 matrices at once
    u, _, vh = map(torch.cat, zip(*halves, strict=True))
    r = u @ vh
    u[:, :, 2] *= (torch.linalg.cross(r[:, 0], r[:, 1]) * r[:, 2]).sum(1, keepdim=True).sign()
    rotation = u @ vh
    return rotation, y_mean[:, 0] - (rotation * x_mean).sum(2)
