"""The same LoRA in another trainer's spelling."""

from collections.abc import Mapping
from dataclasses import replace

from ..core.layers import Dense, Layer, LowRank
from ..core.notes import note
from ..core.spelling import COMFY, Key, Spelling, Style
from ..core.value import Lora
from . import fusion
from .encoders import is_text_encoder
from .family import control_of
from .stems import dialect_style, family_of
from .writing import write_stem

_BESIDE_A_LAYER = ("reshape_weight", "scalar")  # the roles of carried tensors that belong to one
_ENDINGS = {"weight": ".diff", "bias": ".diff_b"}


def respell(lora: Lora, dialect: str | Style | None = None) -> Lora:
    """The LoRA with a key for everything, and with q, k and v fused or split as `dialect` has them.

    With no dialect, it keeps each key that it was read with, if ComfyUI takes that.
    """
    spelling = target_spelling(lora, dialect)
    style, family, own = spelling.style, family_of(spelling), spelling.keys
    if family and lora.spelling.loader:
        lora = replace(lora, vectors=fusion.fuse_vectors(lora.vectors, family))
    layers = {name: layer for name, layer in lora.layers.items() if layer.rank}
    notes = []
    if family and (keyless := {name: x for name, x in layers.items() if name not in own}):
        # A piece and its whole may both be present, and a key can be written only once.
        wholes = {fusion.whole_of(name, family) for name in keyless}
        regrouped = {k: x for k, x in layers.items() if fusion.whole_of(k, family) in wholes}
        moved = (fusion.split if style.diffusers else fusion.fuse)(regrouped, family)
        layers = {name: x for name, x in layers.items() if name not in regrouped} | moved
        layers = dict(sorted(layers.items())) if moved.keys() != regrouped.keys() else layers
        if stuck := [name for name in moved if _is_stuck(name, spelling)]:
            text = (
                f"{len(stuck)} layers, such as {stuck[0]}, cannot be fused or split as this "
                "dialect has them; they have other names that ComfyUI takes."
            )
            notes.append(note("cannot_regroup", text, stuck))
    keys = {name: own.get(name) or layer_key(lora, name, spelling) for name in layers}
    keys |= single_keys(lora, spelling)
    if _needs_one_alpha(layers, keys, spelling):
        keys = {name: key._replace(alpha=False) for name, key in keys.items()}
    for name in lora.carried:
        # ComfyUI looks for these under their layer's stem and nowhere else.
        module, _, role = name.rpartition(".")
        if role in _BESIDE_A_LAYER and module in layers and keys[name].stem:
            keys[name] = keys[name]._replace(stem=keys[module].stem)
    if isinstance(dialect, str) and (kept := _unconverted(lora, keys, spelling)):
        text = (
            f"{len(kept)} layers, such as {kept[0]}, keep their names: they are of no known model, "
            f"so their {dialect} names cannot be told."
        )
        notes.append(note("names_kept", text, kept))
    spelling = replace(spelling, keys=keys, steps_read=None)
    return replace(lora, layers=layers, spelling=spelling).with_notes(*notes)


def target_spelling(lora: Lora, dialect: str | Style | None) -> Spelling:
    """The style to write in for ComfyUI, with those of the LoRA's keys that stay as they are."""
    spelling = lora.spelling
    if dialect is None and spelling.loader:
        dialect = "comfy"
    if dialect is not None:
        style = (
            dialect if isinstance(dialect, Style) else dialect_style(dialect, family_of(spelling))
        )
        return replace(spelling, style=style, keys={}, control=None, loader=None)
    if spelling.control and not _still_control(lora):
        return replace(spelling, style=COMFY, keys={}, control=None)
    return replace(spelling, keys={name: key for name, key in spelling.keys.items() if key.loads})


def layer_key(lora: Lora, name: str, target: Spelling) -> Key:
    """A new key for this layer in the target's style."""
    weight = not isinstance(lora.layers.get(name), Dense)
    old = _old_key(lora, name)
    return write_stem(name, old, target.style, family_of(target), weight=weight)


def single_keys(lora: Lora, target: Spelling) -> dict[str, Key]:
    """The keys of the vectors and of the carried tensors."""
    keys = {}
    family = family_of(target)
    for name in (*lora.vectors, *lora.carried):
        module, _, end = name.rpartition(".")
        if name in target.keys:
            keys[name] = target.keys[name]
        elif name in lora.carried and name not in lora.spelling.keys:
            keys[name] = Key(name)
        else:
            key = write_stem(module, _old_key(lora, name), target.style, family, weight=False)
            keys[name] = key._replace(ending=_ENDINGS.get(end, f".{end}"))
    return keys


def _needs_one_alpha(
    layers: Mapping[str, Layer], keys: Mapping[str, Key], target: Spelling
) -> bool:
    """Whether diffusers would give all these layers one alpha, although their ranks differ.

    A saved layer's alpha is its rank, which is what every loader assumes where it finds none.
    """
    family = family_of(target)
    if (
        not family
        or not family.processors
        or not all(isinstance(x, LowRank) for x in layers.values())
    ):
        return False
    return len({x.rank for name, x in layers.items() if keys[name].alpha}) > 1


def _old_key(lora: Lora, name: str) -> Key | None:
    return None if lora.spelling.control else lora.spelling.keys.get(name)


def _still_control(lora: Lora) -> bool:
    """Whether ComfyUI would still know it as a control LoRA, with no key of another style in it."""
    keys, names = lora.spelling.keys, (*lora.layers, *lora.vectors, *lora.carried)
    return all(name in keys for name in names) and bool(
        control_of({keys[x].stem + (keys[x].ending or keys[x].pair.down) for x in names})
    )


def _is_stuck(name: str, target: Spelling) -> bool:
    """Whether a layer is fused where the target has pieces, or a piece where it has them fused."""
    family = family_of(target)
    if family is None or name not in family.paths:
        return False
    return not family.paths[name] if target.style.diffusers else ":" in name


def _unconverted(lora: Lora, keys: Mapping[str, Key], target: Spelling) -> list[str]:
    """The stems that stayed in another style, because their layers are of no known model."""
    family = family_of(target)
    return [
        keys[name].stem
        for name in lora.layers
        if name in keys
        and not is_text_encoder(name)
        and not (family and name in family.paths)
        and not keys[name].stem.startswith(target.style.prefix)
    ]
