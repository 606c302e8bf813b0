"""Handing a LoRA to ComfyUI's loader, less the layers that the model lacks."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...lora.core.errors import LoraError
from ...lora.core.value import Lora
from ...lora.families import is_text_encoder, rows
from ...lora.families.dialects import respell
from ...lora.families.model import Model, match
from ...lora.operations.save import to_state_dict
from ...lora.presentation.words import count
from .models import described


class Patched(NamedTuple):
    clones: tuple[Any, Any]  # of the MODEL and of the CLIP, which may be None
    whole: Lora  # under the model's names
    applied: Lora  # the part of that which fitted
    misfits: dict[str, str]  # the layers of the wrong shape, each with both shapes in words


def patch(
    model: Any, clip: Any, lora: Lora, strength_model: float, strength_clip: float
) -> Patched:
    """Apply what fits, as ComfyUI's loader does. It is an error if nothing does."""
    import comfy.sd

    names = [*lora.layers, *lora.vectors]
    if names and clip is None and all(map(is_text_encoder, names)):
        raise LoraError("it changes only text encoders: connect a CLIP", file=lora.name)
    found = described(model, clip)
    lora = _as_looked_up(match(lora, found))
    misfits, keys = _misfits(lora, found), lora.spelling.keys
    layers = {
        k: x for k, x in lora.layers.items() if keys[k].stem in found.stems and k not in misfits
    }
    vectors = {k: x for k, x in lora.vectors.items() if keys[k].stem in found.stems}
    if not layers and (misfits or not vectors):
        cause = f"none of its {count(len(lora.layers), 'layer')} is in this model"
        name, cause = next(iter(misfits.items()), (None, cause))
        raise LoraError(f"{cause}: it was made for another one", file=lora.name, layer=name)
    applied = replace(lora, layers=layers, vectors=vectors)
    tensors = to_state_dict(applied, dtype=torch.float32)
    clones = comfy.sd.load_lora_for_models(model, clip, tensors, strength_model, strength_clip)
    if lora.metadata:  # set here, since older hosts' loaders have no argument for it
        for patcher in (clones[0], clones[1].patcher) if clones[1] else clones[:1]:
            patcher.set_attachments("lora_metadata", dict(lora.metadata))
    return Patched(clones, lora, applied, misfits)


def _misfits(lora: Lora, model: Model) -> dict[str, str]:
    """ComfyUI would only log these, or reshape them if they have the right number of values."""
    misfits = {}
    for name, layer in lora.layers.items():
        target = model.stems.get(lora.spelling.keys[name].stem)
        if target and (shape := model.shapes[target.path]):
            shape = rows.count(target.rows) if target.rows else shape[0], shape[1]
            if shape != layer.shape and f"{name}.reshape_weight" not in lora.carried:
                misfits[name] = "it is {}×{} where the model has {}×{}".format(*layer.shape, *shape)
    return misfits


def hooks_of(lora: Lora, strength_model: float, strength_clip: float, earlier: Any) -> Any:
    """ComfyUI's HookGroup for the LoRA, after the `earlier` hooks if there are any."""
    import comfy.hooks

    tensors = to_state_dict(_as_looked_up(lora), dtype=torch.float32)
    hooks = comfy.hooks.create_hook_lora(tensors, strength_model, strength_clip)
    return hooks if earlier is None else earlier.clone_and_combine(hooks)


def _as_looked_up(lora: Lora) -> Lora:
    # ComfyUI renames the keys of a control LoRA before it looks them up.
    return respell(lora, "comfy" if lora.spelling.control else None)
