"""The node that reads a LoRA from ComfyUI's folders."""

from dataclasses import replace
from pathlib import PurePath

from ..lora.core.value import Lora
from ..lora.files.calibration_file import kept_path, load_calibration, path_beside
from ..lora.files.loading import load
from ..lora.presentation import panels
from .host.folders import names_in, path_of, stamp
from .host.work import in_comfyui
from .schema import LORA, Inputs, Node, Result, field, result


class Load(Node):
    """Reads a LoRA from the loras folder, in any common format, for the other Spectra nodes."""

    title = "Load LoRA"
    outputs = {"lora": (LORA, "The LoRA, with the scale that ComfyUI gives it at strength 1.")}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        tooltip = "Use the calibration that Calibrate LoRA has kept beside the file."
        calibrated = field("BOOLEAN", tooltip, default=False)
        return {"required": lora_name_input(), "optional": {"calibrated": calibrated}}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None, calibrated: bool | None = False) -> str:
        if not lora_name:  # A name that comes through a link is not known yet.
            return ""
        path = path_of("loras", lora_name)
        return str([stamp(path), calibrated is not False and stamp(path_beside(path))])

    def run(self, lora_name: str, calibrated: bool = False) -> Result:
        lora = load_listed(lora_name)
        if calibrated:
            lora = load_calibration(lora, kept_path(lora))
        return result(panels.checked(in_comfyui(lora)), lora)


def lora_name_input() -> Inputs:
    return {"lora_name": field(names_in("loras"), "A file in models/loras or output/loras.")}


def load_listed(name: str) -> Lora:
    """A file of the loras folder. Its name keeps its folders if another file has that name."""
    lora, own = load(path_of("loras", name)), PurePath(name)
    shared = sum(PurePath(other).name == own.name for other in names_in("loras")) > 1
    return replace(lora, name=own.as_posix()) if shared else lora
