"""PEFT's `PeftModel.from_pretrained`. It loads a folder into any torch model."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.layers import LowRank
from ...core.spelling import B_A, EMBEDDING
from ...core.value import Lora
from ...families.names import PEFT_PREFIX
from ..inventory import VECTORS, Inventory, Module
from ..peft_folder import path_ends
from .findings import Findings, Opens, fits_model

TITLE = "PEFT"
OPENS = Opens((".safetensors",), (".bin",))
_ENDING = "PEFT reads no key with that ending"


def version(file: Inventory) -> str:
    return "0.22"


def is_relevant(file: Inventory) -> bool:
    return file.manifest.config is not None or file.is_for_language_model


def conversions(lora: Lora) -> Iterator[Lora]:
    """The LoRA gets PEFT's keys when it is saved, which must be as a folder."""
    yield replace(lora, spelling=replace(lora.spelling, loader="peft"), source=None)


def supports(module: Module, file: Inventory) -> bool:
    name, layer, family = module.name, module.layer, file.family
    if not layer or "set_weight" in module.roles:
        return False
    if layer.magnitude is not None and layer.magnitude.shape[0] != layer.shape[0]:
        return False
    has_path = bool(family.paths.get(name) or family.split(name, layer.shape))
    if name not in family.paths:
        has_path = not module.in_encoder and ("." in module.stem or bool(file.model))
    # PEFT has a bias and a magnitude for every layer or for none.
    first = file.modules[0]
    alike = ("magnitude" in module.roles) == ("magnitude" in first.roles)
    vectors = [VECTORS[role] for role in module.vectors]
    alike = alike and vectors == ["bias"] * len(first.vectors)
    return alike and bool(has_path or module.stem.startswith(PEFT_PREFIX))


def judge(file: Inventory, findings: Findings) -> None:
    if (config := file.manifest.config) is None:
        return findings.refuse("PEFT loads a folder with an adapter_config.json, not a single file")
    if file.others:
        findings.assume("it is no part of a layer", *file.others)
    listed = config.get("target_modules")
    targets = set(map(str, listed)) if isinstance(listed, list) else None
    for module in file.modules:
        path = module.stem.removeprefix(PEFT_PREFIX)
        if path == module.stem:
            findings.ignore(module.keys, f"PEFT reads only keys that start with {PEFT_PREFIX}")
        elif not isinstance(module.layer, LowRank):
            findings.doubt("it is no plain layer", module.stem)
        elif module.ending("up") not in (B_A.up, EMBEDDING.up):
            findings.ignore(module.keys, _ENDING)
        elif targets is not None and targets.isdisjoint(path_ends(path)):
            findings.ignore(module.keys, "the configuration's target_modules leave that layer out")
        elif fits_model(module, file, findings, fatal=True):
            unread = module.roles.keys() & {"alpha", "diff_b", "diff_m"}
            findings.ignore((module.roles[role] for role in unread), _ENDING)
            if not file.model and file.family.paths.get(module.name) != path:
                findings.assume("the model is not known", module.stem)
            elif targets is None:
                findings.doubt("the configuration picks its layers by a pattern")
