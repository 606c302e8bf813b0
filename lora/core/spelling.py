"""How a LoRA's file named its tensors, kept so that a result can be written the same way.

A key is a stem, which says which layer it is, and an ending, which says which part of that layer:
`lora_unet_blocks_0_ffn_0` and `.lora_up.weight`. A stem is a prefix and a path.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch


class Pair(NamedTuple):
    """The endings of the keys of a layer's two factors."""

    up: str
    down: str


UP_DOWN = Pair(".lora_up.weight", ".lora_down.weight")  # kohya's scripts
B_A = Pair(".lora_B.weight", ".lora_A.weight")  # PEFT
PROCESSOR = Pair("_lora.up.weight", "_lora.down.weight")  # diffusers' attention processors
DOTTED = Pair(".lora.up.weight", ".lora.down.weight")  # the other layers beside those
EMBEDDING = Pair(".lora_embedding_A", ".lora_embedding_B")  # PEFT stores both transposed


class Style(NamedTuple):
    """A rule that gives any layer a key."""

    prefix: str
    diffusers: bool = False  # whether paths are those of diffusers' model, or the native ones
    pair: Pair = UP_DOWN
    alpha: bool = True  # whether each layer has an `.alpha` tensor
    original: bool = False  # whether paths are the family's aliases, where it has any

    @property
    def flat(self) -> bool:
        """Whether paths have underscores for their dots."""
        return self.prefix.endswith("_")


class Key(NamedTuple):
    """The spelling of one layer, or of one single tensor such as a bias."""

    stem: str
    pair: Pair = UP_DOWN
    alpha: bool = True
    ending: str = ""  # of a single tensor
    loads: bool = True  # False if ComfyUI is known not to take it


class Control(NamedTuple):
    """A kind of file that widens the model's first layer and replaces some of its weights.

    ComfyUI knows it by a few keys and then renames all its keys, so those load only together.
    """

    marks: list[str]  # the keys by which ComfyUI knows it
    replaces: str  # the ending of the keys whose tensors take the place of the model's own
    widens: str  # the layer that has more inputs than the model's own


class Manifest(NamedTuple):
    """All that a loader looks at in a file, short of the values of its factors."""

    shapes: Mapping[str, tuple[int, ...]]  # by key
    alphas: Mapping[str, float]  # by stem
    metadata: Mapping[str, str]
    config: Mapping[str, Any] | None = None  # of a PEFT folder
    padding: int = 0  # the zero bytes after its last tensor


COMFY = Style("diffusion_model.")
KOHYA = Style("lora_unet_")


@dataclass(frozen=True, eq=False)
class Spelling:
    """All that reading a file learnt about its keys."""

    style: Style = COMFY  # for whatever has no key of its own
    keys: Mapping[str, Key] = field(default_factory=dict)  # by the name of a layer or tensor
    family: str | None = None  # the family whose native paths the names are
    families: tuple[str, ...] = ()  # all the families that the names and shapes fit
    adapter_config: Mapping[str, Any] = field(default_factory=dict)  # PEFT's, if it had one
    vector_dtype: torch.dtype | None = None  # where biases and norms were not stored as the factors
    control: Control | None = None
    sources: tuple[Manifest, ...] = ()  # the files that it was read or merged from
    steps_read: int | None = None  # the length of its recipe then; None once it has other keys
    matched: bool = False  # whether its names were matched to those of a real model
    wrapper: str = ""  # what its names lack of their paths in the model that PEFT wraps
    loader: str | None = None  # the loader that its keys are for, if that is not ComfyUI
