"""Whether two LoRAs, already under the same names, can be for one model."""

import re
from collections.abc import Sequence

from ..core.errors import LoraError
from ..core.value import Lora
from .encoders import PREFIX, architectures, is_text_encoder
from .family import Family, Shape, families, flat, listed_by_any, pattern

_CONTEXT = "#context"  # the place of every layer that reads the text encoder's output


def different_models(a: Lora, b: Lora, cause: str, layer: str | None = None) -> LoraError:
    """The error to raise for two LoRAs that cannot be used together."""
    return LoraError(
        f"they are for different models: {cause}", file=f"{a.name} and {b.name}", layer=layer
    )


def check_shapes(loras: Sequence[Lora]) -> None:
    """Raise unless each layer and vector has the same shape in all the LoRAs that have it."""
    seen: dict[str, tuple[int, ...]] = {}
    for lora in loras:
        shapes = _shapes(lora)
        if seen and shapes != seen:
            for name, shape in shapes.items():
                if seen.get(name, shape) != shape:
                    other = next(x for x in loras if name in _shapes(x))
                    raise _mismatch(other, lora, name, seen[name], shape)
        seen |= shapes


def check_kin(a: Lora, b: Lora) -> None:
    """Raise unless the two look like parts of one model, even if they share no layer."""
    for one, other in ((a, b), (b, a)):
        possible = [families()[name] for name in one.spelling.families]
        for encoder in _numbered_encoders() if possible else ():
            lacking = not any(encoder in family.encoders for family in possible)
            if lacking and _has(other, encoder) and not _has(one, encoder):
                cause = f"{other.name} changes {encoder}, which {possible[0].name} does not have"
                raise different_models(a, b, cause)
        if possible and all(_rules_out(family, other) for family in possible):
            cause = f"{other.name} has blocks and layers that {possible[0].name} does not have"
            raise different_models(a, b, cause)
    first, second = _denoiser(a), _denoiser(b)
    if not first or not second or first.keys() & second.keys():
        return
    uneven = listed_by_any("uneven_stacks")  # their blocks differ in width
    places = [_by_place(first), _by_place(second)]
    for place in places[0].keys() & places[1].keys():
        ours, theirs = places[0][place], places[1][place]
        if place == _CONTEXT:
            differ = not {shape[1] for shape in ours} & {shape[1] for shape in theirs}
        else:
            differ = not ours.keys() & theirs.keys() and not place.startswith(uneven)
        if differ:
            (shape, name), (other_shape, _) = min(ours.items()), min(theirs.items())
            raise _mismatch(a, b, name, shape, other_shape)
    if a.spelling.families and b.spelling.families:
        return
    stacks = [{place.partition("#")[0] for place in found} for found in places]
    widths = [{n for shape in found.values() for n in shape} for found in (first, second)]
    if not (stacks[0] & stacks[1] and widths[0] & widths[1]):
        cause = f"no layer or block is in both (one has {min(first)}, the other {min(second)})"
        raise different_models(a, b, cause)


def _numbered_encoders() -> list[str]:
    """The encoders that trainers' keys name for certain, so that they are evidence of a model."""
    return [name for x in architectures() if x.get("numbered") for name in x["names"]]


def _rules_out(family: Family, lora: Lora) -> bool:
    """Whether the LoRA has both more blocks than this family, and layers that it lacks."""
    others = {pattern(path) for path in _denoiser(lora) if flat(path) not in family.natives}
    deeper = "uneven_stacks" not in family.fields and others & family.patterns
    return bool(deeper and others - family.patterns)


def _shapes(lora: Lora) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {name: x.shape for name, x in lora.layers.items()}
    shapes.update((name, tuple(vector.shape)) for name, vector in lora.vectors.items())
    return shapes


def _mismatch(a: Lora, b: Lora, name: str, *shapes: tuple[int, ...]) -> LoraError:
    one, other = ("×".join(map(str, shape)) for shape in shapes)
    return different_models(a, b, f"its shape is {one} in the first, {other} in the second", name)


def _has(lora: Lora, encoder: str) -> bool:
    return any(name.startswith(f"{PREFIX}{encoder}.") for name in lora.layers)


def _denoiser(lora: Lora) -> dict[str, Shape]:
    """The shapes of the layers that are no text encoder's."""
    return {name: x.shape for name, x in lora.layers.items() if not is_text_encoder(name)}


def _by_place(shapes: dict[str, Shape]) -> dict[str, dict[Shape, str]]:
    """The shapes at each place in a block, each with a layer that has it."""
    places: dict[str, dict[Shape, str]] = {}
    context_layers = tuple(map(flat, listed_by_any("context_layers")))
    for name, shape in shapes.items():
        context = flat(name).endswith(context_layers)
        # Only the first number counts blocks: `mlp.0` and `mlp.2` are different places.
        place = _CONTEXT if context else re.sub(r"\d+", "#", flat(name), count=1)
        places.setdefault(place if "#_" in place or context else name, {})[shape] = name
    return places
