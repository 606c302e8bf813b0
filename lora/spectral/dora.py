"""The change that a DoRA makes to a given weight (Liu et al., arXiv 2402.09353).

A DoRA gives (W + ΔW) · m / n, for its magnitudes m. The paper and every trainer take n from W + ΔW.
Where m has a value for each output, ComfyUI takes n from W. The argument `dora` chooses between
the two, and None stands for "trainer" where the user has not chosen.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.notes import Note, note, warning

MEANINGS = ("trainer", "comfyui")


def check_meaning(dora: str | None) -> None:
    if dora is not None and dora not in MEANINGS:
        raise LoraError(f"dora must be {' or '.join(MEANINGS)}, not {dora!r}")


def rescaled(
    weight: Tensor, delta: Tensor, magnitude: Tensor, dora: str | None = None
) -> tuple[Tensor, Tensor]:
    """The DoRA's whole change to the weight, and its squared distance from the other meaning's.

    The norms are taken for each output or each input channel, as the magnitude has them. `delta` is
    overwritten.
    """
    axis, tiny = 0 if len(magnitude) == len(weight) else 1, torch.finfo(torch.float32).eps
    others = [dim for dim in range(weight.ndim) if dim != axis]
    moved = delta.view(weight.shape).add_(weight)
    before, after = (torch.linalg.vector_norm(x, dim=others, keepdim=True) for x in (weight, moved))
    magnitude = magnitude.to(after).reshape(after.shape)
    distance = (magnitude * (1 - after / (before + tiny))).square().sum() * (axis == 0)
    norms = before if dora == "comfyui" and axis == 0 else after
    return moved.mul_(magnitude / (norms + tiny)).sub_(weight), distance


def meaning_notes(distances: Iterable[Tensor], norm: float, dora: str | None) -> list[Note]:
    """Says how far the other meaning is from the result, given `rescaled`'s distances."""
    distance = math.sqrt(sum(map(float, distances)))
    if not (distance and norm):
        return []
    ours, other = "its trainer", "ComfyUI"
    ours, other = (other, ours) if dora == "comfyui" else (ours, other)
    text = (
        f"The DoRA is applied as {ours} applies it. What {other} makes of it is "
        f"{distance / norm:.1%} away, because the two divide by different norms."
    )
    return [note("dora_norms", text) if dora else warning("dora_not_chosen", text)]
