"""Turning trained heads and other replaced weights into changes, so that they can be weighted."""

from collections.abc import Collection
from dataclasses import replace

from ..core.errors import LoraError, in_file
from ..core.value import Lora
from ..families import trained
from ..families.family import family_of
from ..families.model import match, placed
from ..families.names import PEFT_PREFIX
from ..files.checkpoints import Checkpoint, Weights
from ..runtime.devices import CPU

NEEDS_BASE = "it replaces a weight of the model, so it cannot be weighted without that weight"


def trained_tensors(lora: Lora) -> dict[str, str]:
    """By name, the path of each carried tensor that is a part of what the LoRA has learnt."""
    replacements = {name: trained.replacement(lora, name) for name in lora.carried}
    return {name: x.path for name, x in replacements.items() if x and x.stage != trained.Stage.BASE}


def as_changes(lora: Lora, base: Checkpoint, names: Collection[str]) -> Lora:
    """The LoRA with these trained tensors as their exact differences from the base's weights.

    Those become vectors, whatever their shape. One that has no whole weight of its own shape in the
    base stays as it is, and so do trained tokens.
    """
    weights = Weights.open(base, "the base")
    vectors, carried, originals = dict(lora.vectors), dict(lora.carried), {}
    parameters = dict(lora.spelling.parameters)
    for name in names:
        values, vector = lora.carried[name], _vector_name(lora, trained_tensors(lora)[name])
        own = vector.rpartition(".")[0]
        with in_file(lora.name):
            alone = match(
                replace(lora, layers={}, vectors={}, carried={name: values}), weights.model
            )
            parts, _ = placed(alone, weights.model)
        if len(parts) != 1 or parts[0].target.rows or family_of(alone).slice(own).part:
            continue
        stored = parts[0].target.path
        if not (place := weights.places.get(f"{stored}.weight") or weights.places.get(stored)):
            continue
        with in_file(weights.name):
            original = weights.quantisation.read(place.key, CPU)
        if original.shape != values.shape:
            continue
        if vector in vectors or (vector.endswith(".weight") and own in lora.layers):
            raise LoraError("it has both new values and a change", file=lora.name, layer=name)
        vectors[vector] = carried.pop(name).float() - original.to(values.device).float()
        originals[vector] = original
        if stored in weights.places and not stored.endswith(".bias"):
            parameters[own] = trained_tensors(lora)[name] if name.startswith(PEFT_PREFIX) else ""
    keys = {k: x for k, x in lora.spelling.keys.items() if k in carried or k not in lora.carried}
    originals = {**lora.spelling.originals, **originals}
    spelling = replace(lora.spelling, keys=keys, originals=originals, parameters=parameters)
    return replace(lora, vectors=vectors, carried=carried, spelling=spelling, source=None)


def _vector_name(lora: Lora, path: str) -> str:
    module = path.removesuffix(".bias")
    name = family_of(lora).name_of(module, None) or module
    return f"{name}.bias" if path.endswith(".bias") else f"{name}.weight"
