"""The node that patches a MODEL and a CLIP from memory."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.presentation import panels
from .host.models import describe
from .host.patching import check_fits_at_all, fit, patched
from .schema import LORA, Node, Result, field, result, strength


class Apply(Node):
    """Applies a LoRA straight from memory, as ComfyUI's loader would apply its file, and names the
    layers that the model lacks."""

    title = "Apply LoRA"
    required = {
        "model": field("MODEL", "The diffusion model."),
        "lora": field(LORA, "The LoRA to apply."),
        "strength_model": strength("How strongly it changes the diffusion model."),
        "strength_clip": strength("How strongly it changes the text encoders."),
    }
    optional = {"clip": field("CLIP", "The text encoders, if the LoRA should change them too.")}
    outputs = {
        "model": ("MODEL", "The patched model."),
        "clip": ("CLIP", "The patched text encoders, if any were connected."),
    }

    def run(self, model: Any, lora: Lora, clip: Any = None, **strengths: float) -> Result:
        if not (lora.layers or lora.vectors or lora.carried):  # as after a block weight of 0
            return result(panels.message("The LoRA is empty, so nothing changed"), model, clip)
        fitted = fit(describe(model, clip), lora)
        check_fits_at_all(fitted, has_clip=clip is not None)
        panel = panels.applied(*fitted[:3], has_clip=clip is not None)
        panel["warnings"] += [x.text for x in fitted.carried_warnings()]
        return result(panel, *patched(model, clip, fitted, **strengths))
