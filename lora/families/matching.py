"""Bringing LoRAs from different trainers under the same names, with no base model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from ..core.errors import LoraError
from ..core.layers import Dense, factors
from ..core.notes import Note, note
from ..core.spelling import KOHYA, Spelling
from ..core.value import Lora
from . import fusion
from .encoders import UNNAMED, is_text_encoder, split_name
from .family import NATIVE, Family, families, flat
from .kinship import check_kin, check_shapes, different_models
from .recognition import likeliest, settled
from .renaming import as_family, renamed
from .stems import family_of
from .widening import widened
from .writing import write_stem


def common_form(loras: Sequence[Lora], *, fuse: bool = False) -> list[Lora]:
    """The LoRAs with the same name and the same rows for the same weight.

    Where some have `qkv` and others q, k and v, all follow the first; with `fuse`, all are fused,
    so that the order does not matter. The first result can spell the layers of them all.
    """
    shared = _shared_families(loras)
    loras = _one_family(list(loras), shared)
    loras[0] = _with_sources(loras)
    first = loras[0]
    if all(
        lora.layers.keys() == first.layers.keys()
        and lora.vectors.keys() == first.vectors.keys()
        and lora.carried.keys() == first.carried.keys()
        for lora in loras
    ):
        loras = widened(loras)
        check_shapes(loras)
        return [_with_native_keys(loras), *loras[1:]]
    loras = widened(_one_naming(loras))
    family = family_of(loras[0].spelling)
    if family:
        loras = _one_fusion(loras, family, fuse)
    check_shapes(loras)
    for a, b in combinations(loras, 2):
        check_kin(a, b)
    loras[0] = _with_native_keys(loras)
    spelling = replace(_spelling_of_all(loras), families=tuple(x.name for x in shared))
    return [replace(loras[0], spelling=spelling), *loras[1:]]


def are_for_one_model(a: Lora, b: Lora) -> bool:
    """Whether the two have a `common_form`, and so can be compared."""
    try:
        common_form([a, b], fuse=True)
    except LoraError:
        return False
    return True


def regrouping_notes(loras: Sequence[Lora], forms: Sequence[Lora], merged: Lora) -> list[Note]:
    """Why a merge is larger than its inputs, if `common_form` fused or split them into `forms`."""

    def values(lora: Lora) -> int:
        return sum(x.numel() for layer in lora.layers.values() for x in factors(layer))

    growth = values(merged) / max(sum(map(values, loras)), 1)
    if growth <= 1 or [len(x.layers) for x in loras] == [len(x.layers) for x in forms]:
        return []
    text = (
        f"It is {growth:.2f} times as large as its inputs together: some have q, k and v fused and "
        "some apart, and only ComfyUI loads a file that has both. A limit makes it smaller."
    )
    return [note("regrouped", text)]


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


def _one_family(loras: list[Lora], shared: list[Family]) -> list[Lora]:
    """A file with too few layers to tell its family takes that of the others."""
    told = [x for x in shared if any(x.name == lora.spelling.family for lora in loras)]
    if not told:
        shapes = {
            k: x.shape for lora in loras if lora.spelling.families for k, x in lora.layers.items()
        }
        told = likeliest(shared, shapes) or shared
        if not settled(told, shapes):
            return loras
    # A family with marks was chosen for a reason, and the others may have been for want of one.
    family = max(told, key=lambda x: "marks" in x.fields)
    return [
        as_family(lora, family)
        if lora.spelling.families or _fits(lora, family)
        else replace(lora, spelling=replace(lora.spelling, family=family.name))
        for lora in loras
    ]


def _fits(lora: Lora, family: Family) -> bool:
    return all(is_text_encoder(name) or flat(name) in family.natives for name in lora.layers)


def _with_sources(loras: Sequence[Lora]) -> Lora:
    """The first LoRA, which now stands for the files of them all."""
    sources = {id(source): source for lora in loras for source in lora.spelling.sources}
    return replace(loras[0], spelling=replace(loras[0].spelling, sources=(*sources.values(),)))


def _with_native_keys(loras: Sequence[Lora]) -> Lora:
    """The first LoRA of an unknown model, under ComfyUI's prefix if another shows that it fits."""
    first, spelling = loras[0], loras[0].spelling
    if spelling.family or spelling.style.prefix in NATIVE:
        return first
    for other in loras[1:]:
        shared = [x for x in first.layers if x in other.layers and not is_text_encoder(x)]
        if shared and other.spelling.style.prefix in NATIVE:
            keys = {k: x for k, x in spelling.keys.items() if is_text_encoder(k)}
            style = other.spelling.style if not spelling.style.flat else KOHYA
            return replace(first, spelling=replace(spelling, style=style, keys=keys))
    return first


def _one_naming(loras: list[Lora]) -> list[Lora]:
    """Give one name to the layers that one file names more fully than another."""
    # Underscores hide where a path's dots were, unless another file has them.
    dotted = {flat(name): name for lora in loras for name in lora.spelling.keys}
    for lora in loras:
        for name in (*lora.layers, *lora.vectors, *lora.carried):
            if name.count(".") > dotted.setdefault(flat(name), name).count("."):
                dotted[flat(name)] = name
    # A text encoder's layer takes the name of its encoder, if the files name only one such.
    encoders: dict[str, set[str]] = {}
    for name in filter(is_text_encoder, dotted.values()):
        encoder, path = split_name(name)
        if encoder:
            encoders.setdefault(flat(UNNAMED + path), set()).add(name)
    dotted |= {unnamed: names.pop() for unnamed, names in encoders.items() if len(names) == 1}
    return [renamed(lora, lambda name: dotted.get(flat(name), name)) for lora in loras]


def _is_known(name: str, lora: Lora, family: Family | None) -> bool:
    """Whether the family's table can spell this layer or vector."""
    module = name if name in lora.layers else name.rpartition(".")[0]
    return family is not None and module in family.paths and name not in lora.carried


def _one_fusion(loras: list[Lora], family: Family, fuse: bool) -> list[Lora]:
    """Fuse or split, so that no rows of a weight are under two names."""

    def clashes() -> list[str]:
        return fusion.overlapping({name for lora in loras for name in lora.layers}, family)

    apart = loras[0].spelling.style.diffusers
    if clashes():
        regroup = fusion.split if apart and not fuse else fusion.fuse
        loras = [replace(x, layers=regroup(x.layers, family, any_kind=True)) for x in loras]
        if apart and clashes():  # not every fused weight can be split
            loras = [replace(x, layers=fusion.fuse(x.layers, family, any_kind=True)) for x in loras]
    elif not apart and not fuse and not any(":" in name for name in loras[0].layers):
        # Pieces that only the others have would be fused on writing, past any limit on the rank.
        loras = [replace(x, layers=fusion.fuse(x.layers, family)) for x in loras]
    if wholes := clashes():
        raise _unmatched(wholes[0], loras)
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
