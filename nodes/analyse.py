"""The node for `inspect`."""

from ..lora.core.value import Lora
from ..lora.operations.check import check
from ..lora.operations.inspect import inspect
from ..lora.presentation import panels
from .host.work import work
from .schema import LORA, REPORT, Node, Result, field, result


class Analyse(Node):
    """Shows how much of a LoRA is used, where it acts, and how small it can get."""

    title = "Analyse LoRA"
    menu = "inspect"
    OUTPUT_NODE = True
    required = {"lora": field(LORA, "The LoRA to look at.")}
    outputs = {"report": REPORT}

    def run(self, lora: Lora) -> Result:
        report = work(inspect, lora)
        panel = panels.inspected(report, lora.spelling)
        return result(panels.with_verdicts(panel, check(lora, ["comfyui"])), report=report)
