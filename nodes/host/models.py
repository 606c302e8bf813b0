"""A MODEL's and a CLIP's weights by name and shape, with the LoRA keys that ComfyUI takes."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch

from ...lora.core.spelling import COMFY
from ...lora.families.encoders import PREFIX
from ...lora.families.family import Shape, Spans
from ...lora.families.model import Model, Target, shape_of


class HostModel(NamedTuple):
    """A MODEL and a CLIP, as a LoRA sees them. It holds no reference to them."""

    model: Model
    key_map: dict[str, Any]  # ComfyUI's own map from the stem of a LoRA's key to its weight


def describe(model: Any, clip: Any = None) -> HostModel:
    import comfy.lora
    from comfyui_version import __version__

    key_map = comfy.lora.model_lora_keys_unet(model.model, {})
    if clip:
        key_map = comfy.lora.model_lora_keys_clip(clip.cond_stage_model, key_map)
    modules = [(model.model, ""), *([(clip.cond_stage_model, PREFIX)] if clip else [])]
    shapes: dict[str, Shape | None] = {}
    paths: dict[str, str] = {}
    for module, prefix in modules:
        # A state dict has quantised weights as packed bytes. A parameter knows its true shape.
        parameters = dict(module.named_parameters(remove_duplicate=False))
        for key, stored in module.state_dict().items():
            if prefix or key.startswith(COMFY.prefix):
                paths[key] = prefix + key.removeprefix(COMFY.prefix).removesuffix(".weight")
                shapes[paths[key]] = _true_shape(parameters.get(key, stored))
    stems = {}
    for stem, target in key_map.items():
        key, part, *reorder = (target, None) if isinstance(target, str) else target
        if key in paths:
            rows = part and [(part[1], part[1] + part[2])]  # `part` is (axis, start, length).
            if reorder and (shape := shapes[paths[key]]):
                rows = _reordered(reorder[0], shape[0])
            stems[stem] = Target(paths[key], rows)
    return HostModel(Model("the MODEL", shapes, stems, comfyui=__version__), key_map)


def _true_shape(weight: torch.Tensor) -> Shape | None:
    if shape := getattr(weight, "tensor_shape", None):  # ComfyUI-GGUF's weights have this.
        return shape[0], math.prod(shape[1:])
    return shape_of(weight)


def _reordered(reorder: Callable[[torch.Tensor], torch.Tensor], height: int) -> Spans:
    """Where ComfyUI's function puts each run of a layer's rows."""
    places = reorder(torch.arange(height)).argsort().tolist()
    runs = ([*run] for _, run in groupby(enumerate(places), lambda x: x[1] - x[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]
