"""The node for `compare`."""

import math
from typing import Any

import numpy as np

from ..lora.operations.compare import compare_loras
from ..lora.operations.stack import Shares
from ..lora.presentation import panels
from ..lora.presentation.panels.stack import with_shares
from .host.work import host_run, spectra
from .schema import REPORT, Result, result
from .several import SeveralLoras


class Compare(SeveralLoras):
    """Shows how alike LoRAs are and which components they share, and advises how to merge them."""

    title = "Compare LoRAs"
    menu = "inspect"
    outputs = {"report": REPORT}

    def run(self, lora_stack: Any = None, **sockets: Any) -> Result:
        loras, weights = self.weighted(sockets, "", lora_stack)
        with host_run() as run:
            report = compare_loras(loras, run)
        inputs = [spectra(lora) for lora in loras]
        norms = np.array([x["norm"] for x in inputs]) * weights
        total = math.sqrt(max(norms @ np.array(report["cosine"]) @ norms, 0))
        shares = Shares.of(inputs, weights, total)
        return result(
            with_shares(panels.compared(report, inputs), report["inputs"], shares), report=report
        )
