"""Scaling a LoRA: its model and its text encoders by a strength each, and its blocks by weights."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..core.arguments import check_lora, refuse_dora
from ..core.errors import LoraError
from ..core.recipe import new_step, own_steps
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.blocks import Blocks, block_of, in_order, matching
from ..families.family import families
from ..families.rules import expand
from .trained_tensors import NEEDS_BASE, trained_tensors

# A block vector is a list of numbers, one for each block, such as "1,0,0,1". It starts a line. It
# may have brackets, and before it "lbw=" or the name of a preset with a colon.
_NUMBER = r"-?(?:\d+(?:\.\d*)?|\.\d+)"
_VECTOR = re.compile(
    rf"^[ \t]*(?:lbw[ \t]*=|[\w.-]+:)?[ \t]*[\[(]?[ \t]*({_NUMBER}(?:[,\s]+{_NUMBER})+)"
    r"(?:[ \t,]*[\])])?[ \t\r]*(?=[,\n]|\Z)",
    re.MULTILINE,
)


class Strengths(NamedTuple):
    """The arguments of `reweight`, as one value."""

    model: float = 1.0
    clip: float = 1.0
    blocks: str = ""

    def apply(self, lora: Lora) -> Lora:
        model, clip, blocks = self
        return reweight(lora, strength_model=model, strength_clip=clip, blocks=blocks)

    def weights(self, lora: Lora) -> dict[str, float]:
        """The factor that each of the LoRA's tensors would get, by name."""
        return _factors(lora, self.model, self.clip, read_blocks(lora, self.blocks))

    def apply_as_comfyui(self, lora: Lora) -> Lora:
        """ComfyUI's loader sets a replaced weight in full at any strength, so those stay."""
        return replace(self.apply(replace(lora, carried={})), carried=lora.carried)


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
        blocks: A weight for each pattern; or as text, `pattern=weight` entries and block vectors.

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

    weights = _factors(lora, model, clip, blocks)
    if all(weight == 1 for weight in weights.values()):
        return lora
    for name in (name for name in trained_tensors(lora) if weights[name] not in (0, 1)):
        raise LoraError(NEEDS_BASE, file=lora.name, layer=name, code="needs_replaced_weight")

    scaled = {name: x for name, x in lora.layers.items() if weights[name] not in (0, 1)}
    refuse_dora(replace(lora, layers=scaled), "scaled")
    step = new_step("reweight", lora)
    step |= {"strength_model": model, "strength_clip": clip, "blocks": blocks}
    gone = {*map(block_of, weights)} - {block_of(name) for name in weights if weights[name]}
    step |= {"switched_off": in_order(gone)} if gone else {}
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
        carried={name: x for name, x in lora.carried.items() if weights.get(name, 1)},
        recipe=(*lora.recipe, step),
    )


def _factors(
    lora: Lora, model: float, clip: float, blocks: Mapping[str, float]
) -> dict[str, float]:
    return {
        name: (clip if is_text_encoder(name) else model) * weight
        for name, weight in layer_weights(lora, blocks).items()
    }


def switched_off(lora: Lora) -> list[str]:
    """The blocks that `reweight` has removed since the LoRA was read or merged."""
    return [block for step in own_steps(lora) for block in step.get("switched_off", ())]


def block_variants(lora: Lora, *, alone: bool) -> Iterator[tuple[Lora, str]]:
    """For each block, the LoRA without that block or with it `alone`, and a label that says so.

    The text encoders count as one block, which comes last.
    """
    names = [*lora.layers, *lora.vectors]
    model = [name for name in names if not is_text_encoder(name)]
    groups = {block: [x for x in model if block_of(x) == block] for block in Blocks(model).names}
    if encoders := [name for name in names if is_text_encoder(name)]:
        groups["text_encoders"] = encoders
    for block, own in groups.items():
        # The block's name is the shortest pattern, but it may match layers of other blocks too.
        patterns = [block] if matching(block, names) == own else own
        rules = {"*": 0} | dict.fromkeys(patterns, 1) if alone else dict.fromkeys(patterns, 0)
        yield reweight(lora, blocks=rules), f"{'only' if alone else 'without'} {block}"


def layer_weights(lora: Lora, blocks: Mapping[str, float]) -> dict[str, float]:
    """The weight of each tensor that has one: that of the last pattern that matches, or else 1."""
    names = [*lora.layers, *lora.vectors, *trained_tensors(lora)]
    weights = dict.fromkeys(names, 1.0)
    for pattern, weight in blocks.items():
        if not (matched := matching(pattern, names)):
            known = ", ".join(Blocks(list(lora.layers) or names).names)
            cause = f"no layer matches {pattern!r}. Its blocks are: {known}"
            raise LoraError(cause, file=lora.name)
        weights.update(dict.fromkeys(matched, weight))
    return weights


def read_blocks(lora: Lora, text: str) -> dict[str, float]:
    """As `parse_blocks`, but the text may also have block vectors for this LoRA's model."""
    return parse_blocks(_VECTOR.sub(lambda vector: _as_entries(lora, vector[1]), text))


def _as_entries(lora: Lora, vector: str) -> str:
    """A block vector as lines of `pattern=weight`."""
    numbers, names = re.findall(_NUMBER, vector), [*lora.layers, *lora.vectors]
    known = (x for name in lora.base.candidates for x in families()[name].block_vectors)
    layouts = {len(patterns): patterns for patterns in map(expand, known)}
    if len(numbers) not in layouts:
        lengths = " or ".join(map(str, sorted(layouts)))
        cause = f"a block vector for this model has {lengths} numbers, not {len(numbers)}"
        unknown = "no block vector is known for this model: write pattern=weight, such as attn=0.5"
        raise LoraError(cause if layouts else unknown, file=lora.name)
    places = zip(layouts[len(numbers)], numbers, strict=True)
    return "\n".join(
        f"{pattern}={number}" for pattern, number in places if matching(pattern, names)
    )


def parse_blocks(text: str) -> dict[str, float]:
    """Reads entries of the form `pattern=weight`, which are separated by commas or line breaks."""
    blocks: dict[str, float] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        try:
            pattern, weight = entry.split("=")
            blocks.pop(pattern.strip(), None)  # The last match wins, so a repeat must come last.
            blocks[pattern.strip()] = float(weight)
        except ValueError:
            raise LoraError(f"expected pattern=weight, such as attn=0.5, not {entry!r}") from None
    return blocks
