"""The node for `dora_to_lora`."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.families.model import match
from ..lora.operations.dora_to_lora import plain_lora
from ..lora.presentation import panels
from .host.dora import AUTO, chosen_meaning
from .host.models import describe
from .host.weights import PatchedWeights
from .host.work import host_run, spectra
from .schema import DORA, LORA, REPORT, Node, Result, field, limit_inputs, limits, result


class DoraToLora(Node):
    """Turns a DoRA into a plain LoRA for one base model, so that it can be scaled and merged."""

    title = "DoRA to LoRA"
    menu = "edit"
    required = {
        "lora": field(LORA, "A DoRA."),
        "model": field("MODEL", "The model that the result is for. LoRAs applied to it count."),
        **limit_inputs(optional=True),
        "max_rank": field(
            "INT",
            "A cap on each layer's rank. 0 is no cap beside a limit; with the limit none it is "
            "128, or twice the DoRA's rank if that is more.",
            default=0,
            min=0,
        ),
    }
    optional = {"clip": field("CLIP", "Needed if the DoRA has text-encoder layers."), "dora": DORA}
    outputs = {"lora": (LORA, "A plain LoRA that changes this model alike."), "report": REPORT}

    def run(
        self, lora: Lora, model: Any, clip: Any = None, dora: str = AUTO, **limit: Any
    ) -> Result:
        base, meaning = PatchedWeights(model, clip), chosen_meaning(dora, [lora])
        lora = match(lora, describe(model, clip).model)  # ComfyUI knows the weight of each key.
        with host_run() as run:
            plain, report = plain_lora(lora, base, limits(**limit), run, dora=meaning)
        return result(panels.extracted(report, spectra(plain)), plain, report=report)
