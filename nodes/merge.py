"""The node for `merge`."""

from typing import Any

from ..lora.operations.merge.merging import merge
from ..lora.operations.merge.methods import METHODS
from ..lora.presentation import panels
from .host.work import spectra, work
from .schema import LORA, REPORT, Result, field, limit_inputs, limits, result
from .several import WEIGHTS, SeveralLoras


class Merge(SeveralLoras):
    """Merges any number of LoRAs into one, whatever trained them. The default, sum, gives exactly
    what stacking them in loaders gives."""

    title = "Merge LoRAs"
    menu = "edit"
    required = {
        "weights": WEIGHTS,
        "method": field(
            [*METHODS],
            "sum: exact. procrustes: the aligned mean, for runs of one concept. tsv: takes out the "
            "interference between different concepts. ties: trims, then votes on signs. mean: the "
            "weighted average, for checkpoints of one run. fit: a pack of calibrated concepts, "
            "each of which answers to its own trigger.",
        ),
        "density": field(
            "FLOAT", "For ties: the share kept.", default=0.2, min=0.01, max=1.0, step=0.01
        ),
        **limit_inputs(optional=True, effect=True),
    }
    optional = {
        **SeveralLoras.optional,
        "ema": field(
            "FLOAT",
            "For mean, with the oldest first: each counts this many times as much as the next.",
            **{"default": 1.0, "min": 0.01, "max": 1.0, "step": 0.01},
        ),
        "match_strengths": field(
            "BOOLEAN", "Scale the LoRAs to their mean norm before weighting them.", default=False
        ),
    }
    outputs = {"lora": (LORA, "The merged LoRA."), "report": REPORT}

    def run(
        self, weights: str, method: str, density: float, lora_stack: Any = None, **others: Any
    ) -> Result:
        chosen = limits(*map(others.pop, limit_inputs()))
        ema = others.pop("ema", 1.0)
        options = {"match_strengths": others.pop("match_strengths", False)}
        options |= {"method": method, "density": density, "ema": ema if method == "mean" else None}
        loras, factors = self.weighted(others, weights, lora_stack)
        # A limit must hold for the saved file, so it counts the rounding. Without one, all is kept.
        chosen |= {"dtype": loras[0].dtype} if chosen and loras else {}
        merged, report = work(merge, loras, factors, **options, **chosen)
        panel = panels.merged(report, [spectra(lora) for lora in loras], spectra(merged))
        return result(panel, merged, report=report)
