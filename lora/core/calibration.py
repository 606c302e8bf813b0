"""What watching a running model taught about a LoRA. No file holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

_SAME = 0.05  # of the norm. Half precision repeats itself to 0.01; other noise is 1.4 away.


class LayerSample(NamedTuple):
    """A layer's inputs. A change D to it moves the output by `sensitivity` · ‖rows · Dᵀ‖²."""

    # (samples, in), such that rowsᵀ · rows is about the inputs' covariance, and just that in the
    # directions which the layer read. It holds however the layer is scaled, factored or fused.
    rows: Tensor
    sensitivity: float


@dataclass(frozen=True, eq=False)
class Observation:
    """Of one run of the model. A calibration is a tuple of these, one for each prompt."""

    layers: Mapping[str, LayerSample]  # by name; a layer that was never seen is missing
    # The mean sensitivity to a unit of weight energy. It stands in for layers that were not seen.
    plain_sensitivity: float
    calls: tuple[Any, ...] = ()  # some of the model's calls, which `refit` makes again
    noise: Tensor | None = None  # some values of the model's very first input, to know its seed by


Calibration = tuple[Observation, ...]


def is_repeat(again: Tensor, first: Tensor) -> bool:
    """Whether a model's input or output is the same as in another run, but for rounding."""
    return again.shape == first.shape and bool((again - first).norm() <= _SAME * first.norm())
