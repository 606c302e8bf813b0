"""Nunchaku's LoRA converter. We read its source, but never ran it.

It reads a file through diffusers' converters. Then it fuses some layers, and needs all of those.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...core.layers import LowRank
from ...core.value import Lora
from ...families import rows
from ...families.dialects import in_diffusers_format, respell
from ...families.family import family_of
from ..inventory import Inventory, Module
from . import diffusers
from .findings import Findings, Opens

TITLE = "Nunchaku"
OPENS = Opens((".safetensors", ".sft"), ())


def version(file: Inventory) -> str:
    return "commit 3a3cc3d"


def is_relevant(file: Inventory) -> bool:
    return bool(file.family.nunchaku)


def conversions(lora: Lora) -> Iterator[Lora]:
    """diffusers' own format, with a layer of zeros for each layer that Nunchaku would miss."""
    if not (family := family_of(lora)).nunchaku or not family.diffusers:
        yield respell(lora, "diffusers")
        return
    layers = rows.split(lora.layers, family)
    for name, beside in family.needed_by_nunchaku(layers).items():
        if name not in layers:
            known = layers[beside].low_rank()
            # A slice has the model's width as its input. Any other is the second layer of an MLP.
            height = family.slice(name).height(width := min(known.shape))
            out, inputs = (height, width) if height else known.shape[::-1]
            layers[name] = LowRank(known.up.new_zeros(out, 1), known.down.new_zeros(1, inputs))
    yield in_diffusers_format(replace(lora, layers=dict(sorted(layers.items()))), family.diffusers)


def supports(module: Module, file: Inventory) -> bool:
    return is_relevant(file) and not module.in_encoder and diffusers.supports(module, file)


def judge(file: Inventory, findings: Findings) -> None:
    if not file.family.nunchaku:
        return findings.doubt(
            f"we do not know how Nunchaku loads {file.family.name or 'this model'}"
        )
    encoders = (key for module in file.modules if module.in_encoder for key in module.keys)
    findings.ignore(encoders, "Nunchaku changes no text encoder")
    diffusers.judge(replace(file, modules=file.denoiser), findings, reads_header=False)
    keys = {module.name: module.keys for module in file.denoiser if module.layer}
    lacking = {x for name, x in file.family.needed_by_nunchaku(keys).items() if name not in keys}
    cause = "Nunchaku fuses it with a layer that the file lacks"
    findings.ignore((key for name in lacking for key in keys[name]), cause, fatal=True)
