"""The node for `calibrate`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..lora.core.arguments import refuse_dora
from ..lora.core.reports import CalibrateReport
from ..lora.core.value import Lora
from ..lora.files.calibration_file import kept_path, save_calibration
from ..lora.operations.calibrate import calibrate_on
from ..lora.presentation.panels.calibration import calibrated
from .host.models import describe
from .host.patching import check_fits_at_all, fit, patched
from .host.sampling import sample_within, without_step_cache
from .host.work import progress_bar
from .sampler import Sampler
from .schema import LORA, REPORT, Result, field, result


class Calibrate(Sampler):
    """Samples as KSampler does, with the LoRA on, and learns which parts of it matter to the
    image. Resize, Analyse and Merge then go by that."""

    title = "Calibrate LoRA"
    required = {
        "model": field("MODEL", "The diffusion model, without this LoRA."),
        "lora": field(LORA, "The LoRA to watch. One that is calibrated already learns more."),
    }
    optional = {
        "keep": field(
            "BOOLEAN",
            "Save the calibration beside the LoRA's file, for Load LoRA and the command line.",
            default=False,
        )
    }
    outputs = {
        "lora": (LORA, "The same LoRA, calibrated."),
        "latent": ("LATENT", "What KSampler gives with the LoRA applied."),
        "report": REPORT,
    }

    def run(self, model: Any, lora: Lora, keep: bool = False, **settings: Any) -> Result:
        file = kept_path(lora) if keep else None
        refuse_dora(lora, "calibrated")
        host = describe(model)
        check_fits_at_all(fitted := fit(host, lora), has_clip=False)
        with_lora, _ = patched(without_step_cache(model), None, fitted, 1.0, 0.0)
        stems = host.model.stems

        def watch(module: nn.Module, run: Callable[[], None]) -> tuple[Lora, CalibrateReport]:
            return calibrate_on(module, lora, run, progress_bar(), in_weights=True, stems=stems)

        latent, (seen, report) = sample_within(with_lora, watch, **settings)
        panel = calibrated(report)
        if file:
            save_calibration(seen, file)
            panel |= {"meaning": f"It is kept at {file}"}
        return result(panel, seen, latent, report=report)
