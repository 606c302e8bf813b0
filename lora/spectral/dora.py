"""The change that a DoRA makes to a given weight (Liu et al., arXiv 2402.09353)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.notes import Note, note


def rescaled(weight: Tensor, delta: Tensor, magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """The DoRA's whole change to the weight W, which is (W + ΔW) · m / ‖W + ΔW‖ − W.

    The norm is taken for each output or each input channel, as the magnitude m has them. `delta` is
    overwritten. The second result is the squared distance from the change that ComfyUI 0.30 makes,
    which divides by ‖W‖ where m is for the outputs.
    """
    axis, tiny = 0 if len(magnitude) == len(weight) else 1, torch.finfo(torch.float32).eps
    others = [dim for dim in range(weight.ndim) if dim != axis]
    moved = delta.view(weight.shape).add_(weight)
    before, after = (torch.linalg.vector_norm(x, dim=others, keepdim=True) for x in (weight, moved))
    magnitude = magnitude.to(after).reshape(after.shape)
    distance = (magnitude * (1 - after / (before + tiny))).square().sum() * (axis == 0)
    return moved.mul_(magnitude / (after + tiny)).sub_(weight), distance


def division_notes(distances: Iterable[Tensor], norm: float) -> list[Note]:
    """Says how far ComfyUI's result is from ours, given `rescaled`'s distances and our norm."""
    distance = math.sqrt(sum(map(float, distances)))
    if not (distance and norm):
        return []
    text = (
        "This divides by the norms of W + ΔW, as the DoRA paper, PEFT and later releases of "
        "ComfyUI do. ComfyUI 0.30 divides by those of W, so what it makes of the DoRA is "
        f"{distance / norm:.1%} away from this one."
    )
    return [note("dora_norms", text)]
