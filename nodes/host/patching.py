"""Turning a LoRA into the patches of a MODEL and a CLIP, as ComfyUI's own loader would."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from torch import Tensor

from ...lora.core.accounting import is_setting
from ...lora.core.errors import LoraError
from ...lora.core.layers import Dense, Layer
from ...lora.core.notes import Note, first_few, warning
from ...lora.core.value import Lora
from ...lora.families import is_text_encoder, rows
from ...lora.families.dialects import respell
from ...lora.families.family import Spans
from ...lora.families.model import Model, match
from ...lora.files.encoding import named_tensors
from ...lora.files.kinds import alpha_rank
from ...lora.operations.reweight import switched_off
from ...lora.operations.trained_tensors import trained_tensors
from ...lora.presentation.words import count
from ...lora.spectral.rounding import unscaled
from .models import HostModel

_RESHAPE = ".reshape_weight"


class Patch(NamedTuple):
    """What one layer, vector or carried tensor does to one weight, in ComfyUI's own form."""

    name: str  # in the LoRA
    key: str  # of the weight
    adapter: Any  # ComfyUI's object for the change
    offset: Any  # (dimension, start, length) in a fused weight, or None
    function: Any  # It reorders the change's rows, or is None.
    placed: Spans | None  # the weight's rows that those two lead to; None for all, in order
    layer: Layer | None  # the change in our form; None if it replaces or widens the weight

    def at(self, strength: float) -> tuple[Any, ...]:
        """An entry of a patcher's `patches`."""
        return strength, self.adapter, 1.0, self.offset, self.function


class Fitted(NamedTuple):
    """A LoRA, prepared for one MODEL and CLIP. It holds no reference to them."""

    whole: Lora  # under the model's names
    applied: Lora  # the part of that which the model has weights for
    misfits: dict[str, str]  # the layers of the wrong shape, each with both shapes in words
    patches: list[Patch]

    def lacking(self, *, has_clip: bool) -> list[str]:
        """What was not applied. Without a CLIP, the text encoders' layers do not count."""
        applied = {patch.name for patch in self.patches}
        changes = *self.whole.layers, *self.whole.vectors, *trained_tensors(self.whole)
        names = (name for name in changes if name not in applied)
        return [name for name in names if has_clip or not is_text_encoder(name)]

    def carried_warnings(self, named: Collection[str] = ()) -> list[Note]:
        """For the unapplied carried tensors that are not `named` yet, such as an embedding."""
        unused = self.whole.carried.keys() - self.applied.carried.keys() - set(named)
        names = sorted(name for name in unused if not is_setting(name))
        text = f"{self.whole.name} has tensors that were not applied: {first_few(names)}."
        return [warning("not_applied", text, names)] if names else []


def fit(host: HostModel, lora: Lora) -> Fitted:
    """Finds the weight of each layer, by the key map of the running ComfyUI."""
    import comfy.lora

    model, targets = host
    lora = _as_looked_up(match(lora, model))
    misfits, keys = _misfits(lora, model), lora.spelling.keys
    names = (*lora.layers, *lora.vectors, *lora.carried)
    known = [x for x in names if x in keys and keys[x].stem in model.stems and x not in misfits]
    own_map = {keys[name].stem: targets[keys[name].stem] for name in known}
    loaded, patches = comfy.lora.load_lora(host_tensors(_only(lora, known)), own_map), []
    for name in known:
        target, (path, placed) = own_map[keys[name].stem], model.stems[keys[name].stem]
        if name in lora.vectors and name.endswith(".bias"):
            has_bias = isinstance(target, str) and f"{path}.bias" in model.shapes
            target = f"{target.removesuffix('.weight')}.bias" if has_bias else ""
        if (adapter := loaded.pop(target, None)) is not None:
            # A target is a key, or (key, offset), or (key, offset, function).
            parts: list[Any] = [target] if isinstance(target, str) else [*target]
            key, (offset, function) = parts[0], [*parts, None, None][1:3]
            patches.append(Patch(name, key, adapter, offset, function, placed, _layer(lora, name)))
    return Fitted(lora, _only(lora, [patch.name for patch in patches]), misfits, patches)


def _layer(lora: Lora, name: str) -> Layer | None:
    if name in lora.vectors:
        return Dense(lora.vectors[name].reshape(-1, 1))
    return None if name + _RESHAPE in lora.carried else lora.layers.get(name)


