"""Whether two LoRAs, already under the same names, can be for one model."""

import re
from collections.abc import Sequence

from ..core.errors import LoraError
from ..core.value import Lora
from .encoders import PREFIX, is_text_encoder
from .family import Shape
from .tables import FAMILIES

_CONTEXT = re.compile(r"attn2[._]to_[kv]$")


def different_models(a: Lora, b: Lora, cause: str, layer: str | None = None) -> LoraError:
    return LoraError(
        f"they are for different models: {cause}", file=f"{a.name} and {b.name}", layer=layer
    )


def check_shapes(loras: Sequence[Lora]) -> None:
    """Every name has one shape."""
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
    """Files with no layer in common must still look like parts of one model."""
    for one, other in ((a, b), (b, a)):
        families = [FAMILIES[name] for name in one.spelling.families]
        for clip in ("clip_l", "clip_g"):
            lacking = families and not any(clip in family.encoders for family in families)
            if lacking and _has(other, clip) and not _has(one, clip):
                cause = f"{other.name} changes {clip}, which {families[0].name} does not have"
                raise different_models(a, b, cause)
        if families and all(family.rules_out(_denoiser(other)) for family in families):
            cause = f"{other.name} has blocks and layers that {families[0].name} does not have"
            raise different_models(a, b, cause)
    first, second = _denoiser(a), _denoiser(b)
    if not first or not second or first.keys() & second.keys():
        return
    places = [_by_place(first), _by_place(second)]
    for place in places[0].keys() & places[1].keys():
        ours, theirs = places[0][place], places[1][place]
        if _CONTEXT.search(place):
            differ = not {shape[1] for shape in ours} & {shape[1] for shape in theirs}
        else:
            differ = not ours.keys() & theirs.keys() and not _is_unet(place)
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
    return {name: x.shape for name, x in lora.layers.items() if not is_text_encoder(name)}


def _by_place(shapes: dict[str, Shape]) -> dict[str, dict[Shape, str]]:
    """The shapes at each place in a block, each with a layer that has it."""
    places: dict[str, dict[Shape, str]] = {}
    for name, shape in shapes.items():
        context = _CONTEXT.search(name)
        # Only the first number counts blocks: `mlp.0` and `mlp.2` are different places.
        place = "#attn2.to_k" if context else re.sub(r"\d+", "#", name.replace(".", "_"), count=1)
        places.setdefault(place if "#_" in place or context else name, {})[shape] = name
    return places


def _is_unet(place: str) -> bool:
    """A UNet's blocks differ in width."""
    return place.startswith(("input_b", "middle_b", "output_b", "down_b", "up_b", "mid_b"))
