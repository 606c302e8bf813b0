"""The leading singular components of dense matrices, by a randomised range finder.

The method is subspace iteration (Halko, Martinsson and Tropp, arXiv 0909.4061). It multiplies a few
random vectors by A and by Aᵀ in turn, until they span A's strongest directions.

`kernels/ragged/` has a subspace iteration too, with another promise. Its result must be the true
one, so it checks the residuals and falls back to the whole SVD of a small core. A whole SVD of a
dense layer takes seconds. So this takes a few steps, and accepts an error within 1% of the least.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.runtime.precision import has_plain_float32, precision_is_lowered

# With these values, the error is within 1% of the least possible, even for a nearly flat spectrum.
_POWER_STEPS = 3
_LEAST_EXTRA_VECTORS = 16
# A component under this share of the largest is the rounding noise of float32.
_NULL = 1e-6

# Gives a matrix of random Gaussian numbers, from its height, its width and its device.
Probes = Callable[[int, int, torch.device], Tensor]


class PartialSVD(NamedTuple):
    """A[i] is up[i] @ down[i], plus a rest that is orthogonal to all those components."""

    up: Tensor  # U√s: (batch, out, rank)
    down: Tensor  # √s·Vᵀ: (batch, rank, in)
    s: Tensor  # (batch, rank), descending
    rest: Tensor  # (batch, out): the length of each row of A − up @ down


def vectors_needed(rank: int, shape: tuple[int, int]) -> int:
    """How many vectors it takes to find `rank` components. From half of all, a full SVD is used."""
    width = rank + max(_LEAST_EXTRA_VECTORS, rank // 2)
    return width if 2 * width < min(shape) else min(shape)


def probes(seed: int) -> Probes:
    """The numbers are drawn on the CPU, so a layer gets the same ones on any device."""

    @lru_cache(maxsize=8)  # A GPU would have to wait for each new matrix.
    def probe(height: int, width: int, device: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(height, width, generator=generator, dtype=torch.float32).to(device)

    return probe


def partial_svd(a: Tensor, rank: int, backend: Backend, probe: Probes) -> PartialSVD:
    """The first `rank` components of float32 matrices (batch, out, in), which it overwrites.

    `rank` is at most both sizes. If a matrix holds NaN or infinity, so does its `rest`.
    """
    batch, out, inputs = a.shape
    width = vectors_needed(rank, (out, inputs))
    matmul = backend.matmul if backend.name == "triton" else _torch_matmul
    if width == min(out, inputs):
        u, s, vh = backend.svd(a)
    else:
        # We start from the shorter side of A, so that all layers share a few small random matrices.
        products: list[Callable[[Tensor], Tensor]] = [
            partial(matmul, a),
            lambda x: matmul(x.mT, a).mT,
        ]
        forward, back = products if out >= inputs else products[::-1]
        start = probe(min(out, inputs), width, a.device).expand(batch, -1, -1)
        basis = backend.svd(forward(start))[0]
        v, s, rotation = backend.svd(back(basis))
        for _ in range(_POWER_STEPS):
            # This multiplies by AAᵀ − ½·σ²·I, where σ is the weakest singular value so far. The
            # shift makes the unwanted components shrink much faster if the spectrum is flat.
            shift = (s[:, -1:] / s).nan_to_num(0) * s[:, -1:] / 2
            basis = backend.svd(forward(v) - matmul(basis, rotation.mT * shift[:, None, :]))[0]
            v, s, rotation = backend.svd(back(basis))
        u = matmul(basis, rotation[:, :rank].mT)
        u, vh = (u, v.mT) if out >= inputs else (v, u.mT)
    u, vh = u[:, :, :rank], vh[:, :rank]
    s = s[:, :rank]
    s = s.masked_fill(s <= _NULL * s[:, :1], 0)
    # An SVD's signs are arbitrary. We make the largest entry of each column of U positive.
    signs = u.gather(1, u.abs().argmax(1, keepdim=True))[:, 0].sign()
    root = s.sqrt() * signs
    up, down = (u * root[:, None, :]).contiguous(), (vh * root[:, :, None]).contiguous()
    # We build the rest itself, because ‖A‖² − Σs² has no correct digits when the rest is small.
    in_one_step = has_plain_float32(a.device)
    rest = a.baddbmm_(up, down, alpha=-1) if in_one_step else a.sub_(matmul(up, down))
    return PartialSVD(up, down, s, rest.norm(dim=2))


def _torch_matmul(a: Tensor, b: Tensor) -> Tensor:
    """A product in full precision. The torch back end's `matmul` is only for small matrices."""
    if (a.is_cpu or a.is_cuda) and precision_is_lowered(a.device):
        return torch.bmm(a.double(), b.double()).float()
    return torch.bmm(a, b)
