"""What `calibrate` learns about a LoRA by watching a model run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# In half precision, two equal runs differ by about 0.01 of the norm. Two seeds differ by 1.4.
_SAME = 0.05


class LayerSample(NamedTuple):
    """A layer's inputs. A change D to it moves the output by `sensitivity` · ‖rows · Dᵀ‖²."""

    # (samples, in). rowsᵀ · rows estimates the covariance of the inputs, and is exact in the
    # directions that the layer reads. It stays valid if the layer is scaled, factored or fused.
    rows: Tensor
    sensitivity: float


@dataclass(frozen=True, eq=False)
class Observation:
    """What one run of the model showed. A calibration is a tuple of these, one for each prompt."""

    layers: Mapping[str, LayerSample]  # by name; a layer that was never seen is missing
    # The LoRA's squared effect over its ‖ΔW‖². It is the estimate for layers that were not seen.
    plain_sensitivity: float
    calls: tuple[Any, ...] = ()  # some of the model's calls, which `refit` repeats
    noise: Tensor | None = None  # some values of the model's first input, which identify its seed


Calibration = tuple[Observation, ...]


def is_repeat(again: Tensor, first: Tensor) -> bool:
    """Whether a model's input or output is the same as in another run, except for rounding."""
    return again.shape == first.shape and bool((again - first).norm() <= _SAME * first.norm())
