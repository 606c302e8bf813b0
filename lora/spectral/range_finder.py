"""The leading singular components of dense matrices, by a randomised range finder.

The method is subspace iteration from Halko, Martinsson and Tropp (arXiv 0909.4061), with a shift.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.runtime.precision import has_plain_float32, precision_is_lowered

# With these, the error is within 1% of the least possible even where the spectrum hardly falls.
_POWER_STEPS = 3
_LEAST_SPARE = 16
# A component under this share of the largest is the rounding noise of float32.
_NULL = 1e-6

# A Gaussian matrix of a height and a width, on a device.
Probes = Callable[[int, int, torch.device], Tensor]


class Sketch(NamedTuple):
    """A[i] = up[i] @ down[i] + a rest that is orthogonal to every component."""

    up: Tensor  # U√s: (batch, out, rank)
    down: Tensor  # √s·Vᵀ: (batch, rank, in)
    s: Tensor  # (batch, rank), descending; 0 for null components
    rest: Tensor  # (batch, out): the length of each row of A − up @ down


def sketch_width(rank: int, shape: tuple[int, int]) -> int:
    """How many directions are followed to find `rank`. Near the whole, the whole is cheaper."""
    width = rank + max(_LEAST_SPARE, rank // 2)
    return width if 2 * width < min(shape) else min(shape)


def probes(seed: int) -> Probes:
    """Drawn on the CPU, so that a layer meets the same numbers on any device and in any batch."""

    @lru_cache(maxsize=8)  # a GPU would stand idle for each draw
    def probe(height: int, width: int, device: torch.device) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(height, width, generator=generator, dtype=torch.float32).to(device)

    return probe


def sketch(a: Tensor, rank: int, backend: Backend, probe: Probes) -> Sketch:
    """Of float32 matrices (batch, out, in), which it overwrites. `rank` is at most both sizes.

    On Triton it waits for nothing. A matrix that is not finite has a rest that is not.
    """
    batch, out, inputs = a.shape
    width = sketch_width(rank, (out, inputs))
    matmul = backend.matmul if backend.name == "triton" else _torch_matmul
    if width == min(out, inputs):
        u, s, vh = backend.svd(a)
    else:
        # Of A or of Aᵀ, whichever is tall: a model's layers then share a few small probes.
        products: list[Callable[[Tensor], Tensor]] = [
            partial(matmul, a),
            lambda x: matmul(x.mT, a).mT,
        ]
        forward, back = products if out >= inputs else products[::-1]
        start = probe(min(out, inputs), width, a.device).expand(batch, -1, -1)
        basis = backend.svd(forward(start))[0]
        v, s, rotation = backend.svd(back(basis))
        for _ in range(_POWER_STEPS):
            # A step with AAᵀ less half the weakest s² found, which a flat tail survives far less.
            shift = (s[:, -1:] / s).nan_to_num(0) * s[:, -1:] / 2
            basis = backend.svd(forward(v) - matmul(basis, rotation.mT * shift[:, None, :]))[0]
            v, s, rotation = backend.svd(back(basis))
        u = matmul(basis, rotation[:, :rank].mT)
        u, vh = (u, v.mT) if out >= inputs else (v, u.mT)
    u, vh = u[:, :, :rank], vh[:, :rank]
    s = s[:, :rank]
    s = s.masked_fill(s <= _NULL * s[:, :1], 0)
    # The sign that makes each column's largest entry positive.
    signs = u.gather(1, u.abs().argmax(1, keepdim=True))[:, 0].sign()
    root = s.sqrt() * signs
    up, down = (u * root[:, None, :]).contiguous(), (vh * root[:, :, None]).contiguous()
    # Measured, since ‖A‖² − Σs² has no digits left when the rest is small.
    in_one_step = has_plain_float32(a.device)
    rest = a.baddbmm_(up, down, alpha=-1) if in_one_step else a.sub_(matmul(up, down))
    return Sketch(up, down, s, rest.norm(dim=2))


def _torch_matmul(a: Tensor, b: Tensor) -> Tensor:
    """On the matrices' own device, which the torch back end's product for small ones is not."""
    if (a.is_cpu or a.is_cuda) and precision_is_lowered(a.device):
        return torch.bmm(a.double(), b.double()).float()
    return torch.bmm(a, b)
