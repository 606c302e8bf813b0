"""The node for `refit`."""

from typing import Any

from ..lora.core.value import Lora
from ..lora.operations.refit import check_refit, refit_on
from ..lora.presentation.panels.calibration import refitted
from .host.models import describe
from .host.sampling import for_training, without_step_cache
from .host.work import progress_bar
from .schema import LORA, REPORT, Result, field, result
from .several import SeveralLoras


class Refit(SeveralLoras):
    """Tunes a resized or merged LoRA by gradient steps, at the same size, until it predicts more
    like the full LoRAs. If that does not help, the LoRA stays as it was."""

    title = "Refit LoRA"
    menu = "images"
    required = {
        "model": field("MODEL", "The diffusion model, without any of the LoRAs."),
        "start": field(LORA, "The resized or merged LoRA to tune."),
        "steps": field("INT", "How many gradient steps.", default=150, min=1, max=100000),
    }
    optional = {
        "lora_1": field(LORA, "A full LoRA, from Calibrate LoRA."),
        "lora_2": field(LORA, "Another. A new socket appears when the last is taken."),
    }
    outputs = {"lora": (LORA, "The tuned LoRA."), "report": REPORT}

    def run(self, model: Any, start: Lora, steps: int, **sockets: Any) -> Result:
        to = [*self.connected(sockets).values()]
        check_refit(start, to, steps)  # before any model is loaded
        stems = describe(model).model.stems
        with for_training(without_step_cache(model)) as (module, device):
            tuned, report = refit_on(module, start, to, steps, progress_bar(), device, stems)
        return result(refitted(report), tuned, report=report)
