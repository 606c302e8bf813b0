"""Giving LoRAs from different trainers the same layer names, so that they can be merged.

No base model is needed. LoRAs that cannot be for one model are refused.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from ..core.accounting import all_names
from ..core.errors import LoraError
from ..core.layers import Dense, Layer, factors
from ..core.notes import Note, note
from ..core.spelling import COMFY, KOHYA, Key
from ..core.value import Lora
from . import encoders, recognition, rows
from .dialects import write_key
from .encoders import is_text_encoder
from .family import Family, Shape, any_family, families, family_of, flat, pattern
from .names import NATIVE_PREFIXES, as_family, module_of, renamed

_RESHAPE = ".reshape_weight"
_CONTEXT = "#context"  # stands for every layer whose input is the text encoder's output


def common_form(loras: Sequence[Lora], *, fuse: bool = False) -> list[Lora]:
    """The LoRAs with the same name and the same rows for the same weight.

    Where some have `qkv` and others have q, k and v, all follow the first. With `fuse`, all are
    fused, so that their order does not matter. The first result has keys for the layers of all.
    """
    shared = _shared_families(loras)
    loras = _with_one_family(list(loras), shared)
    if all(set(all_names(lora)) == set(all_names(loras[0])) for lora in loras[1:]):
        loras = _with_one_width(loras)
        check_shapes(loras)
        return [_with_native_keys(loras), *loras[1:]]
    loras = _with_one_fusion(_with_one_width(_with_one_naming(loras)), fuse)
    check_shapes(loras)
    for a, b in combinations(loras, 2):
        _check_same_model(a, b)
    first = _with_keys_of(_with_native_keys(loras), loras[1:])
    base = first.base._replace(candidates=tuple(family.name for family in shared))
    return [replace(first, base=base), *loras[1:]]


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
    known = [lora for lora in loras if lora.base.candidates]
    for a, b in combinations(known, 2):
        if set(a.base.candidates).isdisjoint(b.base.candidates):
            check_shapes([a, b])
            one, other = (" or ".join(lora.base.candidates) for lora in (a, b))
            raise _different_models(a, b, f"the first is for {one}, the second for {other}")
    every = families().values() if known else ()
    return [family for family in every if all(family.name in x.base.candidates for x in known)]


def _with_one_family(loras: list[Lora], shared: list[Family]) -> list[Lora]:
    """A file with too few layers to show its family gets the family of the others."""
    likely = [x for x in shared if any(x.name == lora.base.family for lora in loras)]
    if not likely:
        known = [lora for lora in loras if lora.base.candidates]
        shapes = {name: x.shape for lora in known for name, x in lora.layers.items()}
        likely = recognition.likeliest([x for x in shared if not x.marks] or shared, shapes)
        if not recognition.name_alike(likely, shapes):
            return loras
    # A family with marks is only chosen on evidence, while the others may have been a default.
    family = max(likely, key=lambda x: bool(x.marks))
    return [
        as_family(lora, family)
        if lora.base.candidates or all(flat(name) in family.names for name in _denoiser(lora))
        else replace(lora, base=lora.base._replace(family=family.name))
        for lora in loras
    ]


def _with_one_naming(loras: list[Lora]) -> list[Lora]:
    """Where one file names a layer more fully than another, all get the fuller name."""
    # A flat name does not show where its dots were, but another file may have them.
    dotted = {flat(name): name for lora in loras for name in lora.spelling.keys}
    for name in (name for lora in loras for name in all_names(lora)):
        if name.count(".") > dotted.setdefault(flat(name), name).count("."):
            dotted[flat(name)] = name
    # A layer of an unnamed text encoder gets the encoder's name, if the files name only one.
    named: dict[str, set[str]] = {}
    for name in dotted.values():
        encoder, path = encoders.split_name(name)
        if encoder:
            named.setdefault(flat(encoders.UNNAMED + path), set()).add(name)
    dotted |= {unnamed: names.pop() for unnamed, names in named.items() if len(names) == 1}
    return [renamed(lora, lambda name: dotted.get(flat(name), name)) for lora in loras]


def _with_one_width(loras: list[Lora]) -> list[Lora]:
    """Where one LoRA adds inputs to a layer, as control LoRAs do, the others get zeros there."""
    names = {x.removesuffix(_RESHAPE) for lora in loras for x in lora.carried if _RESHAPE in x}
    if control := family_of(loras[0]).control:
        names.add(control.widens)
    for name in names:
        layers = [lora.layers[name] for lora in loras if name in lora.layers]
        if len({layer.shape[1] for layer in layers}) > 1:
            loras = [_widened(lora, name, max(layers, key=lambda x: x.shape[1])) for lora in loras]
    return loras


def _widened(lora: Lora, name: str, widest: Layer) -> Lora:
    layer, (height, width) = lora.layers.get(name), widest.shape
    if layer is None or layer.magnitude is not None:
        return lora
    if layer.shape[1] < width:
        plain = layer.low_rank()
        down = rows.add_rows([plain.down.float().T], [[(0, layer.shape[1])]], width)
        layer = replace(plain, down=down.T.contiguous())
    shape = [height, width // math.prod(widest.kernel), *widest.kernel]
    reshape = next(factors(layer))[:0].cpu().long().new_tensor(shape)
    carried = {name + _RESHAPE: reshape, **lora.carried}
    keys = {name + _RESHAPE: Key(COMFY.prefix + name, ending=_RESHAPE), **lora.spelling.keys}
    spelling = replace(lora.spelling, keys=keys)
    return replace(lora, layers={**lora.layers, name: layer}, carried=carried, spelling=spelling)


def _with_one_fusion(loras: list[Lora], fuse: bool) -> list[Lora]:
    """Fuse or split the layers, so that no row of a weight is under two names."""
    family, apart = family_of(loras[0]), loras[0].spelling.style.paths == "diffusers"

    def overlaps() -> list[str]:
        return rows.overlapping({name for lora in loras for name in lora.layers}, family)

    if apart and not fuse and overlaps():
        loras = [replace(x, layers=rows.split(x.layers, family, any_kind=True)) for x in loras]
    elif not (apart or fuse or overlaps() or any(family.slice(x).part for x in loras[0].layers)):
        # Saving would fuse the slices of the others anyway, and then exceed a limit on the rank.
        loras = [replace(x, layers=rows.fuse(x.layers, family)) for x in loras]
    if overlaps():  # Not every fused weight can be split, so fusing is also the second try.
        loras = [replace(x, layers=rows.fuse(x.layers, family, any_kind=True)) for x in loras]
    if weights := overlaps():
        raise _cannot_regroup(weights[0], loras)
    return loras


def _cannot_regroup(weight: str, loras: Sequence[Lora]) -> LoraError:
    parts = [(x.name, y) for x in loras for name, y in x.layers.items() if name.startswith(weight)]
    shapes = dict.fromkeys("×".join(map(str, layer.shape)) for _, layer in parts)
    cause = f"the shapes do not fit ({', '.join(shapes)})"
    if dora := next((file for file, layer in parts if layer.magnitude is not None), None):
        cause = f"{dora} is a DoRA. Make it a plain LoRA first, with its base model's weights"
    return LoraError(
        f"it is fused in one file and in parts in another, and cannot be regrouped: {cause}",
        file=" and ".join(dict.fromkeys(file for file, _ in parts)),
        layer=weight,
    )


def _with_native_keys(loras: Sequence[Lora]) -> Lora:
    """The first LoRA. For an unknown model it gets ComfyUI's prefix, if another shows it fits."""
    first, spelling = loras[0], loras[0].spelling
    if first.base.family or spelling.style.prefix in NATIVE_PREFIXES:
        return first
    for other in loras[1:]:
        style = other.spelling.style
        if style.prefix in NATIVE_PREFIXES and _denoiser(first).keys() & other.layers.keys():
            keys = {name: key for name, key in spelling.keys.items() if is_text_encoder(name)}
            style = KOHYA if spelling.style.flat else style
            return replace(first, spelling=replace(spelling, style=style, keys=keys))
    return first


