"""The sum of the changes that some LoRAs make to one tensor of a checkpoint, for baking."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layers import Layer, LowRank, Tucker, map_factors
from ..families import rows
from ..files.checkpoints.weights import Place
from .dora import rescaled


class Term(NamedTuple):
    """One LoRA layer that changes the tensor."""

    layer: Layer
    weight: float
    place: Place
    spans: rows.Spans  # the layer's rows in `place`


def as_matrix(tensor: Tensor) -> Tensor:
    """The tensor in the shape of a layer, which is (out, in)."""
    return tensor.reshape(len(tensor) if tensor.ndim else 1, math.prod(tensor.shape[1:]))


def as_factors(terms: Sequence[Term], stored: Tensor) -> LowRank | None:
    """The terms' sum as two float32 factors at a scale of 1, or None unless all terms are plain."""
    ups, downs = [], []
    for layer, weight, place, spans in terms:
        if not isinstance(layer, LowRank | Tucker) or layer.magnitude is not None or place.part:
            return None
        pair = map_factors(layer, lambda x: x.to(stored.device)).low_rank()
        ups.append(rows.add_rows([pair.up.float() * (pair.scale * weight)], [spans], len(stored)))
        downs.append(pair.down.float())
    return LowRank(torch.cat(ups, 1), torch.cat(downs))


def as_dense(terms: Sequence[Term], stored: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The terms' sum as a float32 matrix, and the distance that `rescaled` gives for each DoRA."""
    total, distances = torch.zeros_like(stored, dtype=torch.float32), []
    for layer, weight, place, spans in terms:
        delta = map_factors(layer, lambda x: x.to(stored.device)).dense()
        if layer.magnitude is not None:
            base = place.view(stored)
            base = base[slice(*spans[0])] if len(spans) == 1 else rows.take(base, spans)
            delta, distance = rescaled(base.float(), delta, layer.magnitude)
            distances.append(distance * weight**2)
        target = as_matrix(place.view(total))
        runs = as_matrix(delta).split([stop - start for start, stop in spans])
        for run, (start, stop) in zip(runs, spans, strict=True):
            target[start:stop].add_(run, alpha=weight)
    return as_matrix(total), distances
