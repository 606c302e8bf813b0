"""What each program that loads LoRAs does with a file. Only `check` and `convert` use this."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from ...core.accounting import is_setting
from ...core.errors import LoraError
from ...core.spelling import BaseModel, Manifest
from ...core.value import Lora
from ...families.family import Family, families
from ...families.model import Model
from ...families.transposed import FAN_IN_FAN_OUT, as_seen_by
from ..inventory import Inventory, Module, take_inventory, with_scales
from . import comfyui, diffusers, nunchaku, peft
from .findings import Findings, Opens, fits_model, judge_shapes
from .programs import PROGRAMS as PROGRAMS


class Loader(Protocol):
    """A module of this folder, or a `Program`."""

    TITLE: str
    OPENS: Opens

    def version(self, file: Inventory) -> str:
        """The version of the program that a verdict on this file is for."""

    def is_relevant(self, file: Inventory) -> bool:
        """Whether people would use this program for the file's model."""

    def judge(self, file: Inventory, findings: Findings) -> None:
        """Record what the program does with each key of the file."""

    def supports(self, module: Module, file: Inventory) -> bool:
        """Whether one of the `conversions` makes the program apply this module."""

    def conversions(self, lora: Lora) -> Iterator[Lora]:
        """The ways to write a LoRA for the program, the best one first."""


LOADERS: dict[str, Loader] = {
    "comfyui": comfyui,
    "diffusers": diffusers,
    "peft": peft,
    "nunchaku": nunchaku,
    **PROGRAMS,
}


def check_loader(loader: str) -> str:
    if loader not in LOADERS:
        raise LoraError(f"the loader must be one of {', '.join(LOADERS)}, not {loader!r}")
    return loader


def readings(
    manifest: Manifest, model: Model | None = None, base: BaseModel | None = None
) -> list[Inventory]:
    """The file as read for the model or its family, or else for each family that it may have.

    `base` is what we know of the model apart from the file's names and shapes.
    """
    file = with_scales(take_inventory(manifest), manifest.alphas)
    if model:
        file = file.for_family(model.family)
        model.check_naming([module.name for module in file.denoiser])
        if (manifest.config or {}).get(FAN_IN_FAN_OUT):
            shapes = {x.name: x.layer.shape for x in file.modules if x.layer}
            model = as_seen_by(model, shapes, fan_in_fan_out=True)
        return [replace(file, model=model)]
    if base and base.family:
        return [replace(file.for_family(families()[base.family]), base=base)]
    if file.family or not file.base.candidates:
        return [file]
    return [file.for_family(families()[name]) for name in file.base.candidates]


def judge(files: list[Inventory], loader: str) -> Findings:
    """What a loader does with a file, as far as all the `readings` of that file agree."""
    findings, *others = (_judge_reading(file, loader) for file in files)
    depends: list[Family] = []  # the families for which the answer differs
    if any((x.loads, not x.doubts) != (findings.loads, not findings.doubts) for x in others):
        depends = [file.family for file in files]
    elif not findings.doubts and findings.loads is not False:
        depends = _failing_rivals(files[0], loader)
    if depends:
        findings = Findings()
        findings.doubt(f"it depends on whether the model is {' or '.join(x.name for x in depends)}")
    LOADERS[loader].OPENS.judge(files[0].manifest, findings)
    return findings


def _judge_reading(file: Inventory, loader: str) -> Findings:
    findings = Findings()
    for module, cause in file.faults:
        findings.ignore(module.keys, cause)
    LOADERS[loader].judge(file, findings)
    if findings.loads is not False:
        judge_shapes(file, findings)
    return findings


def _failing_rivals(file: Inventory, loader: str) -> list[Family]:
    """The file's family and the others that it fits, if the loader fails for one of those."""
    failing, names = [], file.base.candidates
    if file.model or file.family.name not in names:
        return []
    for family in (families()[name] for name in names if name != file.family.name):
        rival = file.for_family(family)
        # A family with marks is rare, and one that lacks the file's text encoders is ruled out.
        is_possible = not family.marks and _encoder_layers(rival) == _encoder_layers(file)
        if is_possible and _judge_reading(rival, loader).loads is False:
            failing.append(family)
    return [file.family, *failing] if failing else []


def _encoder_layers(file: Inventory) -> list[Module]:
    return [module for module in file.modules if module.in_encoder]


def obstacles(file: Inventory, loader: str) -> tuple[list[Module], bool]:
    """The modules that the model has no weight for, and whether `convert` can fix all the rest."""
    lacking, fixable, program = [], not file.faults, LOADERS[loader]
    for module in file.modules:
        findings, is_mapped = Findings(), file.is_mapped(module)
        if not fits_model(module, file, findings) and not is_mapped:
            lacking.append(module)
        elif (findings.ignored and not is_mapped) or not program.supports(module, file):
            fixable = False
    others = [key for key in file.others if not is_setting(key)]
    has_no_others = all(loader == "peft" and key.startswith("base_model.") for key in others)
    return lacking, fixable and has_no_others
