"""Choosing how to write a LoRA, by what the loaders would do with each way."""

from ...core.errors import LoraError
from ...core.notes import note
from ...core.value import Lora
from ...families.dialects import respell
from ...families.model import Model
from ...families.stems import family_of
from .. import folders
from ..encoding import manifest_of
from . import LOADERS, findings
from .diffusers.forms import Pipeline, pipeline_of
from .diffusers.writing import own_form, shared_spellings
from .findings import FAILS, WHOLE
from .listing import Listing, listings

NOT_CHECKED = note(
    "not_checked",
    "Loading was not checked: the model is of no known family, so the names are kept.",
)


def for_loader(lora: Lora, loader: str, model: Model | None = None) -> Lora:
    """The LoRA as this loader applies it whole and at the right strength. Raises if none does."""
    tried = []
    for candidate in LOADERS[loader].spellings(lora):
        readings = listings_of(candidate, model)
        found = findings(readings, loader)
        if found.grade == WHOLE:
            return candidate
        tried.append((candidate, found))
    for candidate, found in tried:
        if found.grade is None:
            cause = next(iter(found.doubts))
            text = f"Loading in {LOADERS[loader].TITLE} was not checked: {cause}."
            return candidate.with_notes(note("not_checked", text))
    cause, key = tried[-1][1].first_fault()
    layer = next((x.name for x in readings[0].modules if key in (x.stem, *x.keys)), key)
    raise LoraError(f"{LOADERS[loader].TITLE} cannot apply it whole: {cause}", layer=layer)


def in_dialect(lora: Lora, dialect: str | None) -> Lora:
    """The LoRA in a dialect; with none, under the keys that it has for its loader."""
    if dialect is None and lora.spelling.loader:
        return next(x for x in LOADERS[lora.spelling.loader].spellings(lora) if x.spelling.loader)
    pipeline = pipeline_of(family_of(lora.spelling)) if dialect == "diffusers" else None
    return _for_both(lora, pipeline) if pipeline else respell(lora, dialect)


def _for_both(lora: Lora, pipeline: Pipeline) -> Lora:
    """The form that ComfyUI takes and diffusers takes best, unless diffusers takes none at all."""
    graded = []
    for candidate in shared_spellings(lora):
        if (grade := findings(listings_of(candidate), "diffusers").grade) == WHOLE:
            return candidate
        graded.append((candidate, grade))
    # A pipeline that converts nothing shares no form with ComfyUI, which then comes first.
    refused = pipeline.reads and all(grade == FAILS for _, grade in graded)
    if refused or lora.vectors:
        own = own_form(lora, pipeline)
        if findings(listings_of(own), "diffusers").grade == WHOLE:
            return own
    best, grade = max(graded, key=lambda x: WHOLE if x[1] is None else x[1])
    text = "No form of it loads completely in both: this one is for ComfyUI, and not diffusers."
    return best if grade is None else best.with_notes(note("other_loader", text))


def listings_of(lora: Lora, model: Model | None = None) -> list[Listing]:
    """The listings of the file that a LoRA with a key for everything becomes."""
    lora, config = folders.as_peft(lora) if lora.spelling.loader == "peft" else (lora, None)
    return listings(manifest_of(lora, config), model, family_of(lora.spelling))
