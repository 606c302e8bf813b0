"""Bringing LoRAs from different trainers under the same names, with no base model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

from ..core.errors import LoraError
from ..core.layers import Dense
from ..core.spelling import Spelling
from ..core.value import Lora
from . import fusion
from .family import Family, families, flat
from .kinship import check_kin, check_shapes, different_models
from .recognition import settled
from .stems import family_of, write_stem

Item = TypeVar("Item")


def common_form(loras: Sequence[Lora], *, fuse: bool = False) -> list[Lora]:
    """The LoRAs with the same name and the same rows for the same weight.

    Where some have `qkv` and others q, k and v, all follow the first; with `fuse`, all are fused,
    so that the order does not matter. The first result can spell the layers of them all.
    """
    loras = list(loras)
    first, shared = loras[0], _shared_families(loras)
    if all(
        lora.layers.keys() == first.layers.keys()
        and lora.vectors.keys() == first.vectors.keys()
        and lora.carried.keys() == first.carried.keys()
        for lora in loras
    ):
        check_shapes(loras)
        return loras
    loras = _one_naming(loras, shared)
    family = family_of(loras[0].spelling)
    if family:
        loras = _one_fusion(loras, family, fuse)
    check_shapes(loras)
    for a, b in combinations(loras, 2):
        check_kin(a, b)
    spelling = replace(_spelling_of_all(loras), families=tuple(x.name for x in shared))
    return [replace(loras[0], spelling=spelling), *loras[1:]]


def _shared_families(loras: Sequence[Lora]) -> list[Family]:
    """The families that all the LoRAs can be for. Raises if two of them have none in common."""
    known = [lora for lora in loras if lora.spelling.families]
    shared = [
        family
        for name, family in families().items()
        if known and all(name in lora.spelling.families for lora in known)
    ]
    for a, b in combinations(known, 2):
        if not set(a.spelling.families) & set(b.spelling.families):
            check_shapes([a, b])
            one, other = (" or ".join(lora.spelling.families) for lora in (a, b))
            raise different_models(a, b, f"the first is for {one}, the second for {other}")
    return shared


def _one_naming(loras: list[Lora], shared: list[Family]) -> list[Lora]:
    """Name all layers alike. A file with too few layers to tell its family takes the others'."""
    shapes = {
        name: layer.shape
        for lora in loras
        if lora.spelling.families
        for name, layer in lora.layers.items()
    }
    if family := settled(shared, shapes):
        loras = [_as_family(lora, family) for lora in loras]
    # Underscores hide where a path's dots were, unless another file has them.
    dotted = {flat(name): name for lora in loras for name in lora.spelling.keys}
    for lora in loras:
        for name in (*lora.layers, *lora.vectors, *lora.carried):
            if name.count(".") > dotted.setdefault(flat(name), name).count("."):
                dotted[flat(name)] = name
    return [_renamed(lora, lambda name: dotted.get(flat(name), name)) for lora in loras]


def _as_family(lora: Lora, family: Family) -> Lora:
    """The LoRA under this family's native names."""
    if lora.spelling.family is None and lora.spelling.families:
        layers = lora.layers

        def native(name: str) -> str:
            path, dot, end = (name, "", "") if name in layers else name.rpartition(".")
            shape = layers[path].shape if path in layers else None
            return (family.native(path, shape) or path) + dot + end

        lora = _renamed(lora, native)
        # Now that the model is known, its layers can be spelled so that ComfyUI takes them.
        style, keys = lora.spelling.style, lora.spelling.keys
        spelling = replace(
            lora.spelling,
            style=style._replace(diffusers=style.prefix in family.prefixes),
            keys={name: key for name, key in keys.items() if not _is_known(name, lora, family)},
        )
        lora = replace(lora, vectors=fusion.fuse_vectors(lora.vectors, family), spelling=spelling)
    return replace(lora, spelling=replace(lora.spelling, family=family.name))


def _is_known(name: str, lora: Lora, family: Family | None) -> bool:
    """Whether the family's table can spell this layer or vector."""
    module = name if name in lora.layers else name.rpartition(".")[0]
    return family is not None and module in family.paths and name not in lora.carried


def _renamed(lora: Lora, rename: Callable[[str], str]) -> Lora:
    def renamed(items: Mapping[str, Item]) -> dict[str, Item]:
        result = {rename(name): item for name, item in items.items()}
        if len(result) < len(items):
            raise LoraError("it has two spellings of one layer", file=lora.name)
        return result

    spelling = replace(lora.spelling, keys=renamed(lora.spelling.keys))
    layers, vectors, carried = renamed(lora.layers), renamed(lora.vectors), renamed(lora.carried)
    return replace(lora, layers=layers, vectors=vectors, carried=carried, spelling=spelling)


def _one_fusion(loras: list[Lora], family: Family, fuse: bool) -> list[Lora]:
    """Fuse or split, so that no rows of a weight are under two names."""

    def clashes() -> list[str]:
        return fusion.overlapping({name for lora in loras for name in lora.layers}, family)

    apart = loras[0].spelling.style.diffusers
    if clashes():
        regroup = fusion.split if apart and not fuse else fusion.fuse
        loras = [replace(x, layers=regroup(x.layers, family, any_kind=True)) for x in loras]
    elif not apart and not fuse and not any(":" in name for name in loras[0].layers):
        # Pieces that only the others have would be fused on writing, past any limit on the rank.
        loras = [replace(x, layers=fusion.fuse(x.layers, family)) for x in loras]
    for whole in clashes():
        raise _unmatched(whole, loras)
    return loras


def _unmatched(whole: str, loras: Sequence[Lora]) -> LoraError:
    found = [(x.name, y) for x in loras for name, y in x.layers.items() if name.startswith(whole)]
    shapes = dict.fromkeys("×".join(map(str, layer.shape)) for _, layer in found)
    cause = f"the shapes do not fit ({', '.join(shapes)})"
    if dora := next((file for file, layer in found if layer.magnitude is not None), None):
        cause = f"{dora} is a DoRA. Make it a plain LoRA first, with its base model's weights"
    return LoraError(
        f"it is fused in one file and in parts in another, and cannot be regrouped: {cause}",
        file=" and ".join(dict.fromkeys(file for file, _ in found)),
        layer=whole,
    )


def _spelling_of_all(loras: Sequence[Lora]) -> Spelling:
    """The first LoRA's spelling, with keys in its style for the layers that only others have."""
    spelling = loras[0].spelling
    keys, style, family = dict(spelling.keys), spelling.style, family_of(spelling)
    for lora in loras[1:]:
        for name, key in lora.spelling.keys.items():
            if name in keys or _is_known(name, lora, family):
                continue
            if name in lora.layers:
                weight = not isinstance(lora.layers[name], Dense)
                keys[name] = write_stem(name, key, style, family, weight=weight)
            else:
                # The keys of a control LoRA load only in a file of nothing else.
                keys[name] = key._replace(loads=False) if lora.spelling.control else key
    return replace(spelling, keys=keys)
