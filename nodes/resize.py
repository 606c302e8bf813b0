"""The node for `resize`."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.operations.resize import resize_lora
from ..lora.presentation.panels.resizing import resized
from ..lora.runtime.dtypes import DTYPES
from .host.work import host_run, spectra
from .schema import LORA, REPORT, Node, Result, dtype_input, field, limit_inputs, limits, result


class Resize(Node):
    """Shrinks a LoRA to a rank, a file size or an error, and says exactly what that costs. After
    a run, drag the line on the curve to choose another size."""

    title = "Resize LoRA"
    menu = "edit"
    required = {
        "lora": field(LORA, "The LoRA to shrink."),
        **limit_inputs(effect=True),
        "dtype": dtype_input("What it is rounded to; the size and the error count on it."),
    }
    outputs = {"lora": (LORA, "The smaller LoRA."), "report": REPORT}

    def run(self, lora: Lora, dtype: str, **limit: Any) -> Result:
        chosen = limits(**limit, dtype=DTYPES.get(dtype))
        with host_run() as run:
            smaller, report = resize_lora(lora, chosen, run)
        before = spectra(lora, smaller.dtype)
        panel = resized(report, lora, before, widgets=limit | {"dtype": dtype})
        return result(panel, smaller, report=report)
