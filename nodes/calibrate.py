"""The node for `calibrate`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..lora.core.arguments import refuse_dora
from ..lora.core.reports import CalibrateReport
from ..lora.core.value import Lora
from ..lora.operations.calibrate import calibrate_on
from ..lora.presentation.panels.calibration import calibrated
from .host.models import described
from .host.patching import check_fits_at_all, fit, patched
from .host.sampling import sample_within
from .host.work import progress_bar
from .sampler import Sampler
from .schema import LORA, REPORT, Result, field, result


class Calibrate(Sampler):
    """Samples as KSampler does, with the LoRA on, and learns which parts of it matter to the
    picture. Resize, Analyse and Merge then go by that."""

    title = "Calibrate LoRA"
    required = {
        "model": field("MODEL", "The diffusion model, without this LoRA."),
        "lora": field(LORA, "The LoRA to watch. One that is calibrated already learns more."),
    }
    outputs = {
        "lora": (LORA, "The same LoRA, calibrated."),
        "latent": ("LATENT", "What KSampler gives with the LoRA applied."),
        "report": REPORT,
    }

    def run(self, model: Any, lora: Lora, **settings: Any) -> Result:
        refuse_dora(lora, "calibrated")
        check_fits_at_all(fitted := fit(model, None, lora), has_clip=False)
        with_lora, _ = patched(model, None, fitted, 1.0, 0.0)
        stems = described(model, None).stems

        def watch(module: nn.Module, run: Callable[[], None]) -> tuple[Lora, CalibrateReport]:
            return calibrate_on(module, lora, run, progress_bar(), in_weights=True, stems=stems)

        latent, (seen, report) = sample_within(with_lora, watch, **settings)
        return result(calibrated(report), seen, latent, report=report)
