"""The node for `reweight`."""

from ..lora.core.value import Lora
from ..lora.operations.reweight import reweight
from .schema import LORA, Node, field, strength


class BlockWeights(Node):
    """Scales a LoRA block by block, with separate strengths for the model and the text encoders.
    The map in Analyse LoRA names the blocks."""

    title = "LoRA Block Weights"
    required = {
        "lora": field(LORA, "The LoRA to scale."),
        "strength_model": strength("Scales every layer of the diffusion model."),
        "strength_clip": strength("Scales every layer of the text encoders."),
        "blocks": field(
            "STRING",
            "One pattern=weight on each line. A pattern is a block, or any part of a layer's name.",
            default="",
            multiline=True,
            placeholder="middle_block=0.5\nattn2=0",
        ),
    }
    outputs = {"lora": (LORA, "The scaled LoRA.")}

    def run(self, lora: Lora, blocks: str, **strengths: float) -> tuple[Lora]:
        return (reweight(lora, blocks=blocks, **strengths),)
