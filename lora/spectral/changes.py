"""The change that some LoRAs together make to one tensor of a checkpoint, for baking."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layers import Layer, LowRank, Tucker, map_factors
from ..families import rows
from ..families.trained import Stage
from ..files.checkpoints.weights import Place
from .dora import rescaled


class Term(NamedTuple):
    """One layer or trained tensor that changes the tensor."""

    layer: Layer  # If another term widens the tensor, this has only its first columns.
    weight: float
    place: Place
    spans: rows.Spans  # the layer's rows in `place`
    replaces: bool = False  # whether the layer holds new values, and not a change to the old ones
    stage: Stage = Stage.LORAS

    @property
    def needs_weight(self) -> bool:
        """Whether its change depends on the tensor's values."""
        return self.replaces or self.layer.magnitude is not None


def as_matrix(tensor: Tensor) -> Tensor:
    """The tensor in the shape of a layer, which is (out, in)."""
    return tensor.reshape(len(tensor) if tensor.ndim else 1, math.prod(tensor.shape[1:]))


def as_factors(terms: Sequence[Term], matrix: Tensor) -> LowRank | None:
    """The terms' sum as two float32 factors at a scale of 1, or None unless all terms are plain."""
    height, width = matrix.shape
    ups, downs = ([torch.zeros(x, device=matrix.device)] for x in ((height, 0), (0, width)))
    for layer, weight, place, spans, *_ in terms:
        is_plain = isinstance(layer, LowRank | Tucker) and layer.magnitude is None
        if not is_plain or place.part or layer.shape[1] != width:
            return None
        pair = map_factors(layer, lambda x: x.to(matrix.device)).low_rank()
        ups.append(rows.add_rows([pair.up.float() * (pair.scale * weight)], [spans], height))
        downs.append(pair.down.float())
    return LowRank(torch.cat(ups, 1), torch.cat(downs))


def as_dense(
    terms: Sequence[Term], stored: Tensor, dora: str | None
) -> tuple[Tensor, list[Tensor]]:
    """The terms' change as a float32 matrix, and the distance that `rescaled` gives for each DoRA.

    They apply in turn, as in ComfyUI, so a DoRA or a trained tensor acts on the changes before it.
    """
    total, distances = stored.new_zeros(stored.shape, dtype=torch.float32), []
    for layer, weight, place, spans, replaces, _ in terms:
        delta = map_factors(layer, lambda x: x.to(stored.device).float()).dense()
        old, target = (as_matrix(place.view(x))[:, : layer.shape[1]] for x in (stored, total))
        if replaces or layer.magnitude is not None:
            current = rows.take(target, spans)
            current += torch.cat([old[start:stop].float() for start, stop in spans])
        if replaces:
            delta -= current
        elif layer.magnitude is not None:
            current = current.view(len(current), -1, *stored.shape[2:])
            delta, distance = rescaled(current, delta, layer.magnitude, dora)
            distances.append(distance * weight**2)
        runs = as_matrix(delta).split([stop - start for start, stop in spans])
        for run, (start, stop) in zip(runs, spans, strict=True):
            target[start:stop].add_(run, alpha=weight)
    return as_matrix(total), distances
