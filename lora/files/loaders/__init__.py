"""What each program that loads LoRAs does with a file. Only `check` and `convert` use this.

A loader is a module here with a `TITLE` and three functions:

- `judge(file, found)` records what the program does with each key of the file.
- `supports(module, file)` says whether the program could apply a module, given the right keys.
- `conversions(lora)` gives the ways to write a LoRA for the program, the best one first.
"""

from dataclasses import replace

from ...core.errors import LoraError
from ...core.spelling import Manifest
from ...families.family import UNKNOWN, Family, families
from ...families.model import Model
from ...families.transposed import FAN_IN_FAN_OUT, as_seen_by
from ..inventory import Inventory, take_inventory, with_scales
from . import comfyui, diffusers, nunchaku, peft
from .findings import Findings, fits_model

LOADERS = {"comfyui": comfyui, "diffusers": diffusers, "peft": peft, "nunchaku": nunchaku}


def check_loader(loader: str) -> str:
    if loader not in LOADERS:
        raise LoraError(f"the loader must be one of {', '.join(LOADERS)}, not {loader!r}")
    return loader


def readings(
    manifest: Manifest, model: Model | None = None, family: Family = UNKNOWN
) -> list[Inventory]:
    """The file as read for the model, for `family`, or else for each family that it may have."""
    file = with_scales(take_inventory(manifest), manifest.alphas)
    if model:
        file = file.for_family(model.family)
        if (manifest.config or {}).get(FAN_IN_FAN_OUT):
            shapes = {x.name: x.layer.shape for x in file.modules if x.layer}
            model = as_seen_by(model, shapes, fan_in_fan_out=True)
        return [replace(file, model=model)]
    if family:
        return [file.for_family(family)]
    if file.family or not file.base.candidates:
        return [file]
    return [file.for_family(families()[name]) for name in file.base.candidates]


def judge(files: list[Inventory], loader: str) -> Findings:
    """What a loader does with a file, as far as all the `readings` of that file agree."""
    results = [Findings() for _ in files]
    for file, found in zip(files, results, strict=True):
        for module, cause in file.faults:
            found.ignore(module.keys, cause)
        LOADERS[loader].judge(file, found)
    if len({found.loads for found in results}) == 1:
        return results[0]
    found = Findings()
    found.doubt(f"it depends on whether the model is {' or '.join(files[0].base.candidates)}")
    return found


def can_convert(file: Inventory, loader: str) -> bool:
    """Whether other keys would make the loader apply all of this file."""
    found = Findings()
    for module in file.modules:
        if not fits_model(module, file, found) or not LOADERS[loader].supports(module, file):
            return False
    others = [key for key in file.others if loader != "peft" or not key.startswith("base_model.")]
    return not (file.faults or others or found.ignored)