def _only(lora: Lora, names: list[str]) -> Lora:
    """The LoRA with only the tensors of these names. A layer keeps its `reshape_weight`."""
    wanted = set(names)
    return replace(
        lora,
        layers={name: lora.layers[name] for name in names if name in lora.layers},
        vectors={name: lora.vectors[name] for name in names if name in lora.vectors},
        carried={k: x for k, x in lora.carried.items() if k.removesuffix(_RESHAPE) in wanted},
    )


def check_fits_at_all(fitted: Fitted, *, has_clip: bool) -> None:
    """Refuses a LoRA of which nothing, or nothing but biases beside wrong shapes, was applied."""
    whole, applied, misfits, _ = fitted
    names = [*whole.layers, *whole.vectors]
    if all(map(is_text_encoder, names)) and switched_off(whole):
        return  # The user has asked for this, as in a sweep of blocks.
    if names and not has_clip and all(map(is_text_encoder, names)):
        raise LoraError("it changes only text encoders: connect a CLIP", file=whole.name)
    if not applied.layers and (misfits or not applied.vectors):
        cause = f"none of its {count(len(whole.layers), 'layer')} is in this model"
        name, cause = next(iter(misfits.items()), (None, cause))
        raise LoraError(f"{cause}: it was made for another one", file=whole.name, layer=name)


def patched(
    model: Any, clip: Any, fitted: Fitted, strength_model: float, strength_clip: float
) -> tuple[Any, Any]:
    """Clones of the MODEL and the CLIP with ordinary patches, as ComfyUI's loader gives them."""
    model, clip = model.clone(), clip and clip.clone()
    sides = [(model, strength_model), *([(clip.patcher, strength_clip)] if clip else [])]
    for for_clip, (patcher, strength) in enumerate(sides):
        for patch in fitted.patches:
            if is_text_encoder(patch.name) == bool(for_clip):
                patcher.patches.setdefault(patch.key, []).append(patch.at(strength))
        patcher.patches_uuid = uuid4()
        attach_metadata(patcher, fitted.whole)
    return model, clip


def attach_metadata(patcher: Any, lora: Lora) -> None:
    """As ComfyUI's loader does. Its nodes for LTX's IC-LoRAs read their settings from there."""
    if lora.metadata:
        patcher.set_attachments("lora_metadata", dict(lora.metadata))


def hooks_of(lora: Lora, strength_model: float, strength_clip: float, earlier: Any) -> Any:
    """ComfyUI's HookGroup for the LoRA, after the `earlier` hooks if there are any."""
    import comfy.hooks

    tensors = host_tensors(_as_looked_up(lora))
    hooks = comfy.hooks.create_hook_lora(tensors, strength_model, strength_clip)
    return hooks if earlier is None else earlier.clone_and_combine(hooks)


def host_tensors(lora: Lora) -> Mapping[str, Tensor]:
    """The LoRA's own tensors under its keys. Scales go into alphas, so nothing is copied."""
    layers, alphas = dict(lora.layers), {}
    for name, layer in lora.layers.items():
        if layer.scale != 1 and (rank := alpha_rank(layer)):
            alphas[f"{lora.spelling.keys[name].stem}.alpha"] = layer.scale * rank
        elif layer.scale != 1:  # ComfyUI ignores the alpha of this kind of layer.
            layers[name] = unscaled(layer)
    tensors = {key: tensor for key, tensor, _ in named_tensors(replace(lora, layers=layers))}
    values = torch.tensor([*alphas.values()], dtype=torch.float64)
    return tensors | dict(zip(alphas, values, strict=True))


def _misfits(lora: Lora, model: Model) -> dict[str, str]:
    """ComfyUI would only log these, or reshape them if they have the right number of values."""
    misfits = {}
    for name, layer in lora.layers.items():
        target = model.stems.get(lora.spelling.keys[name].stem)
        if target and (shape := model.shapes[target.path]):
            shape = rows.count(target.rows) if target.rows else shape[0], shape[1]
            if shape != layer.shape and name + _RESHAPE not in lora.carried:
                misfits[name] = "it is {}×{} where the model has {}×{}".format(*layer.shape, *shape)
    for name, vector in lora.vectors.items():
        target = model.stems.get(lora.spelling.keys[name].stem)
        shape = target and model.shapes.get(target.path + ".bias" * name.endswith(".bias"))
        if shape and vector.numel() != shape[0] * shape[1]:
            misfits[name] = (
                f"it has {vector.numel()} values where the model has {shape[0] * shape[1]}"
            )
    return misfits


def _as_looked_up(lora: Lora) -> Lora:
    # ComfyUI renames the keys of a control LoRA before it looks them up.
    return respell(lora, "comfy" if lora.spelling.control else None)
