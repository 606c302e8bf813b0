"""The keys under which a LoRA is saved, so that it loads no worse than its inputs did."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ...core.errors import LoraError
from ...core.notes import Note, note, warning
from ...core.spelling import Manifest
from ...core.value import Lora
from ...families.companions import missing_companions
from ...families.stems import family_of
from .. import folders
from ..encoding import manifest_of
from . import LOADERS, findings
from .choice import NOT_CHECKED, in_dialect, listings_of
from .diffusers.forms import pipeline_of
from .diffusers.writing import converted_spellings
from .findings import WHOLE, Findings
from .listing import Listing, listings

Config = dict[str, Any]


class Written(NamedTuple):
    lora: Lora
    config: Config | None  # of a PEFT folder
    warnings: list[Note]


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
    may_respell = not (folder or dialect or loader) and lora.spelling.steps_read is not None
    stored, warnings = _no_worse(stored, config, may_respell=may_respell)
    if not stored.spelling.family and not any(x.code == NOT_CHECKED.code for x in stored.messages):
        checked = lora.spelling.matched or not stored.layers
        stored = stored if checked else stored.with_notes(NOT_CHECKED)
    return Written(stored, config, warnings)


def _no_worse(lora: Lora, config: Config | None, *, may_respell: bool) -> tuple[Lora, list[Note]]:
    """The LoRA, and a warning for each loader that took its inputs better.

    With `may_respell`, it may get other keys, which diffusers takes as well as the inputs'.
    """
    sources = lora.spelling.sources
    if not sources or not lora.layers or any(_alike(lora, config, source) for source in sources):
        return lora, []
    before = cache(lambda: [listings(source) for source in sources])

    def loss(readings: list[Listing], loader: str) -> Findings | None:
        """The faults of a file, if this loader took every input better."""
        found = findings(readings, loader)
        if found.grade in (None, WHOLE):
            return None
        grades = [findings(x, loader).grade for x in before()]
        return found if all((x or 0) > (found.grade or 0) for x in grades) else None

    readings = listings(manifest_of(lora, config), None, family_of(lora.spelling))
    if may_respell and loss(readings, "diffusers"):
        for candidate in converted_spellings(lora):
            # Fusing or splitting would change the file's size, which a limit may have counted on.
            if candidate.layers.keys() != lora.layers.keys():
                continue
            other = listings_of(candidate)
            if not loss(other, "diffusers") and not loss(other, "comfyui"):
                prefix = candidate.spelling.style.prefix
                text = f"Its keys now start with {prefix}, or diffusers would not load it."
                lora, readings = (
                    replace(candidate, messages=(*lora.messages, note("new_prefix", text))),
                    other,
                )
                break
    warnings = []
    for loader, module in LOADERS.items():
        asked_otherwise = loader == "peft" and config is None
        if not asked_otherwise and (found := loss(readings, loader)):
            cause, key = found.first_fault()
            text = (
                f"It loads worse in {module.TITLE} than its input did: {cause}"
                f"{f' ({key})' if key else ''}."
            )
            warnings.append(warning("other_loader", text))
    return lora, warnings


def _alike(lora: Lora, config: Config | None, source: Manifest) -> bool:
    """Whether a file is sure to load as its source did. Most are, and judging takes time."""
    keys, family = lora.spelling.keys, family_of(lora.spelling)
    written = [keys[name].stem + keys[name].pair.up for name in lora.layers]
    singles = (keys[name] for name in (*lora.vectors, *lora.carried))
    written += [key.stem + key.ending for key in singles if key.stem]
    if (config is None) != (source.config is None) or not all(x in source.shapes for x in written):
        return False
    # It has fewer layers at most, and other ranks. Only Nunchaku and diffusers' converters mind.
    if family and missing_companions(lora.layers, family):
        return False
    ending = keys[next(iter(lora.layers))].pair.up
    fewer = sum(key.endswith(ending) for key in source.shapes) > len(lora.layers)
    pipeline = pipeline_of(family)
    return not pipeline or not any(
        form.prefix == pipeline.own.prefix or (fewer and (form.complete or form.trigger))
        for form in pipeline.reads
        if form.prefix == lora.spelling.style.prefix
    )
