"""Scaling a LoRA: as a whole, by block, and apart for the model and its text encoders."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from fnmatch import translate

from ..core.arguments import check_lora
from ..core.errors import LoraError
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.blocks import Blocks, block_of


def reweight(
    lora: Lora,
    *,
    strength_model: float = 1.0,
    strength_clip: float = 1.0,
    blocks: Mapping[str, float] | None = None,
) -> Lora:
    """Scale each layer by its side's strength, and by the last pattern in `blocks` that it matches.

    A pattern is one or more whole parts of a layer's or a block's name, with `*`, `?` and `[0-4]`
    as in a shell: `blocks.1` matches `blocks.1.attn.q` but not `blocks.12.attn.q`.
    Layers that end at a weight of 0 are left out.
    """
    check_lora(lora)
    if blocks and not isinstance(blocks, Mapping):
        raise LoraError(f'blocks must be a dict, such as {{"attn2": 0.5}}, not {blocks!r:.80}')
    blocks = {pattern: float(weight) for pattern, weight in (blocks or {}).items()}
    model, clip = float(strength_model), float(strength_clip)
    for what, weight in [("the model", model), ("the text encoders", clip), *blocks.items()]:
        if not math.isfinite(weight):
            raise LoraError(
                f"the weight of {what} is {weight}, which is not finite", file=lora.name
            )

    names = [*lora.layers, *lora.vectors]
    by_block = {}
    for pattern, weight in blocks.items():
        matched = list(filter(_matcher(pattern), names))
        if not matched:
            known = ", ".join(Blocks(list(lora.layers) or names).names)
            raise LoraError(
                f"no layer matches {pattern!r}. Its blocks are: {known}", file=lora.name
            )
        by_block.update(dict.fromkeys(matched, weight))
    weights = {
        name: (clip if is_text_encoder(name) else model) * by_block.get(name, 1.0) for name in names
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


def refuse_dora(lora: Lora, done: str) -> None:
    """What a DoRA does is not linear in its factors, and depends on the weights that it is for."""
    doras = [name for name, layer in lora.layers.items() if layer.magnitude is not None]
    if doras:
        cause = (
            f"a DoRA cannot be {done} without the base model's weights. "
            "Make it a plain LoRA first: with --base, the node DoRA to LoRA, or dora_to_lora"
        )
        raise LoraError(cause, file=lora.name, layer=doras[0])


def _matcher(pattern: str) -> Callable[[str], object]:
    match = re.compile(translate(f"*.{pattern}.*")).match
    return lambda name: match(f".{name.replace(':', '.')}.") or match(f".{block_of(name)}.")
