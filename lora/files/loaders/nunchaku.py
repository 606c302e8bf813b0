"""Nunchaku's LoRA converter, as of its commit 3a3cc3d. It was read, and never run.

It reads a file through diffusers' converters, and then fuses layers, for which it needs them all.
A family's `nunchaku` field says, by the ends of their names, which other layer a layer `needs`.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...core.layers import Layer, LowRank
from ...core.value import Lora
from ...families import fusion
from ...families.companions import missing_companions
from ...families.stems import family_of
from . import diffusers
from .diffusers.forms import pipeline_of
from .diffusers.writing import own_form
from .findings import Findings
from .listing import Listing

TITLE = "Nunchaku"


def spellings(lora: Lora) -> Iterator[Lora]:
    """diffusers' own form, with a layer of zeros in place of each that Nunchaku would miss."""
    family = family_of(lora.spelling)
    if not family or not family.fields.get("nunchaku") or not (pipeline := pipeline_of(family)):
        yield from diffusers.spellings(lora)
        return
    layers: dict[str, Layer] = fusion.split(lora.layers, family)
    for name, beside in missing_companions(layers, family).items():
        known = layers[beside].low_rank()
        width = min(known.shape)
        # A piece has the model's width as its input. Any other is the second half of an MLP.
        height = fusion.height_of(name, width, family)
        out, inputs = (height, width) if height else known.shape[::-1]
        layers[name] = LowRank(known.up.new_zeros(out, 1), known.down.new_zeros(1, inputs))
    filled = replace(lora, layers=dict(sorted(layers.items())))
    yield own_form(filled, pipeline, "nunchaku")


def judge(listing: Listing, found: Findings) -> None:
    """Enter what the loader does with each key."""
    family = listing.family
    if not family or not family.fields.get("nunchaku"):
        found.doubt(f"we do not know how Nunchaku loads {family.name if family else 'this model'}")
        return
    for module in listing.modules:
        if module.in_encoder:
            found.ignore(module.keys, "Nunchaku changes no text encoder")
    diffusers.judge(listing._replace(modules=listing.denoiser), found, reads_header=False)
    keys = {module.name: module.keys for module in listing.denoiser if module.layer}
    for beside in dict.fromkeys(missing_companions(keys, family).values()):
        cause = "Nunchaku fuses it with a layer that the file lacks"
        found.ignore(keys[beside], cause, fatal=True)