def _with_keys_of(first: Lora, others: Sequence[Lora]) -> Lora:
    """The first LoRA, with keys for the others' layers whose keys the family cannot give."""
    keys, style, family = dict(first.spelling.keys), first.spelling.style, family_of(first)
    for lora in others:
        for name, key in lora.spelling.keys.items():
            if name in keys or (module_of(lora, name) in family.paths and name not in lora.carried):
                continue
            if name in lora.layers:
                is_weight = not isinstance(lora.layers[name], Dense)
                keys[name] = write_key(name, key, style, family, is_weight)
            else:
                keys[name] = key._replace(loads=False) if lora.spelling.control else key
    return replace(first, spelling=replace(first.spelling, keys=keys))


def check_shapes(loras: Sequence[Lora]) -> None:
    """Raise unless each layer and vector has the same shape in all the LoRAs that have it."""
    seen: dict[str, tuple[int, ...]] = {}
    for lora in loras:
        items: dict[str, Any] = {**lora.layers, **lora.vectors}
        shapes = {name: x.shape for name, x in items.items()}
        if seen and shapes != seen:
            for name in (name for name in shapes if seen.get(name, shapes[name]) != shapes[name]):
                first = next(x for x in loras if name in all_names(x))
                raise _different_shapes(first, lora, name, seen[name], shapes[name])
        seen |= shapes


