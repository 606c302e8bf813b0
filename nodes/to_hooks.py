"""The node that hands a LoRA to ComfyUI's hooks, which mask and schedule it."""

from typing import Any

from ..lora.core.value import Lora
from .host.patching import hooks_of
from .schema import LORA, Node, field, strength


class ToHooks(Node):
    """Makes a LoRA into HOOKS, as Create Hook LoRA does with a file, so that it can be masked or
    scheduled."""

    title = "LoRA to Hooks"
    menu = "connect"
    OUTPUT_NODE = False  # It has no panel.
    required = {
        "lora": field(LORA, "A LoRA from a Spectra node."),
        "strength_model": strength("How strongly it changes the diffusion model."),
        "strength_clip": strength("How strongly it changes the text encoders."),
    }
    optional = {"prev_hooks": field("HOOKS", "Hooks to keep beside this one.")}
    outputs = {"hooks": ("HOOKS", "For ComfyUI's hook nodes, such as Set CLIP Hooks.")}

    def run(self, lora: Lora, prev_hooks: Any = None, **strengths: float) -> tuple[Any]:
        return (hooks_of(lora, earlier=prev_hooks, **strengths),)
