"""Choosing how to write a LoRA, by what the loaders would do with each way."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ...core.errors import LoraError
from ...core.spelling import Manifest
from ...core.value import Lora
from ...families.companions import missing_companions
from ...families.dialects import respell
from ...families.family import Family
from ...families.model import Model
from ...families.stems import family_of
from .. import folders
from ..encoding import manifest_of
from . import LOADERS, diffusers, findings
from .findings import FAILS, WHOLE, Findings
from .listing import Listing, listings

NOT_CHECKED = "Loading was not checked: the model is of no known family, so the names are kept."

_WHOLE_FILE = {"complete", "trigger"}  # a form with such a rule needs certain layers
Config = dict[str, Any]


class Written(NamedTuple):
    lora: Lora
    config: Config | None  # of a PEFT folder
    warnings: list[str]


def for_loader(lora: Lora, loader: str, model: Model | None = None) -> Lora:
    """The LoRA as this loader applies it whole and at the right strength. Raises if none does."""
    tried = []
    for candidate in LOADERS[loader].spellings(lora):
        readings = read(candidate, model)
        found = findings(readings, loader)
        if found.grade == WHOLE:
            return candidate
        tried.append((candidate, found))
    for candidate, found in tried:
        if found.grade is None:
            cause = next(iter(found.doubts))
            note = f"Loading in {LOADERS[loader].TITLE} was not checked: {cause}."
            return replace(candidate, notes=(*candidate.notes, note))
    cause, key = tried[-1][1].first_fault()
    layer = next((x.name for x in readings[0].modules if key in (x.stem, *x.keys)), key)
    raise LoraError(f"{LOADERS[loader].TITLE} cannot apply it whole: {cause}", layer=layer)


def in_dialect(lora: Lora, dialect: str | None) -> Lora:
    """The LoRA in a dialect; with none, under the keys that it has for its loader."""
    if dialect is None and lora.spelling.loader:
        return next(x for x in LOADERS[lora.spelling.loader].spellings(lora) if x.spelling.loader)
    family = family_of(lora.spelling)
    return _for_both(lora, family) if dialect == "diffusers" and family else respell(lora, dialect)


def _for_both(lora: Lora, family: Family) -> Lora:
    """The form that ComfyUI takes and diffusers takes best, unless diffusers takes none at all."""
    tried: list[tuple[Lora, int | None]] = []
    for candidate in diffusers.spellings(lora):
        grade = findings(read(candidate), "diffusers").grade
        if candidate.spelling.loader:  # diffusers' own form, which comes last
            refused = all(other == FAILS for _, other in tried) and "reads" in diffusers.rules_of(
                family
            )
            if grade == WHOLE and (refused or lora.vectors):
                return candidate
        elif grade == WHOLE:
            return candidate
        else:
            tried.append((candidate, grade))
    best, grade = max(tried, key=lambda x: WHOLE if x[1] is None else x[1])
    note = "No form of it loads whole in both ComfyUI and diffusers: for diffusers, use --for."
    return best if grade is None else replace(best, notes=(*best.notes, note))


def for_writing(lora: Lora, dialect: str | None, *, folder: bool) -> Written:
    """A rounded LoRA with the keys under which it is written, as a file or as a PEFT folder."""
    loader = lora.spelling.loader
    if folder:
        if dialect not in (None, "diffusers"):
            raise LoraError(f"a PEFT folder has no {dialect} dialect: give a .safetensors name")
        stored, config = folders.as_peft(lora)
    elif loader == "peft" and not dialect:
        raise LoraError("PEFT loads only folders: give a name with no extension")
    else:
        stored, config = in_dialect(lora, dialect), None
    # Keys that a user chose stay as they are.
    free = not (folder or dialect or loader) and lora.spelling.steps_read is not None
    stored, warnings = _no_worse(stored, config, free=free)
    if not stored.spelling.family and not any("was not checked" in x for x in stored.notes):
        checked = lora.spelling.matched or not stored.layers
        stored = stored if checked else replace(stored, notes=(*stored.notes, NOT_CHECKED))
    return Written(stored, config, warnings)


def _no_worse(lora: Lora, config: Config | None, *, free: bool) -> tuple[Lora, list[str]]:
    """The LoRA, and a warning for each loader that took its inputs better.

    If `free`, its keys may change to ones that diffusers takes as well as it took the inputs'.
    """
    sources = lora.spelling.sources
    if not sources or not lora.layers or any(_alike(lora, config, source) for source in sources):
        return lora, []
    before = cache(lambda: [listings(source) for source in sources])

    def loss(readings: list[Listing], loader: str) -> Findings | None:
        found = findings(readings, loader)
        if found.grade in (None, WHOLE):
            return None
        grades = [findings(x, loader).grade for x in before()]
        return found if all((x or 0) > (found.grade or 0) for x in grades) else None

    readings = listings(manifest_of(lora, config), None, family_of(lora.spelling))
    if free and loss(readings, "diffusers"):
        for candidate in _same_layers(diffusers.converted_spellings(lora), lora):
            other = read(candidate)
            if not loss(other, "diffusers") and not loss(other, "comfyui"):
                prefix = candidate.spelling.style.prefix
                note = f"Its keys now start with {prefix}, or diffusers would not load it."
                lora, readings = replace(candidate, notes=(*lora.notes, note)), other
                break
    warnings = []
    for loader, module in LOADERS.items():
        asked_otherwise = loader == "peft" and config is None
        if not asked_otherwise and (found := loss(readings, loader)):
            cause, key = found.first_fault()
            warnings.append(
                f"It loads worse in {module.TITLE} than its input did: {cause}"
                f"{f' ({key})' if key else ''}. For that loader, use convert --for {loader}."
            )
    return lora, warnings


def read(lora: Lora, model: Model | None = None) -> list[Listing]:
    """The listings of the file that a LoRA with a key for everything becomes."""
    lora, config = folders.as_peft(lora) if lora.spelling.loader == "peft" else (lora, None)
    return listings(manifest_of(lora, config), model, family_of(lora.spelling))


def _same_layers(candidates: Iterable[Lora], lora: Lora) -> Iterable[Lora]:
    """Fusing or splitting would change the file's size, which a limit may have counted on."""
    return (x for x in candidates if x.layers.keys() == lora.layers.keys())


def _alike(lora: Lora, config: Config | None, source: Manifest) -> bool:
    """Whether a file is sure to load as its source did. Most are, and judging takes time."""
    keys, family = lora.spelling.keys, family_of(lora.spelling)
    written = [keys[name].stem + keys[name].pair.up for name in lora.layers]
    singles = (keys[name] for name in (*lora.vectors, *lora.carried))
    written += [key.stem + key.ending for key in singles if key.stem]
    if (config is None) != (source.config is None) or not all(x in source.shapes for x in written):
        return False
    # It has fewer layers at most, and other ranks. Only these loaders mind that.
    rules = diffusers.rules_of(family)
    forms = [x for x in rules.get("reads", ()) if x["prefix"] == lora.spelling.style.prefix]
    ending = keys[next(iter(lora.layers))].pair.up
    fewer = sum(key.endswith(ending) for key in source.shapes) > len(lora.layers)
    fussy = any(x["prefix"] == rules["prefix"] or (fewer and x.keys() & _WHOLE_FILE) for x in forms)
    fused = family and family.fields.get("nunchaku") and missing_companions(lora.layers, family)
    return not fussy and not fused
