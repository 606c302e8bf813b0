"""The node for `measure`."""

from typing import Any

import torch

from ..lora.attachment.placement import left_out
from ..lora.core.value import Lora
from ..lora.files.sizes import size_as_it_is
from ..lora.operations.measure import image_report
from ..lora.operations.stack import Row
from ..lora.presentation.panels.calibration import measured
from .host.held_factors import HeldFactors
from .host.models import describe
from .host.patching import check_fits_at_all, fit
from .host.sampling import decode, sample, without_step_cache
from .host.stacking import StackedLora, stack_on
from .host.thumbnail import thumbnail
from .sampler import Sampler
from .schema import LORA, REPORT, Result, field, result

_SHOWN = 4  # images of each LoRA in the panel


class Measure(Sampler):
    """Makes the same images with no LoRA, with the reference and with a candidate, shows them
    side by side, and says how far the candidate's are off."""

    title = "Measure LoRA"
    required = {
        "model": field("MODEL", "The diffusion model, without either LoRA."),
        "vae": field("VAE", "Decodes the images."),
        "lora": field(LORA, "The candidate, such as a resized or a merged LoRA."),
        "reference": field(LORA, "The LoRA whose images are wanted."),
    }
    outputs = {
        "pictures": ("IMAGE", "Side by side: no LoRA, the reference, and the candidate."),
        "report": REPORT,
    }

    def run(self, model: Any, vae: Any, lora: Lora, reference: Lora, **settings: Any) -> Result:
        model = without_step_cache(model)
        host, models, warnings = describe(model), [model], []
        for each in (reference, lora):
            check_fits_at_all(fitted := fit(host, each), has_clip=False)
            stacked = StackedLora(fitted, Row(), Row().gains(fitted.whole))
            models.append(stack_on(model, None, [stacked], HeldFactors())[0])
            warnings += left_out(each, fitted.lacking(has_clip=True))
        images = [decode(vae, sample(x, **settings)) for x in models]
        report = image_report(images, lora, reference, warnings)
        shown = torch.linspace(0, len(images[0]) - 1, min(_SHOWN, len(images[0]))).long()
        rows = [[thumbnail(x[index:]) for x in images] for index in shown.tolist()]
        sizes = [size_as_it_is(x) for x in (lora, reference)]
        return result(measured(report, rows, sizes), torch.cat(images, 2), report=report)
