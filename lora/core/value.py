"""The one value type that every feature takes and returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from .calibration import Calibration
from .layers import Layer, map_factors
from .notes import Note
from .spelling import BaseModel, Manifest, Spelling

if TYPE_CHECKING:
    from pathlib import Path

    import torch
    from torch import Tensor


def _float32() -> torch.dtype:
    import torch  # Here, so that `check` can import this module and still start quickly.

    return torch.float32


class Omission(NamedTuple):
    """A part of a LoRA that a result lacks. Its energy counts in the result's error."""

    file: str
    name: str  # of a tensor that a partial job goes on without; "" for a loss in many layers
    cause: str
    energy: float  # the squared norm of the change that is missing


class AsRead(NamedTuple):
    """What identifies a LoRA's file."""

    hash: str  # of its tensors
    recipe: tuple[Mapping[str, object], ...]  # the steps that it came with
    path: Path | None = None  # of its weights; None for a state dict


@dataclass(frozen=True, eq=False)
class Lora:
    """A LoRA. Nothing changes one in place, its tensors included: ComfyUI shares node outputs."""

    layers: Mapping[str, Layer]  # by canonical name
    # Additive changes that are not matrices, such as those of biases and norms, by canonical name.
    vectors: Mapping[str, Tensor] = field(default_factory=dict)
    # Tensors that are not additive changes. They pass through unchanged, and cannot be scaled.
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    name: str = "lora"  # the file's name without folders, for messages and recipes
    dtype: torch.dtype = field(default_factory=_float32)  # what it is saved as by default
    messages: tuple[Note, ...] = ()  # what reading it had to decide; every report repeats these
    recipe: tuple[Mapping[str, object], ...] = ()  # the steps that made it, as JSON objects
    spelling: Spelling = field(default_factory=Spelling)  # only reading and writing look at it
    calibration: Calibration = ()  # what a running model fed its layers
    base: BaseModel = field(default_factory=BaseModel)  # the model that it is for
    source: Manifest | None = None  # the file that it was read from, until it is converted
    # What it lacks of that file. The next report lists these, and counts them in its error.
    left_out: tuple[Omission, ...] = ()
    read_as: AsRead | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        """The texts of the `messages`."""
        return tuple(note.text for note in self.messages)

    def with_notes(self, *notes: Note) -> Lora:
        return replace(self, messages=(*self.messages, *notes))

    def __getstate__(self) -> dict[str, object]:
        """Copies the tensors for pickle, which would write a whole buffer for each view."""
        return vars(self) | {
            "layers": {name: _copied(layer) for name, layer in self.layers.items()},
            "vectors": {name: x.detach().clone() for name, x in self.vectors.items()},
            "carried": {name: x.detach().clone() for name, x in self.carried.items()},
        }


def _copied(layer: Layer) -> Layer:
    magnitude = None if layer.magnitude is None else layer.magnitude.detach().clone()
    return replace(map_factors(layer, lambda x: x.detach().clone()), magnitude=magnitude)
