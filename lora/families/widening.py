"""Layers to which a LoRA adds inputs, as control LoRAs do to their model's first one."""

import math
from dataclasses import replace

import torch

from ..core.layers import Layer
from ..core.spelling import COMFY, Key
from ..core.value import Lora
from .stems import family_of

_RESHAPE = ".reshape_weight"


def widened(loras: list[Lora]) -> list[Lora]:
    """Where one LoRA widens a layer of the model, the others leave its new inputs unchanged."""
    family = family_of(loras[0].spelling)
    names = {
        x.removesuffix(_RESHAPE) for lora in loras for x in lora.carried if x.endswith(_RESHAPE)
    }
    if family and family.fields.get("control"):
        names.add(family.fields["control"]["widens"])
    for name in names:
        found = [lora.layers[name] for lora in loras if name in lora.layers]
        widest = max(found, key=lambda x: x.shape[1], default=None)
        if widest and any(x.shape[1] < widest.shape[1] for x in found):
            loras = [_padded(lora, name, widest) for lora in loras]
    return loras


def _padded(lora: Lora, name: str, widest: Layer) -> Lora:
    layer = lora.layers.get(name)
    if layer is None or layer.magnitude is not None:
        return lora
    if extra := widest.shape[1] - layer.shape[1]:
        plain = layer.low_rank()
        layer = replace(plain, down=torch.nn.functional.pad(plain.down.float(), (0, extra)))
    shape = [widest.shape[0], widest.shape[1] // math.prod(widest.kernel), *widest.kernel]
    carried = {name + _RESHAPE: torch.tensor(shape), **lora.carried}
    keys = {name + _RESHAPE: Key(COMFY.prefix + name, ending=_RESHAPE), **lora.spelling.keys}
    spelling = replace(lora.spelling, keys=keys)
    return replace(lora, layers={**lora.layers, name: layer}, carried=carried, spelling=spelling)
