"""How a LoRA's file names its tensors, and which model those names belong to.

A key is a stem, which says which layer it is, and an ending, which says which part of that layer:
`lora_unet_blocks_0_ffn_0` and `.lora_up.weight`. A stem is a prefix and a path.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from pathlib import Path

    import torch

# A layer has one path in ComfyUI's model, one in diffusers' model, and maybe a trainer's alias.
PathKind = Literal["native", "diffusers", "alias"]


class Endings(NamedTuple):
    """The endings of the keys of a layer's two factors."""

    up: str
    down: str


UP_DOWN = Endings(".lora_up.weight", ".lora_down.weight")  # kohya's scripts
B_A = Endings(".lora_B.weight", ".lora_A.weight")  # PEFT
PROCESSOR = Endings("_lora.up.weight", "_lora.down.weight")  # diffusers' attention processors
DOTTED = Endings(".lora.up.weight", ".lora.down.weight")  # the other layers beside those
EMBEDDING = Endings(".lora_embedding_A", ".lora_embedding_B")  # PEFT stores both transposed


class Style(NamedTuple):
    """A rule that gives any layer a key."""

    prefix: str
    paths: PathKind = "native"
    pair: Endings = UP_DOWN
    alpha: bool = True  # whether each layer has an `.alpha` tensor

    @property
    def flat(self) -> bool:
        """Whether paths have underscores in place of their dots."""
        return self.prefix.endswith("_")


COMFY = Style("diffusion_model.")
KOHYA = Style("lora_unet_")


class Key(NamedTuple):
    """The spelling of one layer, or of one single tensor such as a bias."""

    stem: str
    pair: Endings = UP_DOWN
    alpha: bool = True
    ending: str = ""  # of a single tensor
    loads: bool = True  # False if we know that ComfyUI does not load it


@dataclass(frozen=True, eq=False)
class Spelling:
    """How to write a LoRA so that it has the keys that it was read with."""

    style: Style = COMFY  # for the layers and tensors that are not in `keys`
    keys: Mapping[str, Key] = field(default_factory=dict)  # by the name of a layer or tensor
    adapter_config: Mapping[str, Any] = field(default_factory=dict)  # PEFT's, if it had one
    vector_dtype: torch.dtype | None = None  # the dtype of its biases and norms
    control: bool = False  # The keys are those of a control LoRA, and load only all together.
    loader: Literal["diffusers", "peft"] | None = None  # None if the keys are for ComfyUI
    # The base's own biases and norms, by a vector's name, where they are known. PEFT stores a
    # trained one whole, so its folder needs them.
    originals: Mapping[str, torch.Tensor] = field(default_factory=dict)
    # The names that we know to be no module's weight, each with its path for PEFT, or "".
    parameters: Mapping[str, str] = field(default_factory=dict)
    companions: tuple[Path, ...] = ()  # the other files of its PEFT folder, such as a tokenizer's


class BaseModel(NamedTuple):
    """What we know about the model that a LoRA is for."""

    family: str | None = None  # The layers' names are the native paths of this family.
    candidates: tuple[str, ...] = ()  # all the families that the names and shapes fit
    matched: bool = False  # whether the names were matched to those of a real model
    wrapper: str = ""  # what PEFT's paths have before the names, such as `model.`


class Manifest(NamedTuple):
    """Everything that a loader looks at in a file, except the values of the factors."""

    shapes: Mapping[str, tuple[int, ...]]  # by key
    alphas: Mapping[str, float]  # by stem
    metadata: Mapping[str, str]
    config: Mapping[str, Any] | None = None  # of a PEFT folder
    padding: int = 0  # the number of zero bytes after the last tensor
    # A torch file is "nested" if it holds more than named tensors.
    container: Literal["safetensors", "torch", "nested"] = "safetensors"
    suffix: str = ".safetensors"  # of the file's name
