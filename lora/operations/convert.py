"""Converting a LoRA to another trainer's spelling, or to the one that a loader needs."""

from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.notes import note
from ..core.spelling import Manifest
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.dialects import in_dialect
from ..families.family import family_of
from ..families.model import Model, match
from ..files.checkpoints import Checkpoint, read_model
from ..files.encoding import encode
from ..files.loaders import LOADERS, check_loader, judge, readings
from ..files.loading import manifest_of
from ..files.metadata import true_metadata
from ..files.peft_folder import as_peft


def convert(
    lora: Lora,
    dialect: str | None = None,
    *,
    loader: str | None = None,
    model: Checkpoint | Model | None = None,
) -> Lora:
    """Return the LoRA as it is written in a dialect, or for a loader. `save` keeps those keys.

    Every change to a weight stays as it was, and every layer keeps its kind. q, k and v are fused
    or split to suit the keys.

    Args:
        lora: The LoRA to convert.
        dialect: "kohya", "diffusers" or "comfy". With None, each key that ComfyUI loads stays.
        loader: In place of a dialect: "comfyui", "diffusers", "peft" or "nunchaku". It is an error
            if that loader cannot apply some layer. The result for "peft" is saved as a folder.
        model: A checkpoint of the model, of which only the header is read. The LoRA gets its
            names, so that it loads and merges even if its family is not known.
    """
    check_lora(lora)
    if dialect and loader:
        raise LoraError("give a dialect or a loader, not both")
    found = None if model is None else read_model(model)
    lora = matched_to(lora, found) if found else lora
    with in_file(lora.name):
        if loader:
            return _for_loader(lora, check_loader(loader), found)
        return lora if lora.spelling.loader == "peft" and not dialect else in_dialect(lora, dialect)


def matched_to(lora: Lora, model: Model) -> Lora:
    """The LoRA under the model's names. It is an error if the model has none of its layers."""
    with in_file(lora.name):
        lora = match(lora, model)
        names = [name for name in lora.layers if not is_text_encoder(name)]
        if names and not any(map(model.find, names)):
            raise LoraError(f"none of its layers is in {model.name}: it was made for another model")
    return lora


def planned_manifest(lora: Lora) -> Manifest:
    """The manifest of the file that a LoRA from `convert` is saved as."""
    lora, config = as_peft(lora) if lora.spelling.loader == "peft" else (lora, None)
    return manifest_of(encode(lora), true_metadata(lora, folder=bool(config)), config)


def _for_loader(lora: Lora, loader: str, model: Model | None) -> Lora:
    """The first conversion that the loader applies completely, or else the first that it may."""
    title, unsure = LOADERS[loader].TITLE, None
    for result in LOADERS[loader].conversions(lora):
        files = readings(planned_manifest(result), model, family_of(result))
        if (found := judge(files, loader)).loads:
            return result
        if found.loads is None and not unsure:
            text = f"Loading in {title} was not checked: {next(iter(found.doubts))}."
            unsure = result.with_notes(note("not_checked", text))
    if unsure:
        return unsure
    cause, keys = next(iter((found.ignored | found.misapplied).items()))
    key = min(keys, default=None)
    layer = next((x.name for x in files[0].modules if key in (x.stem, *x.keys)), key)
    raise LoraError(f"{title} cannot apply it completely: {cause}", layer=layer)
