"""Converting a LoRA to another trainer's spelling, or to the one that a loader needs."""

from ..core.arguments import check_lora
from ..core.errors import LoraError, in_file
from ..core.value import Lora
from ..families import is_text_encoder
from ..families.model import Model, match
from ..files.checkpoints import Checkpoint, read_model
from ..files.loaders import check_loader
from ..files.loaders.choice import for_loader, in_dialect


def convert(
    lora: Lora,
    dialect: str | None = None,
    *,
    loader: str | None = None,
    model: Checkpoint | Model | None = None,
) -> Lora:
    """Return the LoRA as it is written in a dialect, or for a loader. `save` keeps those keys.

    Every change to a weight stays as it was, and every layer keeps its kind. q, k and v are fused
    or split as the keys have them.

    Args:
        lora: The LoRA to convert.
        dialect: "kohya", "diffusers" or "comfy". With None, each key that ComfyUI takes stays.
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
            return for_loader(lora, check_loader(loader), found)
        return in_dialect(lora, dialect)


def matched_to(lora: Lora, model: Model) -> Lora:
    """The LoRA under the model's names. A model that has none of its layers is an error."""
    with in_file(lora.name):
        lora = match(lora, model)
        names = [name for name in lora.layers if not is_text_encoder(name)]
        if names and not any(map(model.find, names)):
            raise LoraError(f"none of its layers is in {model.name}: it was made for another model")
    return lora
