"""Giving a LoRA's layers other names, once more is known about its model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from ..core.errors import LoraError
from ..core.value import Lora
from . import fusion
from .family import Family, Shape
from .stems import read_stems

Item = TypeVar("Item")


def renamed(lora: Lora, rename: Callable[[str], str]) -> Lora:
    """The LoRA with `rename` applied to the name of every layer, vector and carried tensor."""

    def apply(items: Mapping[str, Item]) -> dict[str, Item]:
        result = {rename(name): item for name, item in items.items()}
        if len(result) < len(items):
            raise LoraError("it has two spellings of one layer", file=lora.name)
        return result

    layers, vectors, carried = apply(lora.layers), apply(lora.vectors), apply(lora.carried)
    keys = {rename(name): key for name, key in lora.spelling.keys.items()}
    spelling = replace(lora.spelling, keys=keys)
    if lora.calibration:
        seen = [{rename(name): x for name, x in run.layers.items()} for run in lora.calibration]
        runs = (replace(run, layers=x) for run, x in zip(lora.calibration, seen, strict=True))
        lora = replace(lora, calibration=tuple(runs))
    return replace(lora, layers=layers, vectors=vectors, carried=carried, spelling=spelling)


def stems_of(lora: Lora) -> dict[str, str]:
    """By name, the stem of everything that has one and belongs to a layer of the model."""
    keys = lora.spelling.keys.items()
    return {name: x.stem for name, x in keys if name in lora.layers or (x.stem and x.ending)}


def by_stems(lora: Lora, names: Mapping[str, str]) -> Lora:
    """The LoRA with the name that `names` gives to each of its stems, where it gives one."""
    stems = stems_of(lora)

    def rename(name: str) -> str:
        if (module := names.get(stems.get(name, ""))) is None:
            return name
        return module if name in lora.layers else f"{module}.{name.rpartition('.')[2]}"

    return renamed(lora, rename)


def as_family(lora: Lora, family: Family) -> Lora:
    """The LoRA as it would have been read if its family had been known."""
    if lora.spelling.family == family.name:
        return lora
    stems = stems_of(lora)
    shapes: dict[str, Shape | None] = dict.fromkeys(stems.values())
    shapes |= {stems[name]: layer.shape for name, layer in lora.layers.items() if name in stems}
    naming = read_stems(shapes, family)
    lora = by_stems(lora, naming.names)
    spelling = replace(lora.spelling, family=family.name)
    if stems and not spelling.control:
        keys = {
            # A vector's key may be at fault in its ending too, which no family mends.
            name: key._replace(loads=taken is not False and (key.loads or name in lora.layers))
            for name, key in spelling.keys.items()
            for taken in [naming.taken.get(key.stem)]
        }
        style = naming.style._replace(pair=spelling.style.pair, alpha=spelling.style.alpha)
        spelling = replace(spelling, keys=keys, style=style)
    return replace(lora, vectors=fusion.fuse_vectors(lora.vectors, family), spelling=spelling)
