"""The one value type that every feature takes and returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .layers import Layer
from .spelling import Spelling


@dataclass(frozen=True, eq=False)
class Lora:
    """A LoRA. Nothing changes one in place, its tensors included: ComfyUI shares node outputs."""

    layers: Mapping[str, Layer]  # by canonical name
    # Additive changes that are no matrix (biases, norms), by canonical name. They scale and add.
    vectors: Mapping[str, Tensor] = field(default_factory=dict)
    # Tensors that are no additive change. They pass through unchanged, and cannot be scaled.
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    name: str = "lora"  # the file's name without folders, for messages and recipes
    dtype: torch.dtype = torch.float32  # what it is saved as unless told otherwise
    notes: tuple[str, ...] = ()  # what reading it had to decide, for the report
    recipe: tuple[Mapping[str, object], ...] = ()  # the steps that made it, as JSON objects
    spelling: Spelling = field(default_factory=Spelling)  # only reading and writing look at it
