"""Scaling a LoRA: as a whole, by block, and apart for the model and its text encoders."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..core.arguments import check_lora, refuse_dora
from ..core.errors import LoraError
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.blocks import Blocks, matching
from ..families.family import families
from ..families.rules import expand

# Numbers between commas or line breaks, after any name that a list of presets gives them.
_NUMBER = r"-?(?:\d+(?:\.\d*)?|\.\d+)"
_VECTOR = re.compile(rf"\s*(?:[\w.-]+:\s*)?((?:{_NUMBER}[ \t\r]*(?:[,\n][,\s]*|\Z)){{2,}})")


class Strengths(NamedTuple):
    """The arguments of `reweight`, as one value."""

    model: float = 1.0
    clip: float = 1.0
    blocks: str = ""

    def apply(self, lora: Lora) -> Lora:
        model, clip, blocks = self
        return reweight(lora, strength_model=model, strength_clip=clip, blocks=blocks)


def reweight(
    lora: Lora,
    *,
    strength_model: float = 1.0,
    strength_clip: float = 1.0,
    blocks: Mapping[str, float] | str | None = None,
) -> Lora:
    """Scale each layer by its side's strength, and by the last pattern in `blocks` that it matches.

    A pattern is one or more whole parts of a layer's or a block's name, with `*`, `?` and `[0-4]`
    as in a shell: `blocks.1` matches `blocks.1.attn.q` but not `blocks.12.attn.q`. `[20-37]` is
    those numbers, and alone it is those blocks of the model. `attn` is attention by any name.

    Args:
        lora: The LoRA to scale.
        strength_model: The factor for every layer of the diffusion model.
        strength_clip: The factor for every layer of the text encoders.
        blocks: A weight for each pattern; or as text, `pattern=weight` after any block vector.

    Returns:
        The scaled LoRA, without the layers that end at a weight of 0.
    """
    check_lora(lora)
    blocks = read_blocks(lora, blocks) if isinstance(blocks, str) else blocks or {}
    if not isinstance(blocks, Mapping):
        raise LoraError(f'blocks must be a dict, such as {{"attn2": 0.5}}, not {blocks!r:.80}')
    blocks = {pattern: float(weight) for pattern, weight in blocks.items()}
    model, clip = float(strength_model), float(strength_clip)
    for what, weight in [("the model", model), ("the text encoders", clip), *blocks.items()]:
        if not math.isfinite(weight):
            raise LoraError(
                f"the weight of {what} is {weight}, which is not finite", file=lora.name
            )

    weights = {
        name: (clip if is_text_encoder(name) else model) * weight
        for name, weight in layer_weights(lora, blocks).items()
    }
    if all(weight == 1 for weight in weights.values()):
        return lora

    scaled = {name: x for name, x in lora.layers.items() if weights[name] not in (0, 1)}
    refuse_dora(replace(lora, layers=scaled), "scaled")
    step = {"command": "reweight", "strength_model": model, "strength_clip": clip, "blocks": blocks}
    return replace(
        lora,
        layers={
            name: replace(layer, scale=layer.scale * weights[name])
            for name, layer in lora.layers.items()
            if weights[name]
        },
        vectors={
            name: x.float() * weights[name] for name, x in lora.vectors.items() if weights[name]
        },
        recipe=(*lora.recipe, step),
    )


def layer_weights(lora: Lora, blocks: Mapping[str, float]) -> dict[str, float]:
    """By the name of each layer or vector, the weight of the last pattern that it matches, or 1."""
    names = [*lora.layers, *lora.vectors]
    weights = dict.fromkeys(names, 1.0)
    for pattern, weight in blocks.items():
        if not (matched := matching(pattern, names)):
            known = ", ".join(Blocks(list(lora.layers) or names).names)
            cause = f"no layer matches {pattern!r}. Its blocks are: {known}"
            raise LoraError(cause, file=lora.name)
        weights.update(dict.fromkeys(matched, weight))
    return weights


def read_blocks(lora: Lora, text: str) -> dict[str, float]:
    """As `parse_blocks`, but the text may begin with a block vector for this LoRA's model."""
    if not (vector := _VECTOR.match(text)):
        return parse_blocks(text)
    numbers, names = re.findall(_NUMBER, vector[1]), [*lora.layers, *lora.vectors]
    known = (x for name in lora.base.candidates for x in families()[name].block_vectors)
    layouts = {len(patterns): patterns for patterns in map(expand, known)}
    if len(numbers) not in layouts:
        lengths = " or ".join(map(str, sorted(layouts)))
        cause = f"a block vector for this model has {lengths} numbers, not {len(numbers)}"
        unknown = "no block vector is known for this model: write pattern=weight, such as attn=0.5"
        raise LoraError(cause if layouts else unknown, file=lora.name)
    places = zip(layouts[len(numbers)], numbers, strict=True)
    entries = [f"{pattern}={number}" for pattern, number in places if matching(pattern, names)]
    return parse_blocks("\n".join([*entries, text[vector.end() :]]))


def parse_blocks(text: str) -> dict[str, float]:
    """`pattern=weight` entries, between commas or on lines of their own."""
    blocks: dict[str, float] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        try:
            pattern, weight = entry.split("=")
            blocks.pop(pattern.strip(), None)  # the last one wins, so it must come last
            blocks[pattern.strip()] = float(weight)
        except ValueError:
            raise LoraError(f"expected pattern=weight, such as attn=0.5, not {entry!r}") from None
    return blocks
