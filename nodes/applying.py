"""Patching a MODEL and a CLIP from memory."""

import math
from dataclasses import replace
from typing import Any

import torch

from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.families import is_text_encoder
from ..lora.operations.convert import convert
from ..lora.operations.state_dict import to_state_dict
from ..lora.presentation import panels
from ..lora.presentation.panels.words import count
from .schema import LORA, Node, Result, field, result, strength

_MOST_NAMED = 20

Shape = tuple[int, int]


class Apply(Node):
    """Applies a LoRA straight from memory, as ComfyUI's loader would apply its file, and names the
    layers that the model lacks."""

    title = "Apply LoRA"
    required = {
        "model": field("MODEL", "The diffusion model."),
        "lora": field(LORA, "The LoRA to apply."),
        "strength_model": strength("How strongly it changes the diffusion model."),
        "strength_clip": strength("How strongly it changes the text encoders."),
    }
    optional = {"clip": field("CLIP", "The text encoders, if the LoRA should change them too.")}
    outputs = {
        "model": ("MODEL", "The patched model."),
        "clip": ("CLIP", "The patched text encoders, if any were connected."),
    }

    def run(
        self, model: Any, lora: Lora, strength_model: float, strength_clip: float, clip: Any = None
    ) -> Result:
        import comfy.sd

        names = [*lora.layers, *lora.vectors]
        if not names and not lora.carried:  # as after a block weight of 0 for all
            return result(panels.message("The LoRA is empty, so nothing changed"), model, clip)
        if names and clip is None and all(map(is_text_encoder, names)):
            raise LoraError("it changes only text encoders: connect a CLIP", file=lora.name)
        # ComfyUI renames the keys of a Flux control LoRA before it looks them up.
        lora = convert(lora, "comfy" if lora.spelling.control else None)
        fitting = _fitting(lora, _targets(model, clip))
        tensors = to_state_dict(fitting, dtype=torch.float32)
        patched = comfy.sd.load_lora_for_models(model, clip, tensors, strength_model, strength_clip)
        return result(_panel(lora, fitting, clip is not None), *patched)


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


def _panel(lora: Lora, applied: Lora, has_clip: bool) -> panels.Panel:
    names, found = [*lora.layers, *lora.vectors], {*applied.layers, *applied.vectors}
    left = [name for name in names if name not in found]
    lacking = [name for name in left if has_clip or not is_text_encoder(name)]
    warnings = []
    if lacking:
        listed = ", ".join(lacking[:_MOST_NAMED]) + (" …" if lacking[_MOST_NAMED:] else ".")
        warnings.append(f"The model lacks {count(len(lacking), 'layer')}: {listed}")
    if unused := len(left) - len(lacking):
        warnings.append(f"Connect a CLIP to apply {count(unused, 'text-encoder layer')}.")
    title = f"Applied {len(found):,} of {count(len(names), 'layer')}"
    return panels.message(title, warnings=warnings, notes=lora.notes)
