"""The node that reads a LoRA from ComfyUI's folders."""

from dataclasses import replace
from pathlib import PurePath

from ..lora.core.value import Lora
from ..lora.files.loading import load
from ..lora.operations.check import check
from ..lora.presentation import panels
from .host.folders import names_in, path_of, stamp
from .schema import LORA, Inputs, Node, Result, field, result


class Load(Node):
    """Reads a LoRA from the loras folder, in any common format, for the other Spectra nodes."""

    title = "Load LoRA"
    outputs = {"lora": (LORA, "The LoRA, with the scale that ComfyUI gives it at strength 1.")}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        name = field(names_in("loras"), "A file in models/loras or output/loras.")
        return {"required": {"lora_name": name}}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None) -> str:
        # A name that comes through a link is not known yet.
        return str(lora_name and stamp(path_of("loras", lora_name)))

    def run(self, lora_name: str) -> Result:
        lora = load_listed(lora_name)
        return result(panels.checked(check(lora, ["comfyui"])), lora)


def load_listed(name: str) -> Lora:
    """A file of the loras folder. Its name keeps its folders if another file has that name."""
    lora, own = load(path_of("loras", name)), PurePath(name)
    shared = sum(PurePath(other).name == own.name for other in names_in("loras")) > 1
    return replace(lora, name=own.as_posix()) if shared else lora