def _check_same_model(a: Lora, b: Lora) -> None:
    """Raise unless the two look like parts of one model, even if they share no layer."""
    if cause := _contradiction(a, b) or _contradiction(b, a):
        raise _different_models(a, b, cause)
    first, second = _denoiser(a), _denoiser(b)
    if not first or not second or first.keys() & second.keys():
        return
    # They share no layer, so compare the layers that have the same position in different blocks.
    positions = _by_position(first), _by_position(second)
    for position in positions[0].keys() & positions[1].keys():
        ours, theirs = positions[0][position], positions[1][position]
        if position == _CONTEXT:
            fit = any(one[1] == other[1] for one in ours for other in theirs)
        else:
            fit = any(map(theirs.get, ours)) or position.startswith(any_family().uneven_stacks)
        if not fit:
            (shape, name), (other_shape, _) = min(ours.items()), min(theirs.items())
            raise _different_shapes(a, b, name, shape, other_shape)
    stacks = [{position.partition("#")[0] for position in own} for own in positions]
    widths = [{n for shape in shapes.values() for n in shape} for shapes in (first, second)]
    both_known = a.base.candidates and b.base.candidates
    if not both_known and not (stacks[0] & stacks[1] and widths[0] & widths[1]):
        cause = f"no layer or block is in both (one has {min(first)}, the other {min(second)})"
        raise _different_models(a, b, cause)


def _contradiction(one: Lora, other: Lora) -> str:
    """What `other` has that no family of `one` has; "" if there is nothing."""
    if not (possible := [families()[name] for name in one.base.candidates]):
        return ""
    # Keys name an encoder for certain only if trainers number the encoders of its architecture.
    for encoder in (name for x in encoders.architectures() if x.numbered for name in x.names):
        if not any(encoder in family.encoders for family in possible):
            prefix = f"{encoders.PREFIX}{encoder}."
            changes = [any(name.startswith(prefix) for name in x.layers) for x in (one, other)]
            if changes == [False, True]:
                return f"{other.name} changes {encoder}, which {possible[0].name} does not have"
    for family in possible:
        unknown = {pattern(name) for name in _denoiser(other) if flat(name) not in family.names}
        has_more_blocks = not family.uneven_stacks and unknown & family.patterns
        if not (has_more_blocks and unknown - family.patterns):
            return ""
    return f"{other.name} has blocks and layers that {possible[0].name} does not have"


def _denoiser(lora: Lora) -> dict[str, Shape]:
    """The shapes of the layers that are not in a text encoder."""
    return {name: x.shape for name, x in lora.layers.items() if not is_text_encoder(name)}


def _by_position(shapes: dict[str, Shape]) -> dict[str, dict[Shape, str]]:
    """The shapes at each position in a block, each with the name of a layer that has it."""
    positions: dict[str, dict[Shape, str]] = {}
    context_layers = tuple(map(flat, any_family().context_layers))
    for name, shape in shapes.items():
        # Only the first number counts blocks: `mlp.0` and `mlp.2` are different positions.
        position = re.sub(r"\d+", "#", flat(name), count=1)
        position = position if "#_" in position else name
        position = _CONTEXT if flat(name).endswith(context_layers) else position
        positions.setdefault(position, {})[shape] = name
    return positions


def _different_models(a: Lora, b: Lora, cause: str, layer: str | None = None) -> LoraError:
    files = f"{a.name} and {b.name}"
    return LoraError(f"they are for different models: {cause}", file=files, layer=layer)


def _different_shapes(a: Lora, b: Lora, name: str, *shapes: tuple[int, ...]) -> LoraError:
    one, other = ("×".join(map(str, shape)) for shape in shapes)
    return _different_models(a, b, f"its shape is {one} in the first, {other} in the second", name)
