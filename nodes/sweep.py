"""The node that makes a list of variants, which ComfyUI then samples one after another."""

import numpy as np

from ..lora.core.errors import LoraError
from ..lora.core.value import Lora
from ..lora.operations.resize import resize_lora
from ..lora.operations.reweight import Strengths, block_variants
from ..lora.presentation import panels
from ..lora.presentation.words import leading_error
from .host.work import host_run
from .schema import LORA, Node, Result, field, limits, result

_BY_BLOCK = ["each block off", "each block alone"]


class Sweep(Node):
    """Makes a labelled list of variants of a LoRA. LoRA Stack and a sampler after it run once for
    each, so their images can be compared."""

    title = "Sweep LoRA"
    menu = "edit"
    OUTPUT_IS_LIST = (True, True)
    required = {
        "lora": field(LORA, "The LoRA to vary."),
        "vary": field(
            [*_BY_BLOCK, "strength", "size_mb", "rank"],
            "What differs. The first two give one variant for each block, and need no range.",
        ),
        "first": field(
            "FLOAT", "The range's first value.", default=0.25, min=-100.0, max=1e6, step=0.01
        ),
        "last": field(
            "FLOAT", "The range's last value.", default=1.0, min=-100.0, max=1e6, step=0.01
        ),
        "steps": field("INT", "How many values, evenly spaced.", default=4, min=1, max=100),
    }
    outputs = {
        "loras": (LORA, "The variants, as a list."),
        "labels": ("STRING", "A caption for each, as a list in the same order."),
    }

    def run(self, lora: Lora, vary: str, first: float, last: float, steps: int) -> Result:
        if vary in _BY_BLOCK:
            variants = list(block_variants(lora, alone=vary == _BY_BLOCK[1]))
        elif vary != "strength" and min(first, last) < (1 if vary == "rank" else 1e-3):
            what = "ranks from 1 up" if vary == "rank" else "sizes above 0"
            raise LoraError(f"first and last must be {what}, not {first:g} and {last:g}")
        else:
            # A label is short, and yet gives the very value that was used.
            values = np.linspace(first, last, steps).round(0 if vary == "rank" else 3).tolist()
            variants = [_at(lora, vary, value) for value in dict.fromkeys(values)]
        labels = [label for _, label in variants]
        return result(panels.swept(lora, labels), [variant for variant, _ in variants], labels)


def _at(lora: Lora, vary: str, value: float) -> tuple[Lora, str]:
    if vary == "strength":
        return Strengths(value, value).apply_as_comfyui(lora), f"strength {value:g}"
    with host_run() as run:
        smaller, report = resize_lora(lora, limits(vary, value, 0), run)
    limit = f"rank {value:g}" if vary == "rank" else f"{value:g} MB"
    return smaller, f"{limit}, {leading_error(report)}"
