"""Handing a LoRA to ComfyUI's loader, less the layers that the model lacks."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...lora.core.errors import LoraError
from ...lora.core.value import Lora
from ...lora.families import is_text_encoder
from ...lora.operations.convert import convert
from ...lora.operations.state_dict import to_state_dict
from ...lora.presentation.words import count

Shape = tuple[int, int]


def patch(
    model: Any, clip: Any, lora: Lora, strength_model: float, strength_clip: float
) -> tuple[tuple[Any, Any], Lora]:
    """Patched clones of the MODEL and the CLIP (or None), and the part of the LoRA that fitted."""
    import comfy.sd

    names = [*lora.layers, *lora.vectors]
    if names and clip is None and all(map(is_text_encoder, names)):
        raise LoraError("it changes only text encoders: connect a CLIP", file=lora.name)
    fitting = _fitting(_as_looked_up(lora), _targets(model, clip))
    tensors = to_state_dict(fitting, dtype=torch.float32)
    patched = comfy.sd.load_lora_for_models(model, clip, tensors, strength_model, strength_clip)
    return patched, fitting


def _targets(model: Any, clip: Any) -> dict[str, Shape | None]:
    """The stems that ComfyUI takes for these, each with its weight's shape if not packed."""
    import comfy.lora

    modules = [(model.model, comfy.lora.model_lora_keys_unet)]
    if clip is not None:
        modules.append((clip.cond_stage_model, comfy.lora.model_lora_keys_clip))
    shapes: dict[str, Shape | None] = {}
    for module, key_map in modules:
        weights = module.state_dict()
        for stem, target in key_map(module, {}).items():
            key, part, *_ = (target, None) if isinstance(target, str) else target
            if (weight := weights.get(key)) is None:
                continue
            size = [*weight.shape] or [1]
            if part:
                size[part[0]] = part[2]  # (dimension, start, length) in a fused weight
            shapes[stem] = (size[0], math.prod(size[1:])) if weight.is_floating_point() else None
    return shapes


def _fitting(lora: Lora, targets: dict[str, Shape | None]) -> Lora:
    """The LoRA less what the model lacks. ComfyUI would only log that, and a wrong shape too."""
    stems = {name: key.stem for name, key in lora.spelling.keys.items()}
    layers = {name: x for name, x in lora.layers.items() if stems[name] in targets}
    vectors = {name: x for name, x in lora.vectors.items() if stems[name] in targets}
    if not layers and not vectors:
        cause = f"none of its {count(len(lora.layers), 'layer')} is in this model"
        raise LoraError(f"{cause}: it was made for another one", file=lora.name)
    widened = {stems[name] for name in lora.carried if name.endswith("reshape_weight")}
    for name, layer in layers.items():
        shape = targets[stems[name]]
        if shape and shape != layer.shape and stems[name] not in widened:
            cause = "it is {}×{} where the model has {}×{}".format(*layer.shape, *shape)
            raise LoraError(f"{cause}: it was made for another one", file=lora.name, layer=name)
    return replace(lora, layers=layers, vectors=vectors)


def hooks_of(lora: Lora, strength_model: float, strength_clip: float, earlier: Any) -> Any:
    """ComfyUI's HookGroup for the LoRA, after the `earlier` hooks if there are any."""
    import comfy.hooks

    tensors = to_state_dict(_as_looked_up(lora), dtype=torch.float32)
    hooks = comfy.hooks.create_hook_lora(tensors, strength_model, strength_clip)
    return hooks if earlier is None else earlier.clone_and_combine(hooks)


def _as_looked_up(lora: Lora) -> Lora:
    # ComfyUI renames the keys of a Flux control LoRA before it looks them up.
    return convert(lora, "comfy" if lora.spelling.control else None)
