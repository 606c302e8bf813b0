"""The node for `compare`."""

from typing import Any

from ..lora.operations.compare import compare_loras
from ..lora.presentation import panels
from .host.work import host_run, spectra
from .schema import REPORT, Result, result
from .several import SeveralLoras


class Compare(SeveralLoras):
    """Shows how alike LoRAs are and which components they share, and advises how to merge them."""

    title = "Compare LoRAs"
    menu = "inspect"
    outputs = {"report": REPORT}

    def run(self, lora_stack: Any = None, **sockets: Any) -> Result:
        loras = [*self.connected(sockets).values(), *(lora for lora, _ in self.stacked(lora_stack))]
        with host_run() as run:
            report = compare_loras(loras, run)
        panel = panels.compared(report, [spectra(lora) for lora in loras])
        return result(panel, report=report)
