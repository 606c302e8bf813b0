"""The node for `reweight`."""

from ..lora.core.value import Lora
from ..lora.operations.reweight import read_blocks, reweight
from ..lora.presentation import panels
from .host.work import spectra
from .schema import LORA, Node, Result, field, result, strength


class BlockWeights(Node):
    """Scales a LoRA block by block, with separate strengths for the model and the text encoders.
    After a run, each block has a slider."""

    title = "LoRA Block Weights"
    menu = "edit"
    required = {
        "lora": field(LORA, "The LoRA to scale."),
        "strength_model": strength("Scales every layer of the diffusion model."),
        "strength_clip": strength("Scales every layer of the text encoders."),
        "blocks": field(
            "STRING",
            "One pattern=weight on each line, where a pattern is a block or any part of a layer's "
            "name. Or a shared block vector, such as 1,0,0,1,…",
            default="",
            multiline=True,
            placeholder="middle_block=0.5\nattn2=0",
        ),
    }
    outputs = {"lora": (LORA, "The scaled LoRA.")}

    def run(self, lora: Lora, blocks: str, **strengths: float) -> Result:
        rules = read_blocks(lora, blocks)
        scaled = reweight(lora, blocks=rules, **strengths)
        return result(panels.weighted(spectra(lora), rules), scaled)
