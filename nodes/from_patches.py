"""The node that takes over what other loaders and stackers have applied."""

from typing import Any

from ..lora.presentation import panels
from .host.patches import lora_of_patches
from .schema import LORA, Node, Result, field, result


class FromPatches(Node):
    """Makes one LoRA of all the LoRAs that any loader or stacker has applied to a MODEL and a CLIP,
    at their strengths. It is exact, and works from their factors."""

    title = "LoRA from Patches"
    menu = "extract"
    optional = {
        "model": field("MODEL", "A model after one or more LoRA loaders."),
        "clip": field("CLIP", "The text encoders after those loaders."),
    }
    outputs = {"lora": (LORA, "The sum of what was applied, in float32.")}

    def run(self, model: Any = None, clip: Any = None) -> Result:
        lora = lora_of_patches(model, clip)
        return result(panels.gathered(lora), lora)
