"""The node that hands a saved file to other packs' stacks, which hold file names."""

import json
from pathlib import Path
from typing import Any

from ..lora.core.errors import LoraError
from .host.folders import saved_name
from .schema import Node, field, strength


class ToStack(Node):
    """Adds the file that Save LoRA has just written to a LORA_STACK, for other packs' loaders."""

    title = "Saved LoRA to Stack"
    menu = "connect"
    OUTPUT_NODE = False  # It has no panel.
    required = {
        "report": field(
            "STRING", "The report of Save LoRA, which names the file.", forceInput=True
        ),
        "strength_model": strength("How strongly it changes the diffusion model."),
        "strength_clip": strength("How strongly it changes the text encoders."),
    }
    optional = {"lora_stack": field("LORA_STACK", "Entries to keep before this one.")}
    outputs = {
        "lora_stack": ("LORA_STACK", "Entries of (file name, model strength, CLIP strength).")
    }

    def run(
        self, report: str, strength_model: float, strength_clip: float, lora_stack: Any = None
    ) -> tuple[list[Any]]:
        try:
            name = saved_name(Path(json.loads(report)["output"]))
        except (ValueError, KeyError, TypeError):
            raise LoraError("connect the report of Save LoRA: a stack holds only files") from None
        return ([*(lora_stack or ()), (name, strength_model, strength_clip)],)
