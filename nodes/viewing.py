"""Nodes that look at LoRAs and change nothing."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.operations.compare import compare
from ..lora.operations.inspect import inspect
from ..lora.presentation import panels
from .schema import LORA, REPORT, Node, Result, field, result
from .several import SeveralLoras
from .work import spectra, work


class Analyse(Node):
    """Shows how much of a LoRA is used, where it acts, and how small it can get."""

    title = "Analyse LoRA"
    OUTPUT_NODE = True
    required = {"lora": field(LORA, "The LoRA to look at.")}
    outputs = {"report": REPORT}

    def run(self, lora: Lora) -> Result:
        report = work(inspect, lora)
        return result(panels.inspected(report), report=report)


class Compare(SeveralLoras):
    """Shows how alike LoRAs are and which components they share, and advises how to merge them."""

    title = "Compare LoRAs"
    outputs = {"report": REPORT}

    def run(self, lora_stack: Any = None, **sockets: Any) -> Result:
        loras = self.connected(sockets) + [lora for lora, _ in self.stacked(lora_stack)]
        report = work(compare, loras)
        panel = panels.compared(report, [spectra(lora) for lora in loras])
        return result(panel, report=report)
