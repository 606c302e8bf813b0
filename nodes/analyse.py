"""The node for `inspect`."""

from ..lora.core.value import Lora
from ..lora.operations.reweight import switched_off
from ..lora.presentation import panels
from .host.work import analysis, in_comfyui
from .schema import LORA, REPORT, Node, Result, field, result


class Analyse(Node):
    """Shows how much of a LoRA is used, where it acts, and how small it can get."""

    title = "Analyse LoRA"
    menu = "inspect"
    required = {"lora": field(LORA, "The LoRA to look at.")}
    outputs = {"report": REPORT}

    def run(self, lora: Lora) -> Result:
        report = analysis(lora)
        panel = panels.inspected(report, lora.spelling, switched_off(lora))
        return result(panels.with_verdicts(panel, in_comfyui(lora)), report=report)
