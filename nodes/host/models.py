"""A MODEL's and a CLIP's weights by name and shape, with the LoRA keys that ComfyUI takes."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch

from ...lora.core.spelling import COMFY
from ...lora.families.encoders import PREFIX
from ...lora.families.family import Shape, Spans
from ...lora.families.model import Model, Target, shape_of


def described(model: Any, clip: Any) -> Model:
    """`clip` may be None."""
    import comfy.lora

    modules = [(model.model, comfy.lora.model_lora_keys_unet, "")]
    if clip is not None:
        modules.append((clip.cond_stage_model, comfy.lora.model_lora_keys_clip, PREFIX))
    shapes: dict[str, Shape | None] = {}
    stems = {}
    for module, key_map, prefix in modules:
        weights = module.state_dict()
        paths = {
            key: prefix + key.removeprefix(COMFY.prefix).removesuffix(".weight")
            for key in weights
            if prefix or key.startswith(COMFY.prefix)
        }
        shapes |= {path: shape_of(weights[key]) for key, path in paths.items()}
        for stem, target in key_map(module, {}).items():
            key, part, *reorder = (target, None) if isinstance(target, str) else target
            if key in paths:
                rows = part and [(part[1], part[1] + part[2])]  # (axis, start, length)
                rows = _reordered(reorder[0], len(weights[key])) if reorder else rows
                stems[stem] = Target(paths[key], rows)
    return Model("the MODEL", shapes, stems)


def _reordered(reorder: Callable[[torch.Tensor], torch.Tensor], height: int) -> Spans:
    """Where ComfyUI's function puts each run of a layer's rows."""
    places = reorder(torch.arange(height)).argsort().tolist()
    runs = ([*run] for _, run in groupby(enumerate(places), lambda x: x[1] - x[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]
