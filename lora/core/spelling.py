"""How a LoRA's file named its tensors, kept so that a result can be written the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Pair(NamedTuple):
    """What follows a layer's stem in the keys of its two factors."""

    up: str
    down: str


UP_DOWN = Pair(".lora_up.weight", ".lora_down.weight")
B_A = Pair(".lora_B.weight", ".lora_A.weight")
PROCESSOR = Pair("_lora.up.weight", "_lora.down.weight")
UNET = Pair(".lora.up.weight", ".lora.down.weight")
EMBEDDING = Pair(".lora_embedding_A", ".lora_embedding_B")  # PEFT stores both transposed


class Style(NamedTuple):
    """A rule that spells any layer. A prefix that ends in `_` writes the path's dots as `_`."""

    prefix: str
    diffusers: bool = False  # the path in diffusers' model, not in the original one
    pair: Pair = UP_DOWN
    alpha: bool = True


class Key(NamedTuple):
    """The spelling of one layer, or of one tensor."""

    stem: str
    pair: Pair = UP_DOWN
    alpha: bool = True
    ending: str = ""  # of a single tensor
    loads: bool = True  # False if ComfyUI is known not to take it


COMFY = Style("diffusion_model.")


@dataclass(frozen=True, eq=False)
class Spelling:
    style: Style = COMFY  # for whatever has no key of its own
    keys: Mapping[str, Key] = field(default_factory=dict)  # by canonical name
    family: str | None = None  # the model whose native paths the names are
    families: tuple[str, ...] = ()  # the known models that the names and shapes fit
    adapter_config: Mapping[str, Any] = field(default_factory=dict)  # PEFT's, if it had one
    vector_dtype: torch.dtype | None = None  # where biases and norms were not stored as the factors
    control: bool = False  # a control LoRA of Black Forest Labs, whose keys load only all together
