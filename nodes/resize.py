"""The node for `resize`."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.files import DTYPES
from ..lora.operations.resize import resize
from ..lora.presentation.panels.resizing import resized
from .host.work import spectra, work
from .schema import LORA, REPORT, Node, Result, dtype_input, field, limit_inputs, limits, result


class Resize(Node):
    """Shrinks a LoRA to a rank, a file size or an error, and says exactly what that costs. After
    a run, drag the cut on the curve to choose another size."""

    title = "Resize LoRA"
    menu = "edit"
    OUTPUT_NODE = True
    required = {
        "lora": field(LORA, "The LoRA to shrink."),
        **limit_inputs(effect=True),
        "dtype": dtype_input("What it is rounded to; the size and the error count on it."),
    }
    outputs = {"lora": (LORA, "The smaller LoRA."), "report": REPORT}

    def run(self, lora: Lora, dtype: str, **limit: Any) -> Result:
        stored_as, chosen = DTYPES.get(dtype, lora.dtype), limits(**limit)
        smaller, report = work(resize, lora, **chosen, dtype=stored_as)
        before = spectra(lora, stored_as)
        panel = resized(report, lora, before, chosen, widgets=limit | {"dtype": dtype})
        return result(panel, smaller, report=report)
