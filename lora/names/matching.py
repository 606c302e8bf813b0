"""Bringing LoRAs from different trainers under the same names, with no base model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

from ..errors import LoraError
from ..layers import Layer
from ..spelling import Spelling
from ..value import Lora
from . import fusion
from .families import FAMILIES
from .family import Family, settled
from .family import flat as flatten
from .kinship import check_kin, check_shapes, different_models
from .stems import family_of, write_stem

Item = TypeVar("Item")


def common_form(loras: Sequence[Lora], *, fuse: bool = False) -> list[Lora]:
    """The LoRAs with the same name and the same rows for the same weight.

    Where some have `qkv` and others q, k and v, all follow the first; with `fuse`, all are fused,
    so that the order does not matter. The first result can spell the layers of them all.
    """
    loras = list(loras)
    first = loras[0]
    if all(lora.layers.keys() == first.layers.keys() for lora in loras):
        check_shapes(loras)
        if all(lora.vectors.keys() == first.vectors.keys() for lora in loras):
            _shared_families(loras)
            return loras
    loras = _one_naming(loras)
    family = family_of(loras[0].spelling)
    if family:
        loras = _one_fusion(loras, family, fuse)
    check_shapes(loras)
    for a, b in combinations(loras, 2):
        check_kin(a, b)
    return [replace(loras[0], spelling=_spelling_of_all(loras)), *loras[1:]]


def _shared_families(loras: Sequence[Lora]) -> list[Family]:
    known = [lora for lora in loras if lora.spelling.families]
    shared = [
        FAMILIES[name]
        for name in FAMILIES
        if known and all(name in lora.spelling.families for lora in known)
    ]
    for a, b in combinations(known, 2):
        if not set(a.spelling.families) & set(b.spelling.families):
            check_shapes([a, b])
            one, other = (" or ".join(lora.spelling.families) for lora in (a, b))
            raise different_models(a, b, f"the first is for {one}, the second for {other}")
    return shared


def _one_naming(loras: list[Lora]) -> list[Lora]:
    """A file with too few layers to tell its model takes the others' word for it."""
    shared = _shared_families(loras)
    shapes = {
        name: layer.shape
        for lora in loras
        if lora.spelling.families
        for name, layer in lora.layers.items()
    }
    if family := settled(shared, shapes):
        loras = [_as_family(lora, family) for lora in loras]
    # Underscores hide where a path's dots were, unless another file has them.
    dotted = {flatten(name): name for lora in loras for name in lora.spelling.keys}
    for lora in loras:
        for name in (*lora.layers, *lora.vectors):
            if name.count(".") > dotted.setdefault(flatten(name), name).count("."):
                dotted[flatten(name)] = name
    return [_renamed(lora, lambda name: dotted.get(flatten(name), name)) for lora in loras]


def _as_family(lora: Lora, family: Family) -> Lora:
    spelling = lora.spelling
    if spelling.family is None and spelling.families:

        def native(name: str) -> str:
            path, dot, end = (name, "", "") if name in lora.layers else name.rpartition(".")
            shape = lora.layers[path].shape if path in lora.layers else None
            return (family.native(path, shape) or path) + dot + end

        renamed = _renamed(lora, native)
        diffusers = spelling.style.prefix in family.prefixes
        style = spelling.style._replace(diffusers=diffusers)
        # Now that the model is known, so is what ComfyUI takes.
        spelling = replace(spelling, style=style, keys={})
        lora = replace(renamed, vectors=fusion.fuse_vectors(renamed.vectors, family))
    if spelling.families or not any(True for name in lora.layers if "." not in name):
        families = (family.name,) if spelling.families else ()
        spelling = replace(spelling, family=family.name, families=families)
    return replace(lora, spelling=spelling)


def _renamed(lora: Lora, rename: Callable[[str], str]) -> Lora:
    def renamed(items: Mapping[str, Item]) -> dict[str, Item]:
        result = {rename(name): item for name, item in items.items()}
        if len(result) < len(items):
            raise LoraError("it has two spellings of one layer", file=lora.name)
        return result

    spelling = replace(lora.spelling, keys=renamed(lora.spelling.keys))
    return replace(
        lora, layers=renamed(lora.layers), vectors=renamed(lora.vectors), spelling=spelling
    )


def _one_fusion(loras: list[Lora], family: Family, fuse: bool) -> list[Lora]:
    def names() -> set[str]:
        return {name for lora in loras for name in lora.layers if name in family.paths}

    def regroup(how: Callable[..., dict[str, Layer]]) -> list[Lora]:
        return [replace(x, layers=how(x.layers, family, any_kind=True)) for x in loras]

    def mixed() -> list[str]:
        present = names()
        return [
            name
            for name in sorted(present)
            if ":" in name
            and not name.endswith(":qkv")
            and any(
                f"{fusion.whole_of(name, family)}{tag}" in present
                for tag in (("",) if name.endswith(":mlp") else ("", ":qkv"))
            )
        ] + [name for name in present if name.endswith(":qkv") and name[:-4] in present]

    if mixed():
        follow_pieces = not fuse and loras[0].spelling.style.diffusers
        loras = regroup(fusion.split if follow_pieces else fusion.fuse)
    elif not fuse and not loras[0].spelling.style.diffusers and not _has_pieces(loras[0]):
        # Pieces that only the others have would be fused on writing, past any limit on the rank.
        loras = [replace(x, layers=fusion.fuse(x.layers, family)) for x in loras]
    for name in mixed():
        whole = fusion.whole_of(name, family)
        files = " and ".join(
            lora.name
            for lora in loras
            if any(fusion.whole_of(other, family) == whole for other in lora.layers)
        )
        raise LoraError(
            "it is fused in one file and in parts in another, and cannot be regrouped: their "
            "shapes do not fit, or it is a DoRA, which needs the base weights for that",
            file=files,
            layer=whole,
        )
    return loras


def _has_pieces(lora: Lora) -> bool:
    return any(":" in name for name in lora.layers)


def _spelling_of_all(loras: Sequence[Lora]) -> Spelling:
    """The first one's. A layer that only others have follows it, as far as its name allows."""
    spelling = loras[0].spelling
    keys, style, family = dict(spelling.keys), spelling.style, family_of(spelling)
    for lora in loras[1:]:
        for name, key in lora.spelling.keys.items():
            if name in keys:
                continue
            if name in lora.layers and not (family and name in family.paths):
                keys[name] = write_stem(name, key, style, family)
            elif name not in lora.layers and not (
                family and name.rpartition(".")[0] in family.paths
            ):
                keys[name] = key
    return replace(spelling, keys=keys)
