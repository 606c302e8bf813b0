"""Whether a LoRA file loads, from its header alone."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.notes import Note, note, warning
from ..core.reports import CheckedLoader, CheckReport, build_report
from ..core.spelling import Manifest
from ..core.value import Lora
from ..families.family import Family
from ..families.model import Model
from ..files.checkpoints import Checkpoint, read_model
from ..files.loaders import LOADERS, check_loader, choice, findings
from ..files.loaders.listing import Listing, blank_lora, listings
from ..files.loaders.shapes import layer_fits
from ..files.loading import read_manifest
from .convert import convert

_NOT_A_FOLDER = "PEFT loads folders, so a single file is checked for it only on request."


def check(
    lora: str | os.PathLike[str] | Lora,
    loaders: Sequence[str] | None = None,
    *,
    model: Checkpoint | Model | None = None,
) -> CheckReport:
    """Say which model a LoRA is for, and what each loader does with it.

    Args:
        lora: A file or a PEFT folder, of which only the header is read. A `Lora` is judged as the
            file that it was read from or, once it is changed, as the file that `save` would write.
        loaders: Any of "comfyui", "diffusers", "peft" and "nunchaku"; by default all.
        model: A checkpoint, of which only the header is read. Names and shapes must fit it.

    Returns:
        A report with the `family` and, for each loader, whether the file `loads` whole and at the
        right strength, the `ignored` keys, the `problems`, and the command that would `mend` them.
    """
    if not isinstance(lora, str | os.PathLike):
        check_lora(lora)
    asked = [loaders] if isinstance(loaders, str) else loaders
    names = [check_loader(name) for name in asked or LOADERS]
    found = None if model is None else read_model(model)
    name, manifest = (lora.name, _source(lora)) if isinstance(lora, Lora) else read_manifest(lora)
    with in_file(name):
        if manifest:
            readings = listings(manifest, found)
        else:
            readings = choice.listings_of(convert(cast(Lora, lora)), found)
    flags = ["--model", found.path] if found and found.path else []
    path = name if isinstance(lora, Lora) else os.fspath(lora)

    def checked(loader: str) -> CheckedLoader:
        if loader == "peft" and not asked and readings[0].manifest.config is None:
            return {"loads": None, "ignored": [], "problems": [_NOT_A_FOLDER], "mend": None}
        verdict = findings(readings, loader).verdict()
        mendable = verdict["loads"] is False and _can_mend(readings[0], loader)
        return {**verdict, "mend": _command(path, loader, flags) if mendable else None}

    first, warnings = readings[0], _other_model(readings[0])
    family = first.family if len(readings) == 1 else None
    if found and warnings:
        own = listings(first.manifest)
        family = own[0].family if len(own) == 1 else None
    return {
        **build_report("check", [name], warnings if found else _doubts(first, family)),
        "family": family.name if family else None,
        "families": list(first.families),
        "loaders": {loader: checked(loader) for loader in names},
    }


def _source(lora: Lora) -> Manifest | None:
    """The file that the LoRA was read from, if nothing has changed it since."""
    sources = lora.spelling.sources
    return (
        sources[0] if len(sources) == 1 and lora.spelling.steps_read == len(lora.recipe) else None
    )


def _doubts(listing: Listing, family: Family | None) -> list[Note]:
    """What only a model could settle."""
    if not listing.families:
        return [choice.NOT_CHECKED]
    if not family or not (others := [name for name in listing.families if name != family.name]):
        return []
    text = f"It was checked for {family.name}, and fits {' and '.join(others)} too."
    return [note("needs_model", text)]


def _other_model(listing: Listing) -> list[Note]:
    """A warning if most layers have no weight of their shape in the model."""
    model, layers = listing.model, [x for x in listing.denoiser if x.layer]
    if model is None:
        return []
    fitting = sum(
        x.stem in model.stems if model.find(x.name) is None else layer_fits(x, model, listing)
        for x in layers
    )
    if 2 * fitting >= len(layers):
        return []
    own = f" It looks made for {listing.families[0]}." if listing.families else ""
    text = f"It is for another model: {fitting:,} of its {len(layers):,} layers fit {model.name}."
    return [warning("other_model", text + own)]


def _can_mend(listing: Listing, loader: str) -> bool:
    """Tries the conversion on a LoRA of the same shapes, whose values take no memory."""
    try:
        convert(blank_lora(listing), loader=loader, model=listing.model)
    except LoraError:
        return False
    return True


def _command(path: str, loader: str, flags: list[str]) -> str:
    given = Path(path)
    out = (
        str(given.with_name(f"{given.stem or 'lora'}-{loader}")) if given.name else f"lora-{loader}"
    )
    out += "/" if loader == "peft" else ".safetensors"
    return shlex.join(["lora-spectra", "convert", path, "-o", out, "--for", loader, *flags])
